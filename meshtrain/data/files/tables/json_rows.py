"""JSON tables: one object a line, or one array of objects. The content tells which.

The name cannot, since C4's `.json.gz` files hold lines and Alpaca's `.json` holds an array.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from meshtrain.data.files.lines import read_lines, read_text
from meshtrain.data.files.tables.columns import Columns, NameTest, Row, choose_columns, column_names
from meshtrain.language.errors import UserError

_ADVICE = "Write one object a line, or one array of objects."


class _Float(float):
    """A number that prints as it was written, so that a target of 2.50 is not taught as 2.5."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


_DECODER = json.JSONDecoder(parse_float=_Float)


def read_json(
    path: epath.Path, choices: Sequence[Columns], encoding: str, others: NameTest
) -> Iterator[Row]:
    """As `read_table`. The first row chooses the columns, and every row must have them."""
    known_keys = None
    names: dict[str, str] = {}
    for place, row in _values(path, encoding):
        if not isinstance(row, dict):
            raise UserError(f"{place}: the row is not a JSON object. {_ADVICE}")
        if row.keys() != known_keys:  # Matching is slow, and most rows are like the last.
            known_keys = row.keys()
            names = column_names(list(row), choices, place)
            choices = [choose_columns(list(row), choices, place)]
        fields = {field: row[name] for field, name in names.items()}
        yield Row(place, fields, {name: value for name, value in row.items() if others(name)})


def _values(path: epath.Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """Each row's place and value. An array is read whole."""
    name = str(path)
    if read_text(path, encoding, size=4096).lstrip().startswith("["):
        for number, value in enumerate(_decoded(read_text(path, encoding), name, 1), 1):
            yield f"{name}, row {number}", value
        return
    for number, line in read_lines(path, encoding):
        if line and not line.isspace():
            yield f"{name}:{number}", _decoded(line, name, number)


def _decoded(text: str, name: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = (
            f"{error.msg}: column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise UserError(f"{name}:{line}: bad JSON: {cause}. {_ADVICE}") from error
