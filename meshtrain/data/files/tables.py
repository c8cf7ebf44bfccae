"""Picks named columns out of TSV, CSV and JSONL files.

A *field* is what the caller wants, such as `inputs`. A *column* is where the file has it, such as
`Question`. With `columns = {"inputs": "Question"}`:

    1  Exported on Monday          a title line, which is skipped
    2  id,question,answer          the header: the first line that has every wanted column
    3  7,"Why, then?",Because      ->  (3, {"inputs": "Why, then?"})
"""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from etils import epath

from meshtrain.data.files.lines import MAX_LINE_CHARACTERS, NumberedLine, file_type, read_lines
from meshtrain.language.errors import UserError, abridge

Column = str | int  # A name in the header, or a place counted from 0 in a file that has none.
# For each entry of a file, the number of its first line and its `{field: text}`.
NumberedFields = Iterator[tuple[int, dict[str, str]]]
_NumberedCells = Iterator[tuple[int, list[str]]]

TABLE_TYPES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json")
_MAX_TITLE_LINES = 20
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one, but it is not text.

csv.field_size_limit(MAX_LINE_CHARACTERS)


def read_table(path: epath.Path, columns: Mapping[str, Column], encoding: str) -> NumberedFields:
    """Each row's line number and its `{field: text}`, given the column that holds each field."""
    if file_type(path) in (".tsv", ".csv"):
        return read_delimited(path, columns, encoding)
    return _read_json_lines(path, columns, encoding)


# Matching the wanted columns to a file's names.


def _column_indices(
    names: Sequence[str], columns: Mapping[str, Column], where: str
) -> dict[str, int]:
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


def _normalised(name: Column) -> str:
    """A column's name without regard to case, spaces or underscores."""
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def _missing_columns_error(
    where: str, names: Sequence[str], columns: Mapping[str, Column]
) -> UserError:
    found = _column_indices(names, columns, where)
    absent = {field: column for field, column in columns.items() if field not in found}
    wanted = " or ".join(repr(column) for column in sorted(absent.values(), key=str))
    present = abridge([repr(name[:40]) for name in names])
    fixes = " and ".join(f"--gin.{field.upper()}_COLUMN=..." for field in sorted(absent))
    return UserError(
        f"{where}: no field named {wanted} among {present}. Add it, or choose another with {fixes}"
    )


# JSON lines.


def _read_json_lines(
    path: epath.Path, columns: Mapping[str, Column], encoding: str
) -> NumberedFields:
    for number, line in read_lines(path, encoding):
        if not line.strip():
            continue
        where = f"{path}:{number}"
        row = _json_object(line, where)
        names, values = list(row), list(row.values())
        indices = _column_indices(names, columns, where)
        if len(indices) < len(columns):
            raise _missing_columns_error(where, names, columns)
        fields = {
            field: _json_text(values[index], columns[field], where)
            for field, index in indices.items()
        }
        yield number, fields


def _json_object(line: str, where: str) -> dict[str, object]:
    """The object on a line. Its numbers stay text, just as they were written."""
    advice = "Write one object a line."
    try:
        row = json.loads(line, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at column {error.colno}"
        raise UserError(f"{where}: bad JSON: {cause}. {advice}") from error
    except RecursionError as error:
        raise UserError(f"{where}: bad JSON: too deep. {advice}") from error
    if not isinstance(row, dict):
        raise UserError(f"{where}: the line is not a JSON object. {advice}")
    return row


def _json_text(value: object, column: Column, where: str) -> str:
    """A JSON value as text. Lists, objects and null are refused."""
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str) or _LONE_SURROGATE.search(value):
        raise UserError(
            f"{where}: {column!r} must be text or a number, not {json.dumps(value)[:60]}"
        )
    return value


# TSV and CSV.


class _Header(NamedTuple):
    line_number: int  # 0 if the file has no header.
    delimiter: str
    width: int  # The number of cells in a row, or 0 if the first row must tell.
    indices: dict[str, int]  # Each wanted field's index among the cells.


class _SplitLine(NamedTuple):
    """A line near the top of a file, split at one possible delimiter. It may be the header."""

    line_number: int
    delimiter: str
    names: list[str]


def read_delimited(
    path: epath.Path, columns: Mapping[str, Column], encoding: str, usual_header: Sequence[str] = ()
) -> NumberedFields:
    """As `read_table`, for a file that is split at tabs unless it is named as a CSV.

    Args:
        usual_header: The columns of a file that has no header. One with fewer has the last of them.
    """
    is_csv = file_type(path) == ".csv"
    lines = read_lines(path, encoding)
    top = list(itertools.islice(lines, _MAX_TITLE_LINES + 1))
    if not any(line.strip() for _, line in top):
        raise UserError(f"{path} is empty")
    header = _find_header(path, top, ",;\t" if is_csv else "\t", columns, usual_header)
    body = itertools.chain(top[header.line_number :], lines)

    # A TSV's quotes are text, unless its header shows that its writer quotes every field.
    header_text = dict(top).get(header.line_number, "")
    if is_csv or header_text.startswith('"'):
        rows = _split_with_quoting(path, body, header.delimiter)
    else:
        rows = _split_plainly(body, header.delimiter)
    yield from _wanted_fields(path, rows, header)


def _find_header(
    path: epath.Path,
    top: Sequence[NumberedLine],
    delimiters: str,
    columns: Mapping[str, Column],
    usual_header: Sequence[str],
) -> _Header:
    """The first of the `top` lines that names every wanted column, with any of the delimiters."""
    candidates = []
    for number, line in top:
        if line.strip():
            for delimiter in delimiters:
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                candidates.append(_SplitLine(number, delimiter, names))
    # Within a line, the delimiter that gives the most cells is the likeliest.
    candidates.sort(key=lambda candidate: (candidate.line_number, -len(candidate.names)))
    first = candidates[0]

    numbered = {field: column for field, column in columns.items() if isinstance(column, int)}
    if len(numbered) == len(columns):
        return _Header(line_number=0, delimiter=first.delimiter, width=0, indices=numbered)

    if usual_header:
        width = max(len(first.names), len(columns))
        candidates.append(_SplitLine(0, first.delimiter, list(usual_header[-width:])))
    for number, delimiter, names in candidates:
        indices = _column_indices(names, columns, f"{path}:{number}")
        if len(indices) == len(columns):
            while not names[-1].strip():  # Delimiters at the end of the header add no columns.
                names.pop()
            return _Header(number, delimiter, len(names), indices)
    raise _missing_columns_error(f"{path}:{first.line_number}", first.names, columns)


def _wanted_fields(path: epath.Path, rows: _NumberedCells, header: _Header) -> NumberedFields:
    """Checks each row's width, and picks out its fields.

    A blank row is skipped. In a table of one column it is an empty value, unless only blank rows
    follow it.
    """
    width = header.width
    pending_blanks: list[int] = []  # Their line numbers.
    for number, cells in rows:
        if not _has_text(cells):
            if width == 1 and len(cells) == 1:
                pending_blanks.append(number)
            continue
        for blank_number in pending_blanks:
            yield blank_number, dict.fromkeys(header.indices, "")
        pending_blanks.clear()

        if not width:
            width = max(len(cells), max(header.indices.values()) + 1)
        if len(cells) < width or _has_text(cells[width:]):
            raise UserError(
                f"{path}:{number}: the row has {len(cells)} field(s) where {width} are expected; "
                f"look for a missing or stray {header.delimiter!r}"
            )
        yield number, {field: cells[index].strip() for field, index in header.indices.items()}


def _has_text(cells: Sequence[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _split_plainly(lines: Iterable[NumberedLine], delimiter: str) -> _NumberedCells:
    """Each line's cells, split at every delimiter."""
    for number, line in lines:
        yield number, [_unescaped(cell) for cell in line.split(delimiter)]


def _unescaped(cell: str) -> str:
    """Turns `"a ""b"" c"` into `a "b" c`, and leaves any other cell as it is.

    Spreadsheets and pandas put a field that has quotes in quotes, and double its own.
    """
    if not (cell.startswith('"') and cell.endswith('"')):
        return cell
    inside = cell[1:-1]
    has_doubled_quotes = '""' in inside
    has_lone_quotes = '"' in inside.replace('""', "")
    if has_doubled_quotes and not has_lone_quotes:
        return inside.replace('""', '"')
    return cell


def _split_with_quoting(
    path: epath.Path, lines: Iterable[NumberedLine], delimiter: str
) -> _NumberedCells:
    """Each row's cells, with the number of its first line. A quoted cell may span lines."""
    lines_of_row: list[int] = []  # The numbers of those that the parser has taken for this row.

    def text() -> Iterator[str]:
        for number, line in lines:
            lines_of_row.append(number)
            yield line + "\n"

    try:
        for cells in csv.reader(text(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield lines_of_row[0], cells
            lines_of_row.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}:{lines_of_row[0]}: bad CSV: {error}. Close each quoted field, and double any "
            "quote inside one."
        ) from error
