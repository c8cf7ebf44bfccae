"""TSV and CSV files.

Two kinds of TSV are in use. In GLUE's, a quote is text, and may never be closed. In those of pandas
and spreadsheets, a cell that holds a quote, a tab or a line break is in quotes. With → for a tab:

    "It was over→0                 "one line
    he said "no" twice→1           and another"→1

Most lines mean the same in both. At the first that does not, the file is read ahead. It is of the
second kind if all its quotes are where such a writer would put them.
"""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from meshtrain.data.files.file_types import file_type
from meshtrain.data.files.lines import MAX_LINE_CHARACTERS, NumberedLine, read_lines
from meshtrain.data.files.tables.columns import (
    OTHERS,
    Columns,
    NameTest,
    NumberedFields,
    choose_columns,
    column_indices,
    column_names,
    missing_columns_error,
)
from meshtrain.data.findings import Finding, note
from meshtrain.language.errors import UserError

_NumberedCells = Iterator[tuple[int, list[str]]]

_MAX_TITLE_LINES = 20
_ROWS_BEYOND_DOUBT = 100
_UNCLOSED = r'"(?:[^"]++|"")*+'  # An opening quote, then text in which each quote is doubled.
_UNCLOSED_CELL = re.compile(_UNCLOSED)
_QUOTED_CELL = re.compile(f'{_UNCLOSED}"')
_WRITERS_CELL = rf'(?:{_UNCLOSED}"|[^"\t]*+)'
_WRITERS_ROW = re.compile(rf"{_WRITERS_CELL}(?:\t{_WRITERS_CELL})*")


class _Header(NamedTuple):
    line_number: int  # 0 if the file has no header.
    delimiter: str
    names: list[str]  # Empty if the first row must tell how many there are.
    indices: dict[str, int]  # Each wanted field's index among the cells.

    @property
    def named_width(self) -> int:
        """The number of cells that a row must have: those up to the last column with a name."""
        return max((count for count, name in enumerate(self.names, 1) if name.strip()), default=0)


def read_delimited(
    path: epath.Path,
    choices: Sequence[Columns],
    encoding: str,
    usual_header: Sequence[str] = (),
    others: NameTest = None,
) -> NumberedFields:
    """As `read_table`, for a file that is split at tabs unless it is named as a CSV.

    Args:
        usual_header: The columns of a file that has no header. One with fewer has the last of them.
    """
    # The limit is the whole process's, so it is raised only when it is needed, and never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    is_csv = file_type(path) == ".csv"
    lines = read_lines(path, encoding)
    top = list(itertools.islice(lines, _MAX_TITLE_LINES + 1))
    if not any(line.strip() for _, line in top):
        raise UserError(f"{path} is empty")
    header = _find_header(path, top, ",;\t" if is_csv else "\t", choices, usual_header)
    body = itertools.chain(top[header.line_number :], lines)

    header_text = dict(top).get(header.line_number, "")
    is_padded = _is_padded(header_text, header.delimiter)
    if is_csv or header_text.startswith('"'):
        rows = _split_csv(path, body, header.delimiter, is_padded)
    else:
        is_quoted = functools.cache(lambda: _is_quoted_by_a_writer(path, encoding, header))
        rows = _split_tsv(path, body, is_quoted, is_padded)
    yield from _wanted_fields(path, rows, header, others)


# The header.


def _find_header(
    path: epath.Path,
    top: Sequence[NumberedLine],
    delimiters: str,
    choices: Sequence[Columns],
    usual_header: Sequence[str],
) -> _Header:
    """The first of the `top` lines that names every wanted column, with any of the delimiters."""
    candidates = []
    for number, line in top:
        if line.strip():
            for delimiter in delimiters:
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                candidates.append(_Header(number, delimiter, names, indices={}))
    # Within a line, the delimiter that gives the most cells is the likeliest.
    candidates.sort(key=lambda candidate: (candidate.line_number, -len(candidate.names)))
    first = candidates[0]

    best = choices[0]
    numbered = {field: column for field, column in best.items() if isinstance(column, int)}
    if len(numbered) == len(best):
        return _Header(0, first.delimiter, names=[], indices=numbered)
    if usual_header:
        width = max(len(first.names), len(best))
        candidates.append(_Header(0, first.delimiter, list(usual_header[-width:]), indices={}))
    for candidate in candidates:
        indices = column_indices(candidate.names, best, f"{path}:{candidate.line_number}")
        if len(indices) == len(best):
            return candidate._replace(indices=indices)

    # Only titles may be above a lesser choice, or a row with the word `text` would be the header.
    for candidate in _fuller_than_all_above(candidates):
        where = f"{path}:{candidate.line_number or first.line_number}"
        if column_indices(candidate.names, choose_columns(candidate.names, choices, where), where):
            found = column_names(candidate.names, choices, where)
            return candidate._replace(indices=column_indices(candidate.names, found, where))
    error = missing_columns_error(first.names, choices, f"{path}:{first.line_number}")
    if len(first.names) == 1 and re.search("[,;]", first.names[0]):
        raise UserError(f"{error} If commas or semicolons divide its fields, name the file *.csv.")
    raise error


def _fuller_than_all_above(candidates: Sequence[_Header]) -> Iterator[_Header]:
    """The lines that have more cells with text than any before them."""
    most = 0
    for candidate in candidates:
        count = sum(1 for name in candidate.names if name.strip())
        if count > most:
            most = count
            yield candidate


def _is_padded(header_text: str, delimiter: str) -> bool:
    """Whether the header is typed as `a, b, c`, which shows that the spaces are not text."""
    later_names = [name for name in header_text.split(delimiter)[1:] if name]
    return bool(later_names) and all(name.startswith(" ") for name in later_names)


# The rows.


def _wanted_fields(
    path: epath.Path, rows: _NumberedCells, header: _Header, others: NameTest
) -> NumberedFields:
    """Checks each row's width, and picks out its fields.

    A blank row is skipped. In a table of one column it is an empty value, unless only blank rows
    follow it.
    """
    least, most = header.named_width, len(header.names)
    pending_blanks: list[int] = []  # Their line numbers.

    def fields_of(cells: Sequence[str]) -> dict[str, Any]:
        fields: dict[str, Any] = {field: cells[index] for field, index in header.indices.items()}
        if others:
            names = [name.strip() for name in header.names] or map(str, range(len(cells)))
            fields[OTHERS] = {x: y for x, y in zip(names, cells, strict=False) if x and others(x)}
        return fields

    for number, cells in rows:
        if not _has_text(cells):
            if least == 1 and len(cells) == 1:
                pending_blanks.append(number)
            continue
        for blank_number in pending_blanks:
            yield blank_number, fields_of([""])
        pending_blanks.clear()

        if not least:
            least = most = max(len(cells), max(header.indices.values()) + 1)
        if len(cells) < least or _has_text(cells[most:]):
            raise UserError(
                f"{path}:{number}: the row has {len(cells)} field(s) where {most} are expected; "
                f"look for a missing or stray {header.delimiter!r} or quote"
            )
        if _has_text(cells[least:]):
            note({Finding.UNNAMED_COLUMNS: f"{path}:{number}"})
        yield number, fields_of(cells)


def _has_text(cells: Sequence[str]) -> bool:
    return any(map(str.strip, cells))


def _split_csv(
    path: epath.Path, lines: Iterable[NumberedLine], delimiter: str, is_padded: bool
) -> _NumberedCells:
    """Each row's cells. A space that starts one is text, unless an opening quote follows it."""
    for number, text, cells in _parse(path, lines, delimiter):
        if is_padded or text.startswith(" ") or f"{delimiter} " in text:
            cells = _respaced(cells, text, is_padded)
        yield number, cells


def _respaced(cells: Sequence[str], text: str, is_padded: bool) -> list[str]:
    """A row's cells, of which the unquoted have all the spaces around them or, if padded, none.

    The parser skips a cell's first spaces, to find any quote after them. `text` still has them.
    """
    restored = []
    start = 0  # Of the cell, in `text`.
    for cell in cells:
        content = start
        while text.startswith(" ", content):
            content += 1
        if text.startswith('"', content):
            restored.append(cell)
            end = content + len(cell) + cell.count('"') + 2  # Its quotes are doubled, within two.
        else:
            end = content + len(cell)
            restored.append(cell.rstrip(" ") if is_padded else text[start:end])
        start = end + 1
    return restored


def _split_tsv(
    path: epath.Path, lines: Iterator[NumberedLine], is_quoted: Callable[[], bool], is_padded: bool
) -> _NumberedCells:
    """Each row's cells. `is_quoted` is asked whether an unclosed quote goes on past its cell."""
    for number, line in lines:
        cells = line.split("\t")
        if is_padded:
            cells = [cell.strip(" ") for cell in cells]
        if line == '""':  # A writer's empty row, in a table of one column.
            cells = [""]
        elif '"' in line:
            if any(map(_UNCLOSED_CELL.fullmatch, cells)) and is_quoted():
                _, text, cells = next(_parse(path, itertools.chain([(number, line)], lines), "\t"))
                cells = _respaced(cells, text, is_padded)
            else:
                cells = [_unescaped(cell) for cell in cells]
        yield number, cells


def _unescaped(cell: str) -> str:
    """Turns a writer's `"a ""b"" c"` into `a "b" c`. No writer would quote `"a"`, so it stays."""
    if _QUOTED_CELL.fullmatch(cell) and '"' in cell[1:-1]:
        return cell[1:-1].replace('""', '"')
    return cell


def _is_quoted_by_a_writer(path: epath.Path, encoding: str, header: _Header) -> bool:
    """Whether a TSV's quotes all enclose whole cells, and leave its rows of one width.

    This reads the file a second time, until the answer is beyond doubt.
    """
    body = itertools.islice(read_lines(path, encoding), header.line_number, None)
    width = len(header.names)
    telling_rows = 0  # Those that would be of the wrong width if their quotes were text.
    try:
        for _, text, cells in _parse(path, body, "\t"):
            if not text:
                continue
            width = width or len(cells)
            if len(cells) != width or not _WRITERS_ROW.fullmatch(text):
                return False
            if any(line.count("\t") + 1 != width for line in text.split("\n")):
                telling_rows += 1
                if telling_rows == _ROWS_BEYOND_DOUBT:
                    break
    except _BadQuoting:
        return False
    if not telling_rows and width > 1:
        note({Finding.QUOTED_LINES: str(path)})
    return True


class _BadQuoting(UserError):
    """A quoted cell is never closed, or text follows its closing quote."""


def _parse(
    path: epath.Path, lines: Iterable[NumberedLine], delimiter: str
) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's first line number, its text and its cells. A quoted cell may span lines."""
    lines_of_row: list[NumberedLine] = []  # Those that the parser has taken for this row.

    def fed_lines() -> Iterator[str]:
        for number, line in lines:
            lines_of_row.append((number, line))
            yield line + "\n"

    parser = csv.reader(fed_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in parser:
            yield lines_of_row[0][0], "\n".join([line for _, line in lines_of_row]), cells
            lines_of_row.clear()
    except csv.Error as error:
        raise _BadQuoting(
            f"{path}:{lines_of_row[0][0]}: bad CSV: {error}. Close each quoted field, and double "
            "any quote inside one."
        ) from error
