"""Rows of examples that all have one shape, such as images or click logs."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from meshtrain.data.files.records import no_room_error, temporary_file
from meshtrain.data.rows.packing import (
    Rows,
    as_feature,
    is_truncated,
    lengths_in_a_row,
    row_capacity,
    rows_of_groups,
)
from meshtrain.data.rows.truncation import Shortfall
from meshtrain.data.text.documents import Example, batched
from meshtrain.data.text.encoding import Encoder
from meshtrain.language.errors import UserError
from meshtrain.language.features import Feature

_EXAMPLES_AT_ONCE = 1024


class ArrayRows:
    """A `RowSet` of a copy of the examples, which is one array of records in a temporary file."""

    def __init__(self, examples: Iterable[Any], encoder: Encoder) -> None:
        self._encoder, self.checksum = encoder, 0
        file = temporary_file(self)
        dtype: Any = None
        try:
            for chunk in batched(examples, _EXAMPLES_AT_ONCE):
                dtype = dtype or np.dtype(
                    [(name, x.dtype, x.shape) for name, x in chunk[0].items()]
                )
                records = np.array([tuple(x[name] for name in dtype.names) for x in chunk], dtype)
                self.checksum = zlib.crc32(records.tobytes(), self.checksum)
                file.write(records.tobytes())
            file.flush()
        except OSError as error:
            raise no_room_error(error) from error
        if dtype is None:
            raise UserError("TRAIN_FILE holds no examples")
        self.records = np.memmap(file, dtype, "r")

        # Token features may be short enough for a row to hold several.
        features, first = encoder.features, self._examples(0, 1)
        lengths = lengths_in_a_row(first, features) if encoder.token_features else np.zeros(0)
        self._in_a_row = int((row_capacity(features) // lengths).min()) if encoder.packs else 1
        self.count = -(-len(self.records) // self._in_a_row)
        self.tokens = int(lengths.sum()) * len(self.records)
        self.shortfall = Shortfall(is_truncated(first[0], features) * len(self.records))

    def read(self, rows: np.ndarray, keys: np.ndarray) -> Rows:
        features = self._encoder.features
        if self._encoder.token_features:
            return rows_of_groups(self.examples(rows, keys), features, self._encoder.token_ids)
        records = self.records[rows]
        return {
            name: as_feature(records[name], name, x)
            for name, x in features.items()
            if isinstance(x, Feature)
        }

    def examples(self, rows: np.ndarray, keys: np.ndarray) -> list[list[Example]]:
        return [self._examples(row * self._in_a_row, self._in_a_row) for row in rows]

    def _examples(self, first: int, count: int) -> list[Example]:
        records = self.records[first : first + count]
        return [{name: record[name] for name in records.dtype.names or ()} for record in records]
