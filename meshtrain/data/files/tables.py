"""Picks named columns out of TSV, CSV and JSONL files."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from etils import epath

from meshtrain.data.files.lines import MAX_LINE_CHARACTERS, file_type, read_lines
from meshtrain.language.errors import UserError, abridge

Column = str | int  # A name in the header, or a place counted from 0 in a file that has none.
Rows = Iterator[tuple[int, dict[str, str]]]

TABLE_TYPES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json")
_MAX_TITLE_LINES = 20


def read_table(path: epath.Path, columns: Mapping[str, Column], encoding: str) -> Rows:
    """Each row's line number and its `{field: text}`, given the column that holds each field."""
    if file_type(path) in (".tsv", ".csv"):
        return read_delimited(path, columns, encoding)
    return _read_json_lines(path, columns, encoding)


def _folded(name: Column) -> str:
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def _places(names: Iterable[str], columns: Mapping[str, Column], where: str) -> dict[str, int]:
    """Where among `names` each field is, for the fields that are there."""
    names, places = list(names), {}
    for field, column in columns.items():
        found = [i for i, name in enumerate(names) if name == column]
        found = found or [i for i, name in enumerate(names) if _folded(name) == _folded(column)]
        if len(found) > 1:
            raise UserError(f"{where}: more than one column is named {column!r}; rename one")
        if found:
            places[field] = found[0]
    return places


def _missing(where: str, names: Sequence[str], columns: Mapping[str, Column]) -> UserError:
    absent = {
        field: columns[field] for field in columns.keys() - _places(names, columns, where).keys()
    }
    fixes = " and ".join(f"--gin.{field.upper()}_COLUMN=..." for field in sorted(absent))
    return UserError(
        f"{where}: no field named {' or '.join(map(repr, sorted(absent.values(), key=str)))} among "
        f"{abridge([repr(name[:40]) for name in names])}. Add it, or choose another with {fixes}"
    )


def _read_json_lines(path: epath.Path, columns: Mapping[str, Column], encoding: str) -> Rows:
    for number, line in read_lines(path, encoding):
        if not line.strip():
            continue
        where = f"{path}:{number}"
        try:
            row = json.loads(line, parse_int=str, parse_float=str)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = (
                f"{error.msg} at column {error.colno}"
                if isinstance(error, ValueError)
                else "too deep"
            )
            raise UserError(f"{where}: bad JSON: {cause}. Write one object a line.") from error
        if not isinstance(row, dict):
            raise UserError(f"{where}: the line is not a JSON object. Write one object a line.")
        places, values = _places(row, columns, where), list(row.values())
        if len(places) < len(columns):
            raise _missing(where, list(row), columns)
        yield (
            number,
            {field: _json_text(values[i], columns[field], where) for field, i in places.items()},
        )


def _json_text(value: object, column: Column, where: str) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise UserError(
            f"{where}: {column!r} must be text or a number, not {json.dumps(value)[:60]}"
        )
    return value


def read_delimited(
    path: epath.Path, columns: Mapping[str, Column], encoding: str, usual_header: Sequence[str] = ()
) -> Rows:
    """Tabs, unless it is named as a CSV. One with no header has the last of `usual_header`."""
    delimiters = ",;\t" if file_type(path) == ".csv" else "\t"
    lines = read_lines(path, encoding)
    head = list(itertools.islice(lines, _MAX_TITLE_LINES + 1))
    if not any(line.strip() for _, line in head):
        raise UserError(f"{path} is empty")

    def cells(
        numbered: Iterable[tuple[int, str]], delimiter: str
    ) -> Iterator[tuple[int, list[str]]]:
        if quoted:
            return _csv_rows(path, numbered, delimiter)
        return ((number, [*map(_unescaped, line.split(delimiter))]) for number, line in numbered)

    header_line, delimiter, width, places = _find_header(
        path, head, delimiters, columns, usual_header
    )
    # A TSV's quotes are text, unless its header shows that its writer quotes every field.
    quoted = len(delimiters) > 1 or bool(header_line and head[header_line - 1][1].startswith('"'))
    blanks: list[int] = []
    for number, row in cells(itertools.chain(head[header_line:], lines), delimiter):
        if not any(cell.strip() for cell in row):
            # In a table of one column it is an empty value, unless only blank rows follow.
            blanks += [number] * (width == 1 and len(row) == 1)
            continue
        yield from ((blank, dict.fromkeys(places, "")) for blank in blanks)
        blanks.clear()
        width = width or max(len(row), 1 + max(places.values()))
        if len(row) < width or any(map(str.strip, row[width:])):
            raise UserError(
                f"{path}:{number}: the row has {len(row)} field(s) where {width} are expected; "
                f"look for a missing or stray {delimiter!r}"
            )
        yield number, {field: row[place].strip() for field, place in places.items()}


def _unescaped(cell: str) -> str:
    """Spreadsheets and pandas put a field that has quotes in quotes, and double its own."""
    inside = cell[1:-1]
    is_escaped = (
        cell[:1] == cell[-1:] == '"' and '""' in inside and '"' not in inside.replace('""', "")
    )
    return inside.replace('""', '"') if is_escaped else cell


def _find_header(
    path: epath.Path,
    head: list[tuple[int, str]],
    delimiters: str,
    columns: Mapping[str, Column],
    usual_header: Sequence[str],
) -> tuple[int, str, int, dict[str, int]]:
    """The header's line, the delimiter, the number of fields, and the place of each wanted one."""
    candidates = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in head
        for delimiter in delimiters
        if line.strip()
    ]
    first_line = [candidate for candidate in candidates if candidate[0] == candidates[0][0]]
    number, first_delimiter, names = max(first_line, key=lambda candidate: len(candidate[2]))
    places = {field: column for field, column in columns.items() if isinstance(column, int)}
    if len(places) == len(columns):
        return 0, first_delimiter, 0, places
    candidates.sort(key=lambda candidate: (candidate[0], -len(candidate[2])))
    if usual_header:
        candidates.append((0, first_delimiter, [*usual_header[-max(len(names), len(columns)) :]]))
    for found, delimiter, header in candidates:
        places = _places(header, columns, f"{path}:{found}")
        if len(places) == len(columns):
            while not header[-1].strip():
                header.pop()
            return found, delimiter, len(header), places
    raise _missing(f"{path}:{number}", names, columns)


def _csv_rows(
    path: epath.Path, lines: Iterable[tuple[int, str]], delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its first line."""
    numbers: list[int] = []

    def text() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line + "\n"

    try:
        for row in csv.reader(text(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield numbers[0], row
            numbers.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}:{numbers[0]}: bad CSV: {error}. Close each quoted field, and double any "
            "quote inside one."
        ) from error


csv.field_size_limit(MAX_LINE_CHARACTERS)
