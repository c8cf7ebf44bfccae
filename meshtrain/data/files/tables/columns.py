"""Matches the wanted columns to a table's names, and turns their values into text."""

import json
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from meshtrain.data.files.lines import MAX_CHARACTERS, too_long
from meshtrain.language.errors import UserError, abridge

Column = str | int  # A name in the header, or a place counted from 0 in a file that has none.
Columns = Mapping[str, Column]  # The column that holds each wanted field.
NameTest = Callable[[str], bool]


class Row(NamedTuple):
    """One row of a table."""

    place: str  # Its file, and its first line or its number.
    fields: dict[str, Any]  # The wanted values, by field.
    others: dict[str, Any]  # Those of the columns that pass a `NameTest`, by column.


def choose_columns(names: Sequence[str], choices: Sequence[Columns], where: str) -> Columns:
    """The first choice of which a table has any column, or else the first of all.

    Of the choices that share a column with that one, a choice that is all there comes first.
    """
    first = next((each for each in choices if column_indices(names, each, where)), choices[0])
    alike = [each for each in choices if each.items() & first.items()]
    return next((x for x in alike if len(column_indices(names, x, where)) == len(x)), first)


def column_indices(names: Sequence[str], columns: Columns, where: str) -> dict[str, int]:
    """Each field's index among `names`, for the fields that are there. An exact match wins."""
    indices = {}
    for field, column in columns.items():
        matches = [index for index, name in enumerate(names) if name == column]
        if not matches:
            wanted = _normalised(column)
            matches = [index for index, name in enumerate(names) if _normalised(name) == wanted]
        if len(matches) > 1:
            raise UserError(f"{where}: more than one column is named {column!r}; rename one")
        if matches:
            indices[field] = matches[0]
    return indices


def column_names(names: Sequence[str], choices: Sequence[Columns], where: str) -> dict[str, str]:
    """The table's own name for each field of the choice that it suits."""
    columns = choose_columns(names, choices, where)
    indices = column_indices(names, columns, where)
    if len(indices) < len(columns):
        raise missing_columns_error(names, choices, where)
    return {field: names[index] for field, index in indices.items()}


def _normalised(name: Column) -> str:
    """A column's name without regard to case, spaces or underscores."""
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def missing_columns_error(
    names: Sequence[str], choices: Sequence[Columns], where: str
) -> UserError:
    """Says which columns a table lacks, which it has, and the settings that name others."""
    columns = choose_columns(names, choices, where)
    found = column_indices(names, columns, where)
    if found:
        lacking = [{field: column for field, column in columns.items() if field not in found}]
    else:
        lacking = [dict(choice) for choice in choices]
    wanted = " or ".join(dict.fromkeys(repr(x) for choice in lacking for x in choice.values()))
    present = abridge([repr(name[:40]) for name in names])
    fixes = ", or with ".join(dict.fromkeys(map(_flags_for, lacking)))
    return UserError(
        f"{where}: no field named {wanted} among {present}. Add it, or choose another with {fixes}"
    )


def _flags_for(columns: Columns) -> str:
    """The flags that name these columns. The field `inputs:2` is a part of `inputs`."""
    names = dict.fromkeys(field.partition(":")[0].upper() for field in columns)
    return " and ".join(f"--gin.{name}_COLUMN=..." for name in names)


def is_null(value: object) -> bool:
    """Whether a value is missing. pandas marks that with NaN."""
    return value is None or (isinstance(value, numbers.Real) and math.isnan(value))


def as_text(value: object, column: Column) -> str:
    """A text, a number, a truth value or a date as text. Lists, objects and nulls are refused."""
    try:
        if isinstance(value, str):
            if len(value) > MAX_CHARACTERS:
                raise too_long(repr(column))
            if not value.isascii():
                value.encode()  # JSON can spell half of a surrogate pair, which is not text.
            return value
        if isinstance(value, bytes):  # Some writers of Parquet do not mark their strings as such.
            return value.decode()
    except UnicodeError as error:
        raise UserError(f"{column!r} must be text, but is not valid Unicode: {error}") from error
    if isinstance(value, bool):
        return json.dumps(value)
    if is_null(value):
        raise UserError(f"{column!r} must be text or a number, not null; fill it, or drop the row")
    if isinstance(value, list | dict):
        shown = json.dumps(value, default=str)[:60]
        raise UserError(f"{column!r} must be text or a number, not {shown}")
    return str(value)
