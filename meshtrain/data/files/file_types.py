"""What a file is, by its name and by its first bytes, and how it is opened.

The name alone chooses the reader. If the name is wrong, the first bytes say what the file is.
"""

import contextlib
import functools
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from etils import epath

from meshtrain.language.errors import UserError

DELIMITED_TYPES = (".tsv", ".csv")
JSON_TYPES = (".jsonl", ".ndjson", ".json")
COLUMNAR_TYPES = (".parquet", ".arrow", ".feather")
TABLE_TYPES = (*DELIMITED_TYPES, *JSON_TYPES, *COLUMNAR_TYPES)

_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?$")
_BUFFER_BYTES = 2**16


def file_type(path: epath.Path) -> str:
    """The suffix that tells the format: `.tsv` for `Train.TSV.gz` and `a.tsv-00000-of-00003`."""
    return _suffixes(path)[0]


def compression(path: epath.Path) -> str:
    """The suffix that tells the compression, such as `.gz`, or an empty text."""
    return _suffixes(path)[1]


def _suffixes(path: epath.Path) -> tuple[str, str]:
    """Those of the format and of the compression. A shard's number may follow either."""
    stem, last = os.path.splitext(_SHARD_NUMBER.sub("", path.name.lower()))
    if last not in _DECOMPRESSORS:
        return last, ""
    return os.path.splitext(_SHARD_NUMBER.sub("", stem))[1], last


# Opening.


def _open_with_arrow(codec: str, file: io.BufferedReader) -> Any:
    import pyarrow  # Only a run that needs it pays for the import.

    if not file.peek(1):  # pyarrow would take it for a whole file with no content.
        raise EOFError("the file is empty")
    return pyarrow.CompressedInputStream(file, codec)


class _XzStreams(io.RawIOBase):
    """All the streams of an xz file. `lzma.open` stops in silence at one that it cannot start."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._stream = file, lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):  # Zeros may pad a stream.
                    if not (packed := self._file.read(_BUFFER_BYTES)):
                        return 0
                self._stream = lzma.LZMADecompressor()
            elif self._stream.needs_input and not (packed := self._file.read(_BUFFER_BYTES)):
                raise EOFError("it ends within a stream")
            content = self._stream.decompress(packed, len(buffer))
        buffer[: len(content)] = content
        return len(content)


# Each reads files that were compressed in several parts, and raises if one is cut or damaged.
_DECOMPRESSORS: dict[str, Callable[[io.BufferedReader], Any]] = {
    ".gz": gzip.open,
    ".bz2": functools.partial(_open_with_arrow, "bz2"),
    ".xz": _XzStreams,
    ".zst": functools.partial(_open_with_arrow, "zstd"),
    ".zstd": functools.partial(_open_with_arrow, "zstd"),
}


@contextlib.contextmanager
def open_bytes(path: epath.Path) -> Iterator[io.BufferedReader]:
    """Opens a file as a stream, on disk or in a bucket, and decompresses it as its name says."""
    suffix = compression(path)
    try:
        with path.open("rb") as stored:
            file = io.BufferedReader(stored, _BUFFER_BYTES)
            content = _content_of(file)
            if content is _LFS_POINTER:
                raise content.error(path)
            # `to_parquet("a.parquet.gz", compression="gzip")` compresses only the columns.
            if suffix and not (content is _PARQUET and file_type(path) == ".parquet"):
                check_content(path, file, expected=suffix)
                file = io.BufferedReader(_DECOMPRESSORS[suffix](file), _BUFFER_BYTES)
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot read {path}: {error}{_advice(error, suffix)}") from error


def _advice(error: Exception, suffix: str) -> str:
    """A sentence to follow a decompressor's complaint. The system's errors speak for themselves."""
    if not suffix or getattr(error, "errno", None):
        return ""
    if "too much memory" in str(error):
        return ". It was made with zstd --long; unpack it with `zstd -d --long=31`."
    return f". It is cut short or damaged, or is no {suffix} file; fetch it again, or rename it."


# Telling a file by its first bytes.


class _Content(NamedTuple):
    first_bytes: bytes  # A regular expression.
    description: str
    suffixes: tuple[str, ...] = ()  # Those under which it is read.
    advice: str = ""  # For a file that is read under none.

    def error(self, path: epath.Path) -> UserError:
        advice = self.advice or f"Give it a name that ends in {self.suffixes[0]}."
        return UserError(f"cannot read {path}: it is {self.description}. {advice}")


_UNPACK = "Unpack it, and name the files or the folder that it holds."
_CONVERT = "Save its text as plain text, CSV, JSON lines or Parquet."
_PARQUET = _Content(rb"PAR1\x15", "a Parquet file", (".parquet",))
_LFS_POINTER = _Content(
    rb"version https://git-lfs\.github\.com/spec/v1\r?\noid ",
    "a Git LFS pointer, which stands for a file that was not downloaded",
    advice="Run `git lfs pull` in its repository.",
)
_CONTENTS = (
    _PARQUET,
    _LFS_POINTER,
    _Content(rb"ARROW1\0|\xff{4}", "an Arrow file", (".arrow", ".feather")),
    _Content(rb"\x1f\x8b", "compressed with gzip", (".gz",)),
    _Content(rb"BZh\d1AY&SY", "compressed with bzip2", (".bz2",)),
    _Content(rb"\xfd7zXZ\0", "compressed with xz", (".xz",)),
    _Content(rb"\x28\xb5\x2f\xfd", "compressed with zstd", (".zst", ".zstd")),
    _Content(rb"\x04\x22\x4d\x18", "compressed with LZ4", advice="Unpack it with `lz4 -d`."),
    _Content(
        rb"PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0",
        "a spreadsheet or an office document",
        advice=_CONVERT,
    ),
    _Content(
        rb"\x93NUMPY|PK\x03\x04.{26}[\w.]+\.npy", "NumPy's arrays, and not text", advice=_CONVERT
    ),
    _Content(rb"PK\x03\x04", "a zip archive", advice=_UNPACK),
    _Content(rb"7z\xbc\xaf", "a 7z archive", advice=_UNPACK),
    _Content(rb".{257}ustar(\0|  \0)", "a tar archive", advice=_UNPACK),
    _Content(rb"%PDF-\d", "a PDF", advice=_CONVERT),
    _Content(rb"SQLite format 3\0", "an SQLite database", advice=_CONVERT),
    _Content(rb"\x80[\x04\x05]\x95", "a Python pickle", advice=_CONVERT),
    _Content(rb"\x89PNG|\xff\xd8\xff", "an image", advice="Name only the files of text."),
)
# What a failed download often leaves. As plain text, a page may be just what is wanted.
_WEB_PAGE = _Content(
    rb"(?i)\s*<(!doctype html|html)", "a web page", advice="Download the raw file in its place."
)


def check_content(path: epath.Path, file: io.BufferedReader, expected: str) -> None:
    """Refuses a file whose first bytes belong to another format than the suffix `expected`."""
    content = _content_of(file)
    if content is _WEB_PAGE and expected not in (*TABLE_TYPES, *_DECOMPRESSORS):
        return
    if content and expected not in content.suffixes:
        raise content.error(path)


def _content_of(file: io.BufferedReader) -> _Content | None:
    head = file.peek()
    known = (*_CONTENTS, _WEB_PAGE)
    return next((each for each in known if re.match(each.first_bytes, head, re.DOTALL)), None)
