"""Users' text files and tables, as examples with `text`, or with `inputs` and `targets`."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import gin
from etils import epath
from pydantic import NonNegativeInt

from meshtrain.data.files import conversations, templates
from meshtrain.data.files.file_types import COLUMNAR_TYPES, DELIMITED_TYPES, TABLE_TYPES, file_type
from meshtrain.data.files.formats import SECOND_INPUTS, Example, FileFormat, Prompt
from meshtrain.data.files.lines import MAX_LINE_CHARACTERS, NumberedLine, read_lines
from meshtrain.data.files.tables import (
    OTHERS,
    Columns,
    NameTest,
    NumberedFields,
    as_text,
    is_null,
    place_of,
    read_table,
)
from meshtrain.data.findings import Finding, count_row, note
from meshtrain.language.errors import UserError, refuse

_Column = str | NonNegativeInt
_PAIR_COLUMN_SETTINGS = ("inputs_column", "inputs_template", "targets_column")
_ROWS_THAT_TELL_A_TYPE = 1000
_IF_EMPTY = {
    "text": Finding.EMPTY_TEXT,
    "inputs": Finding.EMPTY_INPUTS,
    SECOND_INPUTS: Finding.EMPTY_INPUTS,
    "targets": Finding.EMPTY_TARGETS,
}


@gin.register
@dataclasses.dataclass(frozen=True)
class TextFiles(FileFormat):
    """Reads plain text and tables (TSV, CSV, JSON, Parquet, Arrow), for `Data.files`.

    The suffix tells the format. A table gives pairs of `inputs` and `targets`, or else
    conversations from its column `messages`, or else plain text from its column `text`, or else
    TRL's `prompt` and `completion`.
    A column is a name in the header, in any case, or a number from 0 in a
    file that has no header. For example,
    `TextFiles(inputs_column="sentence", targets_column="label")`. docs/data.md has the formats.

    Attributes:
        encoding: The files' text encoding.
        unit: What one example of a plain text is. Blank lines separate paragraphs.
        text_column: If it is set, this one column of a table is read as plain text.
        inputs_column: The column of a pair's inputs, or for a classifier two columns, as in `a,b`.
        targets_column: The column of a pair's targets.
        inputs_prefix: Text to put before every input, in prediction too.
        labels: The targets that may occur. If they are words, a table may give their numbers.
        inputs_template: A Jinja template that makes the inputs from the columns that it names.
        messages_column: The column of conversations, if it is not `messages` or `conversations`.
    """

    encoding: str = "utf-8"
    unit: Literal["line", "paragraph", "file"] = "line"
    text_column: str | NonNegativeInt | None = None
    inputs_column: _Column | Sequence[_Column] = "inputs"
    targets_column: str | NonNegativeInt = "targets"
    inputs_prefix: str = ""
    labels: Sequence[str | int] | None = None
    inputs_template: str | None = None
    messages_column: str | None = None

    def __post_init__(self) -> None:
        if self.inputs_template and self._is_set("inputs_column"):
            raise UserError("INPUTS_TEMPLATE names its own columns; unset it, or INPUTS_COLUMN")
        if not isinstance(self.inputs_column, str | int) and len(self.inputs_column) != 2:
            raise UserError("INPUTS_COLUMN takes one column or two; for more, use INPUTS_TEMPLATE")
        if self.messages_column and (self._asks_for_pairs or self.text_column is not None):
            raise UserError("MESSAGES_COLUMN cannot go with a setting for pairs or for plain text")

    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Example]:
        is_table = file_type(path) in TABLE_TYPES
        choices = []
        if is_table and takes_pairs and self.text_column is None:
            choices = self._choices(with_targets=True, only_pairs=not takes_text)
        elif takes_text:
            choices = [self._text_columns]
        if not choices:
            raise UserError(
                f"{path} is read as plain text, but this model learns from inputs and targets. "
                f"Give a table ({', '.join(TABLE_TYPES)}), and leave TEXT_COLUMN unset."
            )
        if not is_table:
            return (row for _, row in self._passages(path) if not _is_empty(row["text"]))
        rows = self._table_rows(path, choices, others=_is_context)
        return map(self._prefixed, _with_something_to_learn(path, rows))

    def prompts(self, path: epath.Path, with_targets: bool) -> Iterator[Prompt]:
        """Each line of a plain text is a row, blank or not.

        A text that is not one of a pair is the targets to score, or the inputs to predict from.
        """
        if file_type(path) in TABLE_TYPES:
            rows = self._table_rows(path, self._choices(with_targets), others=lambda _: True)
        else:
            rows = ((number, {"text": line}) for number, line in read_lines(path, self.encoding))
        for number, row in rows:
            columns = row.pop(OTHERS, {})
            if "text" in row:
                text = row["text"]
                row = {"inputs": "", "targets": text} if with_targets else {"inputs": text}
            yield Prompt(place_of(path, number), _shown(row, columns), self._prefixed(row))

    def check_settings(self, paths: Sequence[epath.Path]) -> None:
        types = {file_type(path) for path in paths}
        unusable = {}
        if types.isdisjoint(TABLE_TYPES):
            reason = f"its name does not end as a table's does ({', '.join(TABLE_TYPES)})"
            for field in ("text_column", "messages_column", *_PAIR_COLUMN_SETTINGS):
                unusable[field] = field.upper(), reason
        if types.issubset(TABLE_TYPES):
            unusable["unit"] = "TEXT_UNIT", "each row of a table is one example"
        if types.issubset(COLUMNAR_TYPES) and self.encoding.lower() != "utf8":
            unusable["encoding"] = "FILE_ENCODING", "Parquet and Arrow always hold UTF-8"
        refuse(
            [
                f"{macro} = {getattr(self, field)!r} has no effect on {paths[0]}, since {reason}. "
                f"Set it to {getattr(TextFiles, field)!r}, or give a file that it suits."
                for field, (macro, reason) in unusable.items()
                if self._is_set(field)
            ]
        )

    def _is_set(self, field: str) -> bool:
        """Whether a field differs from its default."""
        return getattr(self, field) != getattr(TextFiles, field)

    # Tables.

    @property
    def _asks_for_pairs(self) -> bool:
        """Whether a setting is for pairs alone, so that a column of text will not do instead."""
        return any(map(self._is_set, (*_PAIR_COLUMN_SETTINGS, "inputs_prefix", "labels")))

    @property
    def _text_columns(self) -> Columns:
        return {"text": "text" if self.text_column is None else self.text_column}

    def _choices(self, with_targets: bool, only_pairs: bool = False) -> list[Columns]:
        """The sets of columns that would do, best first."""
        if self.messages_column:
            return [{"messages": self.messages_column}]
        targets = {"targets": self.targets_column} if with_targets else {}
        pairs: list[Columns] = [{**inputs, **targets} for inputs in self._inputs_columns()]
        if self._is_set("inputs_column") or self.inputs_template:
            return pairs
        trl: dict[str, str | int] = {"inputs": "prompt", **targets}
        if with_targets and not self._is_set("targets_column"):
            trl["targets"] = "completion"
        if only_pairs or self._asks_for_pairs:
            return [*pairs, trl]
        if self.text_column is not None:
            return [*pairs, self._text_columns]
        chats: list[Columns] = [{"messages": "messages"}, {"messages": "conversations"}]
        return [*pairs, *chats, self._text_columns, trl]

    def _inputs_columns(self) -> list[Columns]:
        column = self.inputs_column
        if self.inputs_template:
            if names := templates.variables_of(self.inputs_template):
                return [{f"inputs:{name}": name for name in names}]
            raise UserError("INPUTS_TEMPLATE reads no column; write one as {{ its_name }}")
        if not isinstance(column, str | int):
            return [{"inputs": column[0], "inputs:2": column[1]}]
        if isinstance(column, str) and column.count(",") == 1:  # Or one name, with a comma in it.
            first, second = column.split(",")
            return [{"inputs": first, "inputs:2": second}, {"inputs": column}]
        return [{"inputs": column}]

    def _table_rows(
        self, path: epath.Path, choices: Sequence[Columns], others: NameTest
    ) -> NumberedFields:
        """Each row as an example, with those of its other columns that pass the test."""
        columns = {field: x for choice in reversed(choices) for field, x in choice.items()}
        rows = read_table(path, choices, self.encoding, others)
        if self.inputs_template and file_type(path) in DELIMITED_TYPES:
            rows = _with_typed_cells(rows)
        are_conversations = None
        for number, values in rows:
            count_row()
            other_columns = values.pop(OTHERS)
            try:
                row = self._example(values, columns, other_columns)
                if are_conversations == ("messages" not in row):
                    raise UserError("the rows must be all texts, or all lists of messages")
            except UserError as error:  # `located` would work out the place of every row.
                raise UserError(f"{place_of(path, number)}: {error}") from error
            if self.labels and "targets" in row:
                row["targets"] = label_name(row["targets"], self.labels, place_of(path, number))
            if are_conversations := "messages" in row:  # The chat template may yet refuse it.
                row["place"] = place_of(path, number)
            elif "inputs" in row and other_columns and _has_unread_context(other_columns, columns):
                note({Finding.UNREAD_CONTEXT: place_of(path, number)})
            yield number, row | {OTHERS: other_columns}

    def _example(self, values: dict[str, Any], columns: Columns, others: dict[str, Any]) -> Example:
        """A null is empty in a corpus's `text`, and in a column that only a template reads."""
        if "messages" in values:
            messages = conversations.as_messages(values["messages"])
            return {"messages": conversations.conversation_of(messages, others).to_json()}
        if self.inputs_template:
            cells = {
                str(columns[field]): _template_value(values.pop(field), columns[field])
                for field in values.keys() - {"targets"}
            }
            values = {"inputs": templates.render(self.inputs_template, cells)} | values
        if _are_messages(values, in_trls_columns="prompt" in others):
            messages = conversations.prompt_then_completion(values["inputs"], values.get("targets"))
            return {"messages": conversations.conversation_of(messages, others).to_json()}
        row = {}
        for field, value in values.items():
            is_missing = field == "text" and not isinstance(value, str) and is_null(value)
            text = "" if is_missing else as_text(value, columns.get(field, field))
            row[SECOND_INPUTS if field == "inputs:2" else field] = text
        return row

    def _prefixed(self, row: Example) -> Example:
        if self.inputs_prefix and "inputs" in row:
            return row | {"inputs": self.inputs_prefix + row["inputs"]}
        return row

    # Plain text.

    def _passages(self, path: epath.Path) -> NumberedFields:
        """A plain text's lines, its paragraphs or the whole of it, each as `text`."""
        if ".tfrecord" in path.name:
            raise UserError(
                f"{path} is a TFRecord of ids. Name such files by themselves, and with a glob that "
                f"spells their suffix, as in {path.parent}/*.tfrecord*"
            )
        lines = read_lines(path, self.encoding)
        first = list(itertools.islice(lines, 1))
        if first and file_type(path) != ".txt":
            self._check_is_no_json_row(path, first[0])
        lines = itertools.chain(first, lines)
        if self.unit == "line":
            for number, line in lines:
                yield number, {"text": line}
        elif self.unit == "file":
            yield _passage(path, lines)
        else:
            for is_blank, group in itertools.groupby(lines, key=_is_blank):
                if not is_blank:
                    yield _passage(path, group)

    def _check_is_no_json_row(self, path: epath.Path, first_line: NumberedLine) -> None:
        """Refuses JSON lines under another name, whose braces and keys would be trained on."""
        try:
            row = json.loads(first_line[1])
        except (ValueError, RecursionError):
            return
        if isinstance(row, dict) and row.keys() & {
            "text",
            "messages",
            self.text_column,
            str(self.inputs_column),
        }:
            raise UserError(
                f"{path} holds JSON lines, but its name does not say so. End the name in .jsonl "
                "to read its columns, or in .txt to train on the JSON itself."
            )


def _is_context(column: str) -> bool:
    """Whether a column goes with a conversation. `prompt` may hold one as JSON text."""
    return column.strip().lower() in (*conversations.CONTEXT_COLUMNS, "prompt")


def _has_unread_context(others: dict[str, Any], columns: Columns) -> bool:
    read = {str(column).lower() for column in columns.values()}
    return not read.issuperset(conversations.given_context(others))


def _are_messages(pair: dict[str, Any], in_trls_columns: bool) -> bool:
    cells = [pair.get("inputs"), pair.get("targets")]
    may_be = [cell for cell in cells if in_trls_columns or isinstance(cell, list)]
    return "inputs" in pair and any(map(conversations.holds_messages, may_be))


def _template_value(value: Any, column: str | int) -> Any:
    """Numbers, truth values, lists and objects stay so, or `false` and `0` would be true."""
    if isinstance(value, str | bytes):
        return as_text(value, column)
    return "" if is_null(value) else value


def _with_typed_cells(rows: NumberedFields) -> NumberedFields:
    """A CSV has only text, so a template is told which of its columns hold numbers or truths."""
    first = list(itertools.islice(rows, _ROWS_THAT_TELL_A_TYPE))
    fields = [field for field in first[0][1] if field.startswith("inputs:")] if first else []
    typed = [field for field in fields if templates.are_typed(row[field] for _, row in first)]
    for number, row in itertools.chain(first, rows):
        cells = {x: templates.TypedCell(row[x]) for x in typed if templates.are_typed([row[x]])}
        yield number, row | cells


def _with_something_to_learn(path: epath.Path, rows: NumberedFields) -> Iterator[Example]:
    """A table's rows, less those with no text or no reply. Every empty value is noted."""
    is_empty = True
    for number, row in rows:
        is_empty = False
        del row[OTHERS]
        found = [finding for field, finding in _IF_EMPTY.items() if _is_empty(row.get(field, "."))]
        if (
            "messages" in row
            and not conversations.Conversation.from_json(row["messages"]).has_a_reply
        ):
            found.append(Finding.NO_REPLY)
        if found:
            note(dict.fromkeys(found, place_of(path, number)))
        if Finding.EMPTY_TEXT not in found and Finding.NO_REPLY not in found:
            yield row
    if is_empty:
        note({Finding.NO_ROWS: str(path)})


def _shown(row: Example, columns: dict[str, Any]) -> dict[str, Any]:
    """What the output repeats of a row: all its columns, and the fields that were made of them."""
    if "messages" in row:
        messages = conversations.Conversation.from_json(row["messages"]).messages
        return columns if "messages" in columns else columns | {"messages": messages}
    # A column under a field's name may hold something else, as `inputs` does for a template.
    return {
        f"input_{name}" if name in row and row[name] != _as_read(value) else name: value
        for name, value in columns.items()
    } | row


def _as_read(value: Any) -> Any:
    return value if isinstance(value, list | dict) or is_null(value) else as_text(value, "")


def _is_empty(text: str) -> bool:
    return not text or text.isspace()


def _is_blank(numbered_line: NumberedLine) -> bool:
    _, line = numbered_line
    return _is_empty(line)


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
    if value not in names:
        value = value.strip()  # Spaces are text in a table, but make no new label.
    if value in names:
        return value
    if len(in_any_case := [name for name in names if name.casefold() == value.casefold()]) == 1:
        return in_any_case[0]
    labels_are_words = not any(name.isdecimal() for name in names)
    if labels_are_words and value.isdecimal() and int(value) < len(names):
        return names[int(value)]
    is_a_score = "." in value and value.replace(".", "", 1).lstrip("-").isdecimal()
    raise UserError(
        f"{where}: the label {value!r} is not one of LABELS = {names}; list them all"
        + (", or set LABELS = None to predict a number" if is_a_score else "")
    )
