"""Picks named columns out of tables: TSV, CSV, JSON, Parquet and Arrow.

A *field* is what the caller wants, such as `inputs`. A *column* is where the file has it, such as
`Question`. With `columns = {"inputs": "Question"}`:

    1  Exported on Monday          a title line, which is skipped
    2  id,question,answer          the header: the first line that has every wanted column
    3  7,"Why, then?",Because      ->  (3, {"inputs": "Why, then?"})

A value comes as the file holds it: a text, a number, None, a list or a dict. `as_text` is for the
fields that must be text.
"""

from collections.abc import Sequence

from etils import epath

from meshtrain.data.files.file_types import COLUMNAR_TYPES, DELIMITED_TYPES, file_type
from meshtrain.data.files.tables.columns import (
    OTHERS,
    Columns,
    NameTest,
    NumberedFields,
    as_text,
    is_null,
)
from meshtrain.data.files.tables.delimited import read_delimited
from meshtrain.data.files.tables.json_rows import read_json

__all__ = [
    "OTHERS",
    "Columns",
    "NameTest",
    "NumberedFields",
    "as_text",
    "is_null",
    "place_of",
    "read_table",
]


def read_table(
    path: epath.Path, choices: Sequence[Columns], encoding: str, others: NameTest = None
) -> NumberedFields:
    """Each row's number and its `{field: value}`.

    Args:
        choices: The sets of columns that would do, best first. One set serves the whole file: the
            first of which it has any column. It must then have them all.
        others: Picks further columns by name, which a row need not have. They come as `OTHERS`.
    """
    if file_type(path) in DELIMITED_TYPES:
        return read_delimited(path, choices, encoding, others=others)
    if file_type(path) in COLUMNAR_TYPES:
        # Only a run that needs pyarrow pays for its import.
        from meshtrain.data.files.tables.columnar import read_columnar

        return read_columnar(path, choices, others)
    return read_json(path, choices, encoding, others)


def place_of(path: epath.Path, number: int) -> str:
    """Where a row is, for messages: on a line, or at a count from 1 in a file with no lines."""
    return f"{path}, row {number}" if file_type(path) in COLUMNAR_TYPES else f"{path}:{number}"
