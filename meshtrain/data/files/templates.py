"""`INPUTS_TEMPLATE`: the user's own Jinja template, which makes a prompt of a row's columns."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2.meta

from meshtrain.data.text import sandbox
from meshtrain.language.errors import UserError

_NUMBER_OR_TRUTH = re.compile(r"\s*([-+]?\d+(\.\d*)?|true|false)?\s*", re.IGNORECASE)


class TypedCell(str):
    """A CSV's cell that spells a number or a truth value. It tests as that, and prints as it is."""

    @property
    def _value(self) -> float:
        word = self.strip().lower()
        return float(word == "true") if word in ("true", "false", "") else float(word)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __eq__(self, other: object) -> bool:
        is_number = isinstance(other, int | float) and self.strip()
        return self._value == other if is_number else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def are_typed(cells: Iterable[str]) -> bool:
    """Whether these cells of a CSV are all numbers, truth values or empty."""
    return all(map(_NUMBER_OR_TRUTH.fullmatch, cells))


def render(template: str, variables: Mapping[str, Any]) -> str:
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
