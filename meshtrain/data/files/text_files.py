"""Users' text files and tables, as examples with `text`, or with `inputs` and `targets`."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

import gin
from etils import epath
from pydantic import NonNegativeInt

from meshtrain.data.files.formats import Example, FileFormat, Prompt
from meshtrain.data.files.lines import MAX_LINE_CHARACTERS, file_type, read_lines
from meshtrain.data.files.tables import TABLE_TYPES, Rows, read_table
from meshtrain.language.errors import UserError


@gin.register
@dataclasses.dataclass(frozen=True)
class TextFiles(FileFormat):
    """docs/data.md has the formats."""

    encoding: str = "utf-8"
    unit: Literal["line", "paragraph", "file"] = "line"
    text_column: str | NonNegativeInt | None = None
    inputs_column: str | NonNegativeInt = "inputs"
    targets_column: str | NonNegativeInt = "targets"
    inputs_prefix: str = ""
    labels: Sequence[str | int] | None = None

    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Example]:
        is_table = file_type(path) in TABLE_TYPES
        if is_table and takes_pairs and self.text_column is None:
            return (prompt.example for prompt in self.prompts(path, with_targets=True))
        if not takes_text:
            raise UserError(
                f"{path} is read as plain text, but this model learns from inputs and targets. "
                "Give a .tsv, .csv or .jsonl file, and leave TEXT_COLUMN unset."
            )
        if is_table:
            column = "text" if self.text_column is None else self.text_column
            rows = read_table(path, {"text": column}, self.encoding)
        else:
            rows = self._passages(path)
        return (row for _, row in rows if row["text"].strip())

    def prompts(self, path: epath.Path, with_targets: bool) -> Iterator[Prompt]:
        """Each line of a plain text is a row, blank or not."""
        if file_type(path) in TABLE_TYPES:
            rows = self._pairs(path, with_targets)
        else:
            field = "targets" if with_targets else "inputs"
            rows = ((n, {"inputs": "", field: line}) for n, line in read_lines(path, self.encoding))
        for number, row in rows:
            prefixed = row | {"inputs": self.inputs_prefix + row["inputs"]}
            yield Prompt(f"{path}:{number}", row, prefixed)

    def _pairs(self, path: epath.Path, with_targets: bool) -> Rows:
        columns = {"inputs": self.inputs_column}
        if with_targets:
            columns["targets"] = self.targets_column
        for number, row in read_table(path, columns, self.encoding):
            if with_targets and self.labels:
                row["targets"] = label_name(row["targets"], self.labels, f"{path}:{number}")
            yield number, row

    def _passages(self, path: epath.Path) -> Rows:
        lines = read_lines(path, self.encoding)
        if self.unit == "line":
            return ((number, {"text": line.strip()}) for number, line in lines)
        if self.unit == "file":
            return _joined(path, lines)
        runs = itertools.groupby(lines, key=lambda numbered: bool(numbered[1].strip()))
        return (row for filled, run in runs if filled for row in _joined(path, run))


def _joined(path: epath.Path, lines: Iterator[tuple[int, str]]) -> Rows:
    kept, size, first = [], 0, 0
    for number, line in lines:
        kept.append(line)
        size, first = size + len(line), first or number
        if size > MAX_LINE_CHARACTERS:
            raise UserError(
                f"{path}:{first}: the passage is over the limit of {MAX_LINE_CHARACTERS:,} "
                "characters; set a smaller TEXT_UNIT"
            )
    yield first, {"text": "\n".join(kept)}


def label_name(value: str, labels: Sequence[str | int], where: str) -> str:
    """The label that `value` names or, if the labels are words, numbers from 0."""
    names = [str(label) for label in labels]
    if value in names:
        return value
    if value.isdecimal() and int(value) < len(names) and not any(map(str.isdecimal, names)):
        return names[int(value)]
    raise UserError(f"{where}: the label {value!r} is not one of LABELS = {names}; list them all")
