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
from typing import NamedTuple

from etils import epath

from meshtrain.data.files.file_types import file_type
from meshtrain.data.files.lines import MAX_CHARACTERS, NumberedLine, read_lines
from meshtrain.data.files.tables.columns import (
    Columns,
    NameTest,
    Row,
    column_indices,
    column_names,
    missing_columns_error,
)
from meshtrain.data.findings import Finding, note
from meshtrain.language.errors import UserError

_MAX_TITLE_LINES = 20
_ROWS_BEYOND_DOUBT = 100
_UNCLOSED = r'"(?:[^"]++|"")*+'  # An opening quote, then text in which each quote is doubled.
_UNCLOSED_CELL = re.compile(_UNCLOSED)
_ESCAPED_CELL = re.compile(rf'(?=.+""){_UNCLOSED}"')  # No writer would quote `"a"`, so that stays.
_WRITERS_CELL = rf'(?:{_UNCLOSED}"|[^"\t]*+)'
_WRITERS_ROW = re.compile(rf"{_WRITERS_CELL}(?:\t{_WRITERS_CELL})*")


class _Header(NamedTuple):
    line_number: int  # 0 if the file has no header.
    delimiter: str
    names: list[str]  # Empty if the first row must tell how many there are.


class _Cells(NamedTuple):
    line_number: int
    text: str
    cells: list[str]


class _BadQuoting(UserError):
    """A quoted cell is never closed, or text follows its closing quote."""


def read_delimited(
    path: epath.Path,
    choices: Sequence[Columns],
    encoding: str,
    others: NameTest = lambda _: False,
    usual_header: Sequence[str] = (),
) -> Iterator[Row]:
    """As `read_table`, for a file that is split at tabs unless it is named as a CSV.

    Args:
        usual_header: The columns of a file that has no header. One with fewer has the last of them.
    """
    # The limit is the whole process's, so it is raised only when it is needed, and never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    is_csv, name, lines = file_type(path) == ".csv", str(path), read_lines(path, encoding)
    top = dict(itertools.islice(lines, _MAX_TITLE_LINES + 1))
    header, indices = _find_header(name, top, ",;\t" if is_csv else "\t", choices, usual_header)
    body = itertools.chain(list(top.items())[header.line_number :], lines)

    # A header that is typed as `a, b, c` shows that the spaces around a cell are not text.
    header_text = top.get(header.line_number, "")
    is_padded = {x[0] for x in header_text.split(header.delimiter)[1:] if x} == {" "}
    if is_csv or header_text.startswith('"'):
        rows = _split_csv(name, body, header.delimiter, is_padded)
    else:
        is_quoted = functools.cache(lambda: _is_quoted_by_a_writer(path, encoding, header))
        rows = _split_tsv(name, body, is_quoted, is_padded)
    for place, cells in _of_the_right_width(name, rows, header, max(indices.values())):
        columns = [x.strip() for x in header.names] or map(str, range(len(cells)))
        other_cells = {x: y for x, y in zip(columns, cells, strict=False) if x and others(x)}
        yield Row(place, {field: cells[index] for field, index in indices.items()}, other_cells)


def _find_header(
    path: str,
    top: dict[int, str],
    delimiters: str,
    choices: Sequence[Columns],
    usual_header: Sequence[str],
) -> tuple[_Header, dict[str, int]]:
    """The first of the `top` lines that names the wanted columns, and each field's index there."""
    candidates = [
        _Header(number, x, next(csv.reader([line], delimiter=x, skipinitialspace=True)))
        for number, line in top.items()
        if line.strip()
        for x in delimiters
    ]
    if not candidates:
        raise UserError(f"{path} is empty")
    # Within a line, the delimiter that gives the most cells is the likeliest.
    candidates.sort(key=lambda candidate: (candidate.line_number, -len(candidate.names)))
    first, best = candidates[0], choices[0]
    if len(numbered := {field: x for field, x in best.items() if isinstance(x, int)}) == len(best):
        return _Header(0, first.delimiter, names=[]), numbered
    if usual_header:
        width = max(len(first.names), len(best))
        candidates.append(_Header(0, first.delimiter, list(usual_header[-width:])))
    for candidate in candidates:
        indices = column_indices(candidate.names, best, f"{path}:{candidate.line_number}")
        if len(indices) == len(best):
            return candidate, indices

    # Only titles may be above a lesser choice, or a row with the word `text` would be the header.
    widest = 0
    for candidate in candidates:
        names, where = candidate.names, f"{path}:{candidate.line_number or first.line_number}"
        width = sum(bool(name.strip()) for name in names)
        if width > widest and any(column_indices(names, choice, where) for choice in choices):
            return candidate, column_indices(names, column_names(names, choices, where), where)
        widest = max(widest, width)
    error = missing_columns_error(first.names, choices, f"{path}:{first.line_number}")
    if len(first.names) == 1 and re.search("[,;]", first.names[0]):
        raise UserError(f"{error} If commas or semicolons divide its fields, name the file *.csv.")
    raise error


def _of_the_right_width(
    path: str, rows: Iterable[_Cells], header: _Header, last_index: int
) -> Iterator[tuple[str, list[str]]]:
    """Each row's place and cells. In a table of one column, a blank row is an empty value."""
    most = len(header.names)
    least = max((count for count, name in enumerate(header.names, 1) if name.strip()), default=0)
    blanks = []  # They count only if a row follows them.
    for number, _, cells in rows:
        place = f"{path}:{number}"
        if not _has_text(cells):
            if least == len(cells) == 1:
                blanks.append((place, [""]))
            continue
        if not least:
            least = most = max(len(cells), last_index + 1)
        if len(cells) < least or _has_text(cells[most:]):
            raise UserError(
                f"{place}: the row has {len(cells)} field(s) where {most} are expected; "
                f"look for a missing or stray {header.delimiter!r} or quote"
            )
        if _has_text(cells[least:]):
            note({Finding.UNNAMED_COLUMNS: place})
        yield from (*blanks, (place, cells))
        blanks.clear()


def _has_text(cells: Sequence[str]) -> bool:
    return any(map(str.strip, cells))


def _split_csv(
    path: str, lines: Iterable[NumberedLine], delimiter: str, is_padded: bool
) -> Iterator[_Cells]:
    """A quoted cell may span lines. A space that starts a cell is text, unless a quote follows."""
    taken: list[NumberedLine] = []  # The lines that the parser has taken for this row.
    raw_cell = re.compile(rf'{delimiter}(?: *{_UNCLOSED}"|([^{delimiter}]*))')

    def fed_lines() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line[1] + "\n"

    parser = csv.reader(fed_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in parser:
            text = "\n".join([line for _, line in taken])
            if is_padded or text.startswith(" ") or f"{delimiter} " in text:
                # The parser has dropped the first spaces of each cell, to find any quote.
                for index, match in enumerate(raw_cell.finditer(delimiter + text)):
                    if match[1] is not None and cells:
                        cells[index] = match[1].strip(" ") if is_padded else match[1]
            yield _Cells(taken[0][0], text, cells)
            taken.clear()
    except csv.Error as error:
        raise _BadQuoting(
            f"{path}:{taken[0][0]}: bad CSV: {error}. Close each quoted field, and double any "
            "quote inside one."
        ) from error


def _split_tsv(
    path: str, lines: Iterator[NumberedLine], is_quoted: Callable[[], bool], is_padded: bool
) -> Iterator[_Cells]:
    """`is_quoted` is asked whether an unclosed quote goes on past its cell."""
    for number, line in lines:
        cells = [x.strip(" ") for x in line.split("\t")] if is_padded else line.split("\t")
        if line == '""':  # A writer's empty row, in a table of one column.
            cells = [""]
        elif '"' in line and any(map(_UNCLOSED_CELL.fullmatch, cells)) and is_quoted():
            rest = itertools.chain([(number, line)], lines)
            cells = next(_split_csv(path, rest, "\t", is_padded)).cells
        elif '"' in line:
            cells = [x[1:-1].replace('""', '"') if _ESCAPED_CELL.fullmatch(x) else x for x in cells]
        yield _Cells(number, line, cells)


def _is_quoted_by_a_writer(path: epath.Path, encoding: str, header: _Header) -> bool:
    """Whether a TSV's quotes all enclose whole cells, and leave its rows of one width.

    This reads the file a second time, until the answer is beyond doubt.
    """
    body = itertools.islice(read_lines(path, encoding), header.line_number, None)
    width = len(header.names)
    telling_rows = 0  # Those that would be of the wrong width if their quotes were text.
    try:
        for _, text, cells in _split_csv(str(path), body, "\t", is_padded=False):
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
