"""Parquet and Arrow files, read a batch of rows at a time. Importing this imports pyarrow."""

import io
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from etils import epath

from meshtrain.data.files.file_types import compression, file_type, open_bytes
from meshtrain.data.files.lines import MAX_CHARACTERS, too_long
from meshtrain.data.files.tables.columns import Columns, NameTest, Row, column_names
from meshtrain.language.errors import UserError

_BATCH_ROWS = 256  # Few, since a row may be a whole book.
_READ_BYTES = 2**22  # Without a size, pyarrow reads a row group's whole column at once.
_MAX_CELL_BYTES = 4 * MAX_CHARACTERS  # No character takes more than 4.
_ARROW_FILE_START = b"ARROW1"
_ARROW_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


def read_columnar(path: epath.Path, choices: Sequence[Columns], others: NameTest) -> Iterator[Row]:
    """As `read_table`. Of a Parquet file, only the wanted columns are read."""
    is_parquet = file_type(path) == ".parquet"
    with open_bytes(path) as stream:
        # Both formats are read from their end first, which a decompressor cannot do.
        file = io.BytesIO(stream.read()) if compression(path) else stream
        try:
            if is_parquet:
                table = pq.ParquetFile(
                    file, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
                )
                schema = table.schema_arrow
            else:
                schema, batches = _open_arrow(file)
            names = column_names(schema.names, choices, str(path))
            other_names = list(filter(others, schema.names))
            wanted = list(dict.fromkeys([*names.values(), *other_names]))
            if is_parquet:
                _check_row_groups(table.metadata, wanted, path)
                batches = table.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False)
            for place, row in _rows(batches, wanted, str(path)):
                fields = {field: row[name] for field, name in names.items()}
                yield Row(place, fields, {name: row[name] for name in other_names})
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"cannot read {path} as {'Parquet' if is_parquet else 'Arrow'}: "
                f"{str(error).strip().rstrip('.')}. If it is cut short or damaged, fetch it again. "
                "If it has another format, give it that suffix."
            ) from error


def _open_arrow(file: IO[bytes]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Opens Arrow's file form, which is Feather, or its stream form, which `datasets` writes."""
    if file.read(len(_ARROW_FILE_START)) == _ARROW_FILE_START:
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    # To pyarrow, a stream that is cut between two batches looks whole.
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - len(_ARROW_STREAM_END), 0))
    if file.read() != _ARROW_STREAM_END:
        raise pa.ArrowInvalid("it lacks the mark that ends a stream")
    file.seek(0)
    reader = pa.ipc.open_stream(file)
    return reader.schema, iter(reader)


def _rows(
    batches: Iterator[pa.RecordBatch], names: Sequence[str], path: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, and its value in each of the named columns."""
    first = 1
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):  # An Arrow file's batch may be all of it.
            columns = [batch[name].slice(start, _BATCH_ROWS) for name in names]
            for name, column in zip(names, columns, strict=True):
                column.validate(full=True)  # Damaged offsets would crash the process.
                if (index := _first_long_cell(column)) is not None:
                    raise too_long(f"{path}, row {first + index}: {name!r}")
            for number, values in enumerate(zip(*map(_values, columns), strict=True), first):
                yield f"{path}, row {number}", dict(zip(names, values, strict=True))
            first += len(columns[0])


def _values(column: pa.Array) -> Sequence[Any]:
    """A column's values as Python's. Floats stay NumPy's, so a float32 3.8 is not 3.7999999523."""
    if pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False)
    if getattr(column.type, "unit", None) == "ns":  # Python's times end at microseconds.
        return column.cast(pa.string()).to_pylist()
    if pa.types.is_nested(column.type):
        return _without_null_keys(column.to_pylist(maps_as_pydicts="strict"))
    return column.to_pylist()


def _without_null_keys(value: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_null_keys(x) for key, x in value.items() if x is not None}
    return list(map(_without_null_keys, value)) if isinstance(value, list) else value


# The limit on a cell's size.


def _check_row_groups(metadata: pq.FileMetaData, names: Sequence[str], path: epath.Path) -> None:
    """Refuses what the footer shows to be far too long, before any of it is decompressed."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            name = chunk.path_in_schema.partition(".")[0]
            if (
                name in names
                and chunk.total_uncompressed_size > group.num_rows * _MAX_CELL_BYTES > 0
            ):
                raise too_long(f"{path}, from row {first} on: {name!r}")
        first += group.num_rows


def _first_long_cell(column: pa.Array) -> int | None:
    if column.nbytes <= MAX_CHARACTERS:
        return None
    sizes = (_characters(column.slice(index, 1)) for index in range(len(column)))
    return next((i for i, size in enumerate(sizes) if size > MAX_CHARACTERS), None)


def _characters(cells: pa.Array) -> int:
    """The size of all the text in some cells, at any depth."""
    kind = cells.type
    if pa.types.is_dictionary(kind):
        return _characters(cells.dictionary_decode())
    if pa.types.is_struct(kind):
        return sum(map(_characters, cells.flatten()))
    if pa.types.is_nested(kind) and not pa.types.is_map(kind):
        return _characters(cells.flatten())
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return pc.sum(pc.utf8_length(cells.cast(pa.large_string()))).as_py() or 0
    return cells.nbytes
