"""Users' text files and tables, as texts, pairs and conversations."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

import gin
from etils import epath
from pydantic import NonNegativeInt

from meshtrain.data.files import conversations, templates
from meshtrain.data.files.file_types import COLUMNAR_TYPES, DELIMITED_TYPES, TABLE_TYPES, file_type
from meshtrain.data.files.formats import FileFormat, Prompt
from meshtrain.data.files.lines import read_lines
from meshtrain.data.files.plain_text import is_blank, passages
from meshtrain.data.files.tables import read_table
from meshtrain.data.files.tables.columns import Columns, NameTest, Row, as_text, is_null
from meshtrain.data.findings import Finding, count_row, note
from meshtrain.data.text.documents import Conversation, Document, Pair, Text, is_learned
from meshtrain.data.text.objectives import label_name
from meshtrain.language.errors import UserError, refuse

_Kind = TypeVar("_Kind", bound=Document)
_Column = str | NonNegativeInt
_TRLS_COLUMNS = ("prompt", "completion", "label")
_PAIR_COLUMN_SETTINGS = ("inputs_column", "inputs_template", "targets_column")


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

    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Document]:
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
            columns = {"text", "messages", self.text_column, str(self.inputs_column)}
            return map(Text, passages(path, self.encoding, self.unit, columns))
        rows = self._documents(path, choices, others=_is_context)
        if not self._is_set("targets_column") and self.text_column is None:
            rows = _as_trl_means_them(rows)
        return map(self.prefixed, _with_something_to_learn(path, rows))

    def prompts(self, path: epath.Path, with_targets: bool) -> Iterator[Prompt]:
        """Each line of a plain text is a row, blank or not.

        A text that is not one of a pair is the targets to score, or the inputs to predict from.
        """
        rows: Iterator[tuple[Row, Document]]
        if file_type(path) in TABLE_TYPES:
            rows = self._documents(path, self._choices(with_targets), others=lambda _: True)
        else:
            lines = read_lines(path, self.encoding)
            rows = ((Row(f"{path}:{number}", {}, {}), Text(line)) for number, line in lines)
        for row, document in rows:
            if isinstance(document, Text):
                document = Pair("", document.text) if with_targets else Pair(document.text)
            yield Prompt(row.place, _shown(document, row.others), self.prefixed(document))

    def prefixed(self, document: _Kind) -> _Kind:
        if self.inputs_prefix and isinstance(document, Pair):
            return cast(_Kind, document._replace(inputs=self.inputs_prefix + document.inputs))
        return document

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

    def _documents(
        self, path: epath.Path, choices: Sequence[Columns], others: NameTest
    ) -> Iterator[tuple[Row, Document]]:
        """Each row of a table, with the document that it holds."""
        columns = {field: x for choice in reversed(choices) for field, x in choice.items()}
        rows = read_table(path, choices, self.encoding, others)
        if self.inputs_template and file_type(path) in DELIMITED_TYPES:
            rows = templates.with_typed_cells(rows)
        kind = None
        for row in rows:
            count_row()
            try:
                document = self._document(row, columns)
                if type(document) is not (kind := kind or type(document)):
                    raise UserError("the rows must be all texts, or all lists of messages")
            except UserError as error:  # Entering `located` for every row would be slow.
                raise UserError(f"{row.place}: {error}") from error
            yield row, document

    def _document(self, row: Row, columns: Columns) -> Document:
        """A null is empty in a corpus's `text`, and in a column that only a template reads."""
        place, values, others = row
        if "text" in values:
            text = values["text"]
            is_missing = not isinstance(text, str) and is_null(text)
            return Text("" if is_missing else as_text(text, columns["text"]))
        if "messages" in values:
            messages = conversations.as_messages(values["messages"])
            return conversations.conversation_of(messages, others, place)
        self._apply_template(values, columns)
        if _are_messages(values, in_trls_columns="prompt" in others):
            messages = conversations.prompt_then_completion(values["inputs"], values.get("targets"))
            return conversations.conversation_of(messages, others, place)

        texts = {field: as_text(x, columns.get(field, field)) for field, x in values.items()}
        if self.labels and "targets" in texts:
            texts["targets"] = label_name(texts["targets"], self.labels)
        if others and _has_unread_context(others, columns):
            note({Finding.UNREAD_CONTEXT: place})
        return Pair(texts["inputs"], texts.get("targets"), texts.get("inputs:2"))

    def _apply_template(self, values: dict[str, Any], columns: Columns) -> None:
        """Puts `inputs` in place of the values that `INPUTS_TEMPLATE` reads."""
        if self.inputs_template:
            cells = {str(columns[x]): values.pop(x) for x in [*values] if x.startswith("inputs:")}
            values["inputs"] = templates.render(self.inputs_template, cells)


def _is_context(column: str) -> bool:
    """Whether a column goes with a conversation. `prompt` may hold one as JSON text."""
    known = *conversations.CONTEXT_COLUMNS, *conversations.MEDIA_COLUMNS, *_TRLS_COLUMNS
    return column.strip().lower() in known


def _has_unread_context(others: dict[str, Any], columns: Columns) -> bool:
    read = {str(column).lower() for column in columns.values()}
    return not read.issuperset(conversations.given_context(others))


def _are_messages(pair: dict[str, Any], in_trls_columns: bool) -> bool:
    cells = [pair.get("inputs"), pair.get("targets")]
    may_be = [cell for cell in cells if in_trls_columns or isinstance(cell, list)]
    return any(map(conversations.holds_messages, may_be))


def _as_trl_means_them(rows: Iterator[tuple[Row, Document]]) -> Iterator[tuple[Row, Document]]:
    for row, document in rows:
        if row.others.get("completion") and "targets" not in row.fields:
            note({Finding.UNREAD_COMPLETION: row.place})
        if "completion" in row.others and str(row.others.get("label")).lower() == "false":
            note({Finding.UNDESIRABLE: row.place})
        else:
            yield row, document


def _with_something_to_learn(
    path: epath.Path, rows: Iterator[tuple[Row, Document]]
) -> Iterator[Document]:
    """A table's documents, less those with no text or no reply. Every empty value is noted."""
    row = None
    for row, document in rows:
        match document:
            case Text(text) if is_blank(text):
                note({Finding.EMPTY_TEXT: row.place})
                continue
            case Conversation(messages) if not any(map(is_learned, messages)):
                note({Finding.NO_REPLY: row.place})
                continue
            case Pair(inputs, targets, second_inputs):
                if is_blank(inputs) or (second_inputs is not None and is_blank(second_inputs)):
                    note({Finding.EMPTY_INPUTS: row.place})
                if is_blank(targets):
                    note({Finding.EMPTY_TARGETS: row.place})
        yield document
    if row is None:
        note({Finding.NO_ROWS: str(path)})


def _shown(document: Document, columns: dict[str, Any]) -> dict[str, Any]:
    """What the output repeats of a row: all its columns, and the fields that were made of them."""
    if isinstance(document, Conversation):
        return columns if "messages" in columns else columns | {"messages": document.messages}
    fields = {name: text for name, text in document._asdict().items() if text is not None}
    # A column under a field's name may hold something else, as `inputs` does for a template.
    return {
        f"input_{name}" if name in fields and fields[name] != _as_read(value) else name: value
        for name, value in columns.items()
    } | fields


def _as_read(value: Any) -> Any:
    return value if isinstance(value, list | dict) or is_null(value) else as_text(value, "")
