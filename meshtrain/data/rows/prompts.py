"""Rows of one prompt each, for a method that samples. Each keeps its columns for the rewards."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from meshtrain.data.files.records import Records
from meshtrain.data.rows.packing import Rows, is_truncated, rows_of_groups
from meshtrain.data.rows.truncation import Shortfall
from meshtrain.data.text.documents import DOCUMENT, Example, batched
from meshtrain.data.text.encoding import Encoder
from meshtrain.language.errors import UserError

_PROMPTS_AT_ONCE = 256


class PromptRows:
    """A `RowSet` of tokenised prompts in a temporary file. A column that a row lacks is None."""

    def __init__(self, prompts: Iterable[Any], encoder: Encoder) -> None:
        self._encoder, self.records = encoder, Records()
        self.columns: dict[str, None] = {}
        self.checksum = self.tokens = truncated = 0
        for chunk in batched(prompts, _PROMPTS_AT_ONCE):
            for example in encoder.tokenise(chunk):
                self.records.append(example)
                columns = example[DOCUMENT].columns
                self.columns |= dict.fromkeys(columns)
                self.checksum = zlib.crc32(
                    ascii((example["inputs"], columns)).encode(), self.checksum
                )
                truncated += is_truncated(example, encoder.features)
        if not self.records:
            raise UserError("TRAIN_FILE holds no prompts")
        self.count, self.shortfall = len(self.records), Shortfall(truncated)

    def read(self, rows: np.ndarray, keys: np.ndarray) -> Rows:
        encoder = self._encoder
        return rows_of_groups(self.examples(rows, keys), encoder.features, encoder.token_ids)

    def examples(self, rows: np.ndarray, keys: np.ndarray) -> list[list[Example]]:
        examples = [self.records[row] for row in rows.tolist()]
        for example in examples:
            example[DOCUMENT] = example[DOCUMENT].with_columns(self.columns)
        return [[example] for example in examples]


def share_columns(sources: Sequence[PromptRows]) -> None:
    """Gives each the others' columns, since a batch of a mixture may have rows of only one."""
    columns = dict.fromkeys(name for source in sources for name in source.columns)
    for source in sources:
        source.columns = columns
