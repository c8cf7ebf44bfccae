"""`INPUTS_TEMPLATE`: the user's own Jinja template, which makes a prompt of a row's columns."""

import functools
import itertools
import json
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2.meta

from meshtrain.data.files.tables.columns import Row, as_text, is_null
from meshtrain.data.text import sandbox
from meshtrain.language.errors import UserError

_NUMBER_OR_TRUTH = re.compile(r"\s*([-+]?\d{1,30}(\.\d*)?|true|false)?\s*", re.IGNORECASE)
_ROWS_THAT_TELL_A_TYPE = 1000


class _Spelled:
    """A cell's number. It prints as the file spells it, and beside a text it is that spelling."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling

    def __eq__(self, other: object) -> bool:
        return self.spelling == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    def __add__(self, other: Any) -> Any:
        return self.spelling + other if isinstance(other, str) else self.real + other

    def __radd__(self, other: Any) -> Any:
        return other + (self.spelling if isinstance(other, str) else self.real)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("spelling"), name)


class _Int(_Spelled, int): ...


class _Float(_Spelled, float): ...


def _spelled(text: str) -> _Spelled:
    word = {"true": "1", "false": "0"}.get(text.strip().lower(), text.strip())
    value = _Int(word) if word.lstrip("+-").isdecimal() else _Float(word)
    value.spelling = text
    return value


def render(template: str, cells: Mapping[str, Any]) -> str:
    variables = {column: _variable(value, column) for column, value in cells.items()}
    try:
        return _compiled(template).render(variables)
    except Exception as error:  # A template can raise whatever Python can.
        raise UserError(f"INPUTS_TEMPLATE {sandbox.failure(error)}") from error


def variables_of(template: str) -> list[str]:
    """The names that a template reads."""
    try:
        return sorted(jinja2.meta.find_undeclared_variables(sandbox.environment().parse(template)))
    except jinja2.TemplateError as error:
        raise UserError(f"INPUTS_TEMPLATE {sandbox.failure(error)}") from error


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    def as_in_the_file(value: Any) -> Any:
        is_json = isinstance(value, bool | list | dict)
        return json.dumps(value, ensure_ascii=False, default=str) if is_json else value

    return sandbox.environment(finalize=as_in_the_file).from_string(template)


def with_typed_cells(rows: Iterator[Row]) -> Iterator[Row]:
    """A CSV has only text, so a template is told which of its columns hold numbers or truths."""
    first = list(itertools.islice(rows, _ROWS_THAT_TELL_A_TYPE))
    fields = [field for field in first[0].fields if field.startswith("inputs:")] if first else []
    typed = [x for x in fields if all(_NUMBER_OR_TRUTH.fullmatch(row.fields[x]) for row in first)]
    for row in itertools.chain(first, rows):
        for field in typed:
            if (cell := row.fields[field]).strip() and _NUMBER_OR_TRUTH.fullmatch(cell):
                row.fields[field] = _spelled(cell)
        yield row


def _variable(value: Any, column: str) -> Any:
    """Numbers, truth values, lists and objects stay so, or `false` and `0` would be true."""
    if isinstance(value, str | bytes):
        return as_text(value, column)
    if is_null(value):
        return ""
    is_plain_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return _spelled(str(value)) if is_plain_number else value
