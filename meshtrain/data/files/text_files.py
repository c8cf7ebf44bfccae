"""Users' text files and tables, as examples with `text`, or with `inputs` and `targets`."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

import gin
from etils import epath
from pydantic import NonNegativeInt

from meshtrain.data.files.formats import Example, FileFormat, Prompt
from meshtrain.data.files.lines import MAX_LINE_CHARACTERS, NumberedLine, file_type, read_lines
from meshtrain.data.files.tables import TABLE_TYPES, NumberedFields, read_table
from meshtrain.language.errors import UserError


@gin.register
@dataclasses.dataclass(frozen=True)
class TextFiles(FileFormat):
    """Reads plain text and tables (TSV, CSV, JSONL), for `Data.files`. The suffix tells which.

    A table gives pairs of `inputs` and `targets`, or plain text from one column. A column is a name
    in the header, in any case, or a number from 0 in a file that has no header. For example,
    `TextFiles(inputs_column="sentence", targets_column="label")`. docs/data.md has the formats.

    Attributes:
        encoding: The files' text encoding.
        unit: What one example of a plain text is. Blank lines separate paragraphs.
        text_column: If it is set, this one column of a table is read as plain text.
        inputs_column: The column of a pair's inputs.
        targets_column: The column of a pair's targets.
        inputs_prefix: Text to put before every input, in prediction too.
        labels: The targets that may occur. If they are words, a table may give their numbers.
    """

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
            rows = self._table_pairs(path, with_targets)
        else:
            rows = self._lines_as_pairs(path, with_targets)
        for number, row in rows:
            prefixed = row | {"inputs": self.inputs_prefix + row["inputs"]}
            yield Prompt(f"{path}:{number}", shown=row, example=prefixed)

    def _lines_as_pairs(self, path: epath.Path, with_targets: bool) -> NumberedFields:
        """Each line of a plain text as the targets to score, or as the inputs to predict from."""
        for number, line in read_lines(path, self.encoding):
            if with_targets:
                yield number, {"inputs": "", "targets": line}
            else:
                yield number, {"inputs": line}

    def _table_pairs(self, path: epath.Path, with_targets: bool) -> NumberedFields:
        columns = {"inputs": self.inputs_column}
        if with_targets:
            columns["targets"] = self.targets_column
        for number, row in read_table(path, columns, self.encoding):
            if with_targets and self.labels:
                row["targets"] = label_name(row["targets"], self.labels, f"{path}:{number}")
            yield number, row

    def _passages(self, path: epath.Path) -> NumberedFields:
        """A plain text's lines, its paragraphs or the whole of it, each as `text`."""
        lines = read_lines(path, self.encoding)
        if self.unit == "line":
            for number, line in lines:
                yield number, {"text": line.strip()}
        elif self.unit == "file":
            yield _passage(path, lines)
        else:
            for is_blank, group in itertools.groupby(lines, key=_is_blank):
                if not is_blank:
                    yield _passage(path, group)


def _is_blank(numbered_line: NumberedLine) -> bool:
    _, line = numbered_line
    return not line.strip()


def _passage(path: epath.Path, lines: Iterator[NumberedLine]) -> tuple[int, dict[str, str]]:
    """Some lines joined as one `text`, with the number of the first."""
    kept: list[str] = []
    size = 0
    first_number = 0
    for number, line in lines:
        if not kept:
            first_number = number
        kept.append(line)
        size += len(line)
        if size > MAX_LINE_CHARACTERS:
            raise UserError(
                f"{path}:{first_number}: the passage is over the limit of {MAX_LINE_CHARACTERS:,} "
                "characters; set a smaller TEXT_UNIT"
            )
    return first_number, {"text": "\n".join(kept)}


def label_name(value: str, labels: Sequence[str | int], where: str) -> str:
    """The label that `value` names. If the labels are words, it may be a label's index instead."""
    names = [str(label) for label in labels]
    if value in names:
        return value
    labels_are_words = not any(name.isdecimal() for name in names)
    if labels_are_words and value.isdecimal() and int(value) < len(names):
        return names[int(value)]
    raise UserError(f"{where}: the label {value!r} is not one of LABELS = {names}; list them all")
