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

from meshtrain.data.files.formats import Example, FileFormat, Prompt
from meshtrain.data.files.tables import read_delimited
from meshtrain.language.errors import UserError

_COUNTS = 13
_FIELDS = [*(f"I{n + 1}" for n in range(_COUNTS)), *(f"C{n + 1}" for n in range(26))]


@gin.register
@dataclasses.dataclass(frozen=True)
class CriteoFiles(FileFormat):
    """A table of a label, 13 counts and 26 categories, as `label`, `ids` and `weights`.

    A field's id is a hash of its place and its value, or for a count its order of magnitude.
    A missing field weighs nothing. Rows to predict may lack the label.
    """

    vocab_size: PositiveInt
    encoding: str = "utf-8"

    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Example]:
        return (prompt.example for prompt in self.prompts(path, with_targets=True))

    def prompts(self, path: epath.Path, with_targets: bool) -> Iterator[Prompt]:
        columns = {name: name for name in ["label"] * with_targets + _FIELDS}
        for number, row in read_delimited(path, columns, self.encoding, ["label", *_FIELDS]):
            where, cells = f"{path}:{number}", [row[name] for name in _FIELDS]
            example = self._hashed(cells, where)
            if with_targets:
                if row["label"].removesuffix(".0") not in ("0", "1"):
                    raise UserError(f"{where}: the label is 0 or 1, not {row['label'][:40]!r}")
                example["label"] = np.int32(row["label"][0])
            yield Prompt(where, {"inputs": "\t".join(cells)}, example)

    def _hashed(self, cells: list[str], where: str) -> Example:
        values = [*(_magnitude(cell, where) for cell in cells[:_COUNTS]), *cells[_COUNTS:]]
        hashes = [zlib.crc32(f"{place}:{value}".encode()) for place, value in enumerate(values)]
        return {
            "ids": (np.array(hashes) % self.vocab_size).astype(np.int32),
            "weights": np.array([bool(cell) for cell in cells], np.float32),
        }


def _magnitude(cell: str, where: str) -> int:
    if not re.fullmatch(r"(-?[0-9]{1,30}(\.0)?)?", cell):  # pandas writes 7 as 7.0.
        raise UserError(f"{where}: {cell[:40]!r} stands where a whole count is expected")
    count = float(cell or 0)
    return int(count if count < 2 else 1 + math.log2(count))
