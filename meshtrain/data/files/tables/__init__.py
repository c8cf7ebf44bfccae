"""Picks named columns out of tables: TSV, CSV, JSON, Parquet and Arrow.

A *field* is what the caller wants, such as `inputs`. A *column* is where the file has it, such as
`Question`. With `columns = {"inputs": "Question"}`:

    1  Exported on Monday          a title line, which is skipped
    2  id,question,answer          the header: the first line that has every wanted column
    3  7,"Why, then?",Because      ->  Row("a.csv:3", {"inputs": "Why, then?"}, {})

A value comes as the file holds it: a text, a number, None, a list or a dict. `as_text` is for the
fields that must be text.
"""

from collections.abc import Iterator, Sequence

from etils import epath

from meshtrain.data.files.file_types import COLUMNAR_TYPES, DELIMITED_TYPES, file_type
from meshtrain.data.files.tables.columns import Columns, NameTest, Row
from meshtrain.data.files.tables.delimited import read_delimited
from meshtrain.data.files.tables.json_rows import read_json


def read_table(
    path: epath.Path, choices: Sequence[Columns], encoding: str, others: NameTest = lambda _: False
) -> Iterator[Row]:
    """A table's rows.

    Args:
        choices: The sets of columns that would do, best first. One set serves the whole file: the
            first of which it has any column. It must then have them all.
        others: Picks further columns by name, which a row need not have.
    """
    if file_type(path) in DELIMITED_TYPES:
        return read_delimited(path, choices, encoding, others)
    if file_type(path) in COLUMNAR_TYPES:
        # Only a run that needs pyarrow pays for its import.
        from meshtrain.data.files.tables.columnar import read_columnar

        return read_columnar(path, choices, others)
    return read_json(path, choices, encoding, others)
