"""JSON tables: one object a line, or one array of objects. The content tells which.

The name cannot, since C4's `.json.gz` files hold lines and Alpaca's `.json` holds an array.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from meshtrain.data.files.lines import MAX_LINE_CHARACTERS, read_blocks, read_lines
from meshtrain.data.files.tables.columns import (
    OTHERS,
    Columns,
    NameTest,
    NumberedFields,
    choose_columns,
    column_names,
)
from meshtrain.language.errors import UserError

_ADVICE = "Write one object a line, or one array of objects."
_SPACE = re.compile(r"\s*")


class _Float(float):
    """A number that prints as it was written, so that a target of 2.50 is not taught as 2.5."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


_DECODER = json.JSONDecoder(parse_float=_Float)


def read_json(
    path: epath.Path, choices: Sequence[Columns], encoding: str, others: NameTest
) -> NumberedFields:
    """As `read_table`. The first row chooses the columns, and every row must have them."""
    is_array = _Cursor(path, encoding).next_character() == "["
    rows = _array_items(path, encoding) if is_array else _line_values(path, encoding)
    known_keys = None
    names: dict[str, str] = {}
    for number, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{path}:{number}: the row is not a JSON object. {_ADVICE}")
        if row.keys() != known_keys:  # Matching is slow, and most rows are like the last.
            known_keys = row.keys()
            names = column_names(list(row), choices, f"{path}:{number}")
            choices = [choose_columns(list(row), choices, f"{path}:{number}")]
        fields = {field: row[name] for field, name in names.items()}
        if others:
            fields[OTHERS] = {name: value for name, value in row.items() if others(name)}
        yield number, fields


def _line_values(path: epath.Path, encoding: str) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(path, encoding):
        if line and not line.isspace():
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                column = f" at column {error.colno}" if hasattr(error, "colno") else ""
                raise _bad_json(f"{path}:{number}", f"{_cause(error)}{column}") from error


def _array_items(path: epath.Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Each item with the line that it starts on. The array is never in memory as a whole."""
    cursor = _Cursor(path, encoding)
    cursor.take("[")
    while cursor.next_character() != "]":
        yield cursor.line_number, cursor.take_value()
        if cursor.next_character() != "]":
            cursor.take(",")
    cursor.take("]")
    if cursor.next_character():
        raise _bad_json(f"{path}:{cursor.line_number}", "more follows the end of the array")


class _Cursor:
    """A place in a JSON file, of which only the text near that place is held."""

    def __init__(self, path: epath.Path, encoding: str) -> None:
        self.line_number = 1
        self._path = path
        self._blocks = read_blocks(path, encoding)
        self._text = ""
        self._index = 0  # Into `_text`.

    def next_character(self) -> str:
        """Moves past any spaces, and gives what follows them. That is empty at the file's end."""
        while True:
            self._move_to(_SPACE.match(self._text, self._index).end())  # type: ignore[union-attr]
            if self._index < len(self._text) or not self._read_more():
                return self._text[self._index : self._index + 1]

    def take(self, expected: str) -> None:
        """Moves past one character of punctuation."""
        found = self.next_character()
        if found != expected:
            cause = (
                f"{found!r} is where {expected!r} should be" if found else "the file is cut short"
            )
            raise _bad_json(f"{self._path}:{self.line_number}", cause)
        self._index += 1

    def take_value(self) -> Any:
        """Moves past one value, and gives it."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._index)
            except (ValueError, RecursionError) as error:
                # The value may only be incomplete, which the decoder cannot tell from a fault.
                is_too_long = len(self._text) - self._index > MAX_LINE_CHARACTERS
                if is_too_long or not self._read_more():
                    raise self._fault(error, is_too_long) from error
            else:
                self._move_to(end)
                return value

    def _fault(self, error: Exception, is_too_long: bool) -> UserError:
        cause = _cause(error)
        if is_too_long and cause.startswith("Unterminated"):
            cause = f"the row is over the limit of {MAX_LINE_CHARACTERS:,} characters"
        self._move_to(getattr(error, "pos", self._index))
        return _bad_json(f"{self._path}:{self.line_number}", cause)

    def _move_to(self, index: int) -> None:
        self.line_number += self._text.count("\n", self._index, index)
        self._index = index

    def _read_more(self) -> bool:
        """Adds a block to the unread text, and says whether there was one."""
        block = next(self._blocks, "")
        if block:
            self._text = self._text[self._index :] + block
            self._index = 0
        return bool(block)


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return "too deep" if isinstance(error, RecursionError) else "a number is too long"


def _bad_json(where: str, cause: str) -> UserError:
    return UserError(f"{where}: bad JSON: {cause}. {_ADVICE}")
