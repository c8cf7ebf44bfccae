"""Click logs in the form of Criteo's 2014 challenge."""

import dataclasses
import math
import re
import zlib
from collections.abc import Iterator

import gin
import numpy as np
from etils import epath
from pydantic import PositiveInt

from meshtrain.data.files.formats import FileFormat, Prompt
from meshtrain.data.files.tables.delimited import read_delimited
from meshtrain.data.text.documents import Example, Record
from meshtrain.language.errors import UserError

_COUNT_COLUMNS = [f"I{number}" for number in range(1, 14)]
_CATEGORY_COLUMNS = [f"C{number}" for number in range(1, 27)]
_FEATURE_COLUMNS = [*_COUNT_COLUMNS, *_CATEGORY_COLUMNS]
_ALL_COLUMNS = ["label", *_FEATURE_COLUMNS]
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,30}(\.0)?")  # pandas writes 7 as 7.0.


@gin.register
@dataclasses.dataclass(frozen=True)
class CriteoFiles(FileFormat):
    """Reads Criteo's click logs, for `Data.files`: a table of a label, 13 counts and 26 categories.

    The columns come in that order, or under the header `label`, `I1` to `I13`, `C1` to `C26`. Rows
    to predict from may lack the label. Each row becomes an example with:

        label     0 or 1
        ids       [39], a hash of each field's column and value (of a count, its order of magnitude)
        weights   [39], 1 for a field that is there and 0 for one that is missing

    Attributes:
        vocab_size: The ids lie in `range(vocab_size)`.
        encoding: The files' text encoding.
    """

    gives = "arrays"

    vocab_size: PositiveInt
    encoding: str = "utf-8"

    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Record]:
        return (prompt.record for prompt in self.prompts(path, with_targets=True))

    def prompts(self, path: epath.Path, with_targets: bool) -> Iterator[Prompt]:
        wanted = _ALL_COLUMNS if with_targets else _FEATURE_COLUMNS
        columns = {name: name for name in wanted}
        rows = read_delimited(path, [columns], self.encoding, usual_header=_ALL_COLUMNS)
        for where, cells, _ in rows:
            row = {name: cell.strip() for name, cell in cells.items()}
            example = self._hashed(row, where)
            if with_targets:
                example["label"] = _label(row["label"], where)
            shown = "\t".join(row[name] for name in _FEATURE_COLUMNS)
            yield Prompt(where, {"inputs": shown}, example)

    def _hashed(self, row: dict[str, str], where: str) -> Example:
        """A row's `ids` and `weights`."""
        magnitudes = [_magnitude(row[name], where) for name in _COUNT_COLUMNS]
        categories = [row[name] for name in _CATEGORY_COLUMNS]
        hashes = [
            zlib.crc32(f"{column}:{value}".encode())
            for column, value in enumerate([*magnitudes, *categories])
        ]
        is_present = [row[name] != "" for name in _FEATURE_COLUMNS]
        return {
            "ids": (np.array(hashes) % self.vocab_size).astype(np.int32),
            "weights": np.array(is_present, np.float32),
        }


def _label(cell: str, where: str) -> np.int32:
    digit = cell.removesuffix(".0")
    if digit not in ("0", "1"):
        raise UserError(f"{where}: the label is 0 or 1, not {cell[:40]!r}")
    return np.int32(digit)


def _magnitude(cell: str, where: str) -> int:
    """A count's number of binary digits: 2 for 2 and 3, 3 for 4 to 7. Below 2, the count itself."""
    if not cell:
        return 0
    if not _WHOLE_NUMBER.fullmatch(cell):
        raise UserError(f"{where}: {cell[:40]!r} stands where a whole count is expected")
    count = float(cell)
    if count < 2:
        return int(count)
    return int(1 + math.log2(count))
