"""What format a file's name tells, and how the file is opened."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from meshtrain.language.errors import UserError

DELIMITED_TYPES = (".tsv", ".csv")
JSON_TYPES = (".jsonl", ".ndjson", ".json")
COLUMNAR_TYPES = (".parquet", ".arrow", ".feather")
TABLE_TYPES = (*DELIMITED_TYPES, *JSON_TYPES, *COLUMNAR_TYPES)

_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+)?$")
_BUFFER_BYTES = 2**16
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\noid ")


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


def _open_zstd(file: io.BufferedReader) -> Any:
    import pyarrow  # Only a run that needs it pays for the import.

    if not file.peek(1):  # pyarrow would take it for a whole file with no content.
        raise EOFError("the file is empty")
    return pyarrow.CompressedInputStream(file, "zstd")


class _AllStreams(io.RawIOBase):
    """Those of an xz or bz2 file. `lzma.open` stops in silence at one that it cannot start."""

    def __init__(self, decompressor: Callable[[], Any], file: io.BufferedReader) -> None:
        self._file, self._new_stream, self._stream = file, decompressor, decompressor()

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
                self._stream = self._new_stream()
            elif self._stream.needs_input and not (packed := self._file.read(_BUFFER_BYTES)):
                raise EOFError("it ends within a stream")
            content = self._stream.decompress(packed, len(buffer))
        buffer[: len(content)] = content
        return len(content)


# Each reads files that were compressed in several parts, and raises if one is cut or damaged.
_DECOMPRESSORS: dict[str, Callable[[io.BufferedReader], Any]] = {
    ".gz": gzip.open,
    ".bz2": functools.partial(_AllStreams, bz2.BZ2Decompressor),
    ".xz": functools.partial(_AllStreams, lzma.LZMADecompressor),
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


@contextlib.contextmanager
def open_bytes(path: epath.Path) -> Iterator[io.BufferedReader]:
    """Opens a file as a stream, on disk or in a bucket, and decompresses it as its name says."""
    suffix = compression(path)
    try:
        with path.open("rb") as stored:
            file = io.BufferedReader(stored, _BUFFER_BYTES)
            if _LFS_POINTER.match(file.peek()):
                raise UserError(
                    f"cannot read {path}: it is a Git LFS pointer, which stands for a file that "
                    "was not downloaded. Run `git lfs pull` in its repository."
                )
            # `to_parquet("a.parquet.gz", compression="gzip")` compresses only the columns.
            if suffix and not (file_type(path) == ".parquet" and file.peek().startswith(b"PAR1")):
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
