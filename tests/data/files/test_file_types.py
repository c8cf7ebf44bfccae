"""One corpus in every format and compression, whole, cut short and misnamed."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from etils import epath

from meshtrain import UserError
from meshtrain.data import TextFiles
from meshtrain.data.files.tables import read_table

TEXTS = [f'  naïve "猫" {number},\n\tand more ' for number in range(600)]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def delimited(rows, delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def parquet(table):
    file = io.BytesIO()
    pq.write_table(table, file, row_group_size=280)
    return file.getvalue()


def arrow(table, new_writer):
    file = io.BytesIO()
    with new_writer(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=280)
    return file.getvalue()


TABLE = pa.Table.from_pylist(ROWS)
FILES = {
    "a.jsonl": json_lines(ROWS),
    "lines.json": json_lines(ROWS),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "a.csv": delimited(ROWS, ","),
    "a.tsv": delimited(ROWS, "\t"),
    "a.snappy.parquet": parquet(TABLE),
    "stream.arrow": arrow(TABLE, pa.ipc.new_stream),
    "file.arrow": arrow(TABLE, pa.ipc.new_file),
}


def write(folder, name, content):
    path = epath.Path(folder) / name
    path.write_bytes(content)
    return path


def texts(path):
    return [document[0] for document in TextFiles().examples(path, True, True)]


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_texts(tmp_path, bucket, name):
    content = FILES[name]
    assert texts(write(tmp_path, name, content)) == TEXTS
    assert texts(write(bucket, name, content)) == TEXTS
    for suffix, compress in COMPRESSORS.items():
        in_two_parts = compress(content[:1001]) + compress(b"") + compress(content[1001:])
        assert texts(write(tmp_path, name + suffix, in_two_parts)) == TEXTS
    assert texts(write(bucket, f"{name}.zst", COMPRESSORS[".zst"](content))) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.jsonl-00000-of-00003", FILES["a.jsonl"]),
        ("train.JSONL.07", FILES["a.jsonl"]),
        ("train.jsonl-00000-of-00003.gz", gzip.compress(FILES["a.jsonl"])),
        ("train.jsonl.gz-00000-of-00003", gzip.compress(FILES["a.jsonl"])),
        ("c4-train.00000-of-01024.json.gz", gzip.compress(FILES["a.jsonl"])),
        ("columns_compressed.parquet.gz", FILES["a.snappy.parquet"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_shards_as_they_are_named(tmp_path, name, content):
    assert texts(write(tmp_path, name, content)) == TEXTS


@pytest.mark.parametrize(
    "name", [*(f"a.jsonl{suffix}" for suffix in COMPRESSORS), *list(FILES)[-3:]]
)
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    content = FILES.get(name) or COMPRESSORS[name.removeprefix("a.jsonl")](FILES["a.jsonl"])
    # Without its last 8 bytes, an Arrow stream ends between two batches.
    for size in (3, len(content) // 2, len(content) - 8, len(content) - 1):
        with pytest.raises(UserError, match=f"cannot read .*{name}.* cut short"):
            texts(write(tmp_path, name, content[:size]))


def archive(kind, member):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as zipped:
            zipped.writestr(member, "text")
    else:
        with tarfile.open(fileobj=file, mode="w:gz") as tarred:
            tarred.addfile(tarfile.TarInfo(member))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((name, LFS_POINTER, "git lfs pull") for name in ("a.txt", "a.parquet", "a.jsonl.zst")),
        ("a.bin", FILES["a.snappy.parquet"], "this is not utf-8 text"),
        ("a.parquet", FILES["stream.arrow"], "as Parquet.*give it that suffix"),
        ("a.jsonl", gzip.compress(b"{}"), "give a compressed file its suffix"),
        ("a.jsonl.gz", lzma.compress(b"{}"), "is no .gz file"),
        ("a.jsonl.zst", b"", "the file is empty"),
        ("a.csv", b"\n<!DOCTYPE html>\n<html>", "no field named .*DOCTYPE"),
        ("a.zip", archive("zip", "a.txt"), "Unpack an archive"),
        ("a.tar.gz", archive("tar", "a.txt"), "Unpack an archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        texts(write(tmp_path, name, content))


def test_a_text_that_only_starts_like_another_format_is_text(tmp_path):
    for text in ("PAR1 is a gene.", "BZh", "<html>", "PK"):
        assert texts(write(tmp_path, "a.txt", text.encode())) == [text]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array(["a", None, "", "b"], pa.large_string()), ["a", "b"]),
        (pa.array(["a", "b", "a"]).dictionary_encode(), ["a", "b", "a"]),
        (pa.array(["é".encode()]), ["é"]),
        (pa.array([7, None]), ["7"]),
        (pa.array([3.8, 5, np.nan, None], pa.float32()), ["3.8", "5.0"]),
        (pa.array([1], pa.timestamp("ns")), ["1970-01-01 00:00:00.000000001"]),
        (pa.array([True]), ["true"]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_the_types_of_a_parquet_column(tmp_path, column, expected):
    assert texts(write(tmp_path, "a.parquet", parquet(pa.table({"text": column})))) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"inputs": ["a", "b"], "targets": ["c", None]}, ", row 2: 'targets' must be .* not null"),
        ({"text": [[5, 17]]}, r", row 1: 'text' must be text or a number, not \[5, 17\]"),
        ({"text": [b"\xff"]}, ", row 1: 'text' must be text, but is not valid Unicode"),
        ({"content": ["a"]}, ": no field named .*'text' or .* among 'content'.*TEXT_COLUMN"),
    ],
)
def test_a_fault_in_parquet_is_refused_with_its_row(tmp_path, columns, message):
    with pytest.raises(UserError, match=rf"a\.parquet{message}"):
        texts(write(tmp_path, "a.parquet", parquet(pa.table(columns))))


def test_a_table_gives_its_values_as_they_are(tmp_path):
    row = {"messages": [{"role": "user", "content": " Hi", "weight": 0.5}], "n": 3, "none": None}
    files = {"a.jsonl": json_lines([row]), "a.parquet": parquet(pa.Table.from_pylist([row]))}
    for name, content in files.items():
        choices = [{"text": "text"}, {field: field for field in row}]
        (found,) = read_table(write(tmp_path, name, content), choices, "utf-8")
        assert found.fields == row


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("place", [0, 40])
def test_a_damaged_later_stream_is_refused(tmp_path, suffix, place):
    first, second = (COMPRESSORS[suffix](json_lines(rows)) for rows in (ROWS[:300], ROWS[300:]))
    second = bytearray(second)
    second[place] ^= 16
    with pytest.raises(UserError):
        texts(write(tmp_path, f"a.jsonl{suffix}", first + bytes(second)))


@pytest.mark.parametrize("padding", [4, 2**17])
def test_zeros_may_pad_the_streams_of_an_xz_file(tmp_path, padding):
    streams = [lzma.compress(json_lines(rows)) + bytes(padding) for rows in (ROWS[:9], ROWS[9:])]
    assert texts(write(tmp_path, "a.jsonl.xz", b"".join(streams))) == TEXTS


@pytest.mark.parametrize("save", [parquet, lambda table: arrow(table, pa.ipc.new_stream)])
def test_a_cell_over_the_limit_is_refused(tmp_path, save):
    name, half = "a.parquet" if save is parquet else "a.arrow", "a" * 2**23
    chats = [[{"role": "assistant", "content": half}] * count for count in (1, 2)]
    for column, cells in {"text": ["é" * 2**24, f"{half}{half}."], "messages": chats}.items():
        with pytest.raises(UserError, match=f"row 2: '{column}' is over the limit of 16,777,216"):
            texts(write(tmp_path, name, save(pa.table({column: cells}))))
