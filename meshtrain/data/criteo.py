"""Click logs in the form of Criteo's 2014 challenge."""

import dataclasses
import math
import zlib
from collections.abc import Iterator

import gin
import numpy as np
from etils import epath
from pydantic import PositiveInt

from meshtrain.data.formats import Example, FileFormat, Prompt
from meshtrain.data.lines import read_lines
from meshtrain.language.errors import UserError

_COUNTS, _FIELDS = 13, 39


@gin.register
@dataclasses.dataclass(frozen=True)
class CriteoFiles(FileFormat):
    """A TSV of a label, 13 counts and 26 categories, as `label`, `ids` and `weights`.

    A field's id is a hash of its place and its value, or for a count its order of magnitude.
    A missing field weighs nothing. Rows to predict may lack the label.
    """

    vocab_size: PositiveInt
    encoding: str = "utf-8"

    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Example]:
        return (prompt.example for prompt in self.prompts(path, with_targets=True))

    def prompts(self, path: epath.Path, with_targets: bool) -> Iterator[Prompt]:
        filled = (pair for pair in read_lines(path, self.encoding) if pair[1].strip())
        for index, (number, line) in enumerate(filled):
            where, cells = f"{path}:{number}", [cell.strip() for cell in line.split("\t")]
            while len(cells) > _FIELDS + 1 and not cells[-1]:
                cells.pop()
            if index == 0 and cells[0].lower() in ("label", "i1"):
                continue
            if len(cells) != _FIELDS + 1 and (with_targets or len(cells) != _FIELDS):
                raise UserError(
                    f"{where}: the row has {len(cells)} field(s), where a label and {_FIELDS} "
                    "more are expected, with tabs between"
                )
            example = self._hashed(cells[-_FIELDS:], where)
            if with_targets:
                if cells[0].removesuffix(".0") not in ("0", "1"):
                    raise UserError(f"{where}: the label is 0 or 1, not {cells[0][:40]!r}")
                example["label"] = np.int32(cells[0][0])
            yield Prompt(where, {"inputs": line}, example)

    def _hashed(self, cells: list[str], where: str) -> Example:
        values = [*(_magnitude(cell, where) for cell in cells[:_COUNTS]), *cells[_COUNTS:]]
        hashes = [zlib.crc32(f"{place}:{value}".encode()) for place, value in enumerate(values)]
        return {
            "ids": (np.array(hashes) % self.vocab_size).astype(np.int32),
            "weights": np.array([bool(cell) for cell in cells], np.float32),
        }


def _magnitude(cell: str, where: str) -> int:
    try:
        count = float(cell or 0)
        return int(count if count < 2 else 1 + math.log2(count))
    except (ValueError, OverflowError) as error:
        raise UserError(f"{where}: {cell[:40]!r} stands where a count is expected") from error
