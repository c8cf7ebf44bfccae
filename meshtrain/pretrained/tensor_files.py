"""Reads and writes safetensors files a tensor at a time, on a disk or in a bucket.

The library's own reader maps a local file, so it cannot read from a bucket, and its writer needs a
whole file's tensors in memory. A file is the length of its header in 8 bytes, that header as JSON,
and then the bytes of each tensor.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.paths import ByteRange, is_in_bucket, read_ranges
from meshtrain.pretrained.exchange import read_together

_LENGTH_BYTES = 8
_END_BYTES = 2**20
_MAX_HEADER_BYTES = 10**8  # The format's own limit.
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}


class WeightFile:
    """A file on a disk or in a bucket."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path

    @property
    def is_remote(self) -> bool:
        return is_in_bucket(self.path)

    def exists(self) -> bool:
        return self.path.exists()

    def size(self) -> int:
        return self.path.stat().length

    def will_be_read(self) -> None:
        """Is called before any tensor is read."""

    def read(self, start: int, end: int) -> bytes:
        """Just these bytes. An open file in a bucket would fetch megabytes beyond them."""
        return read_ranges([ByteRange(str(self.path), start, end)])[0] if start < end else b""


class Entry(NamedTuple):
    """What a file's header says of a tensor."""

    dtype: str  # As the format spells it.
    shape: list[int]
    byte_count: int

    @classmethod
    def of(cls, shape: list[int], dtype: np.dtype) -> "Entry":
        name = next(name for name, known in _FLOATS.items() if known == dtype)
        return cls(name, shape, math.prod(shape) * dtype.itemsize)


class PublicTensor(Protocol):
    """A tensor of a checkpoint: one that a file holds, or one that is made of several."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> list[int]: ...

    @property
    def entry(self) -> Entry:
        """What an export's header says of a copy of it, whose content `read_bytes` gives."""

    def read_bytes(self) -> np.ndarray: ...

    def read(self) -> np.ndarray: ...

    def __getitem__(self, index: int) -> "PublicTensor": ...


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor that is described by a file's header, and has not been read yet."""

    name: str
    dtype: str
    shape: list[int]
    file: WeightFile
    start: int  # Its bytes are those of the file from `start` up to `end`.
    end: int

    def read(self) -> np.ndarray:
        """The whole tensor. Every host must call this, and reads its share of the bytes."""
        if self.dtype not in _FLOATS:
            raise UserError(
                f"{self.file.path}: {self.name} is of the type {self.dtype}, and meshtrain reads "
                f"only {', '.join(_FLOATS)}. Use a checkpoint that is not quantized."
            )
        content = self.read_bytes()
        with _reading(self.file.path):
            return content.view(_FLOATS[self.dtype]).reshape(self.shape)

    def read_bytes(self) -> np.ndarray:
        """The same as uint8, whatever its type."""
        self.file.will_be_read()
        return read_together(functools.partial(_read_range, self.file), self.start, self.end)

    def __getitem__(self, index: int) -> "StoredTensor":
        """Its part at one index of the first axis."""
        size = (self.end - self.start) // self.shape[0]
        start = self.start + index * size
        return dataclasses.replace(self, shape=self.shape[1:], start=start, end=start + size)

    @property
    def entry(self) -> Entry:
        return Entry(self.dtype, self.shape, self.end - self.start)

    def ends(self) -> bytes:
        """Its first and last bytes, by which two remote tensors are told apart."""
        size = min(_END_BYTES, self.end - self.start)
        starts = self.start, self.end - size
        return b"".join(_read_range(self.file, start, start + size) for start in starts)


def stored_tensors(file: WeightFile) -> list[StoredTensor]:
    """The tensors that a file holds. Only its header is read."""
    with _reading(file.path):
        file_size = file.size()
        header_size = int.from_bytes(_read_range(file, 0, min(_LENGTH_BYTES, file_size)), "little")
        data_start = _LENGTH_BYTES + header_size
        if data_start > min(file_size, _MAX_HEADER_BYTES):
            raise ValueError("it does not start with a whole safetensors header")
        header = dict(json.loads(_read_range(file, _LENGTH_BYTES, data_start)))
        header.pop("__metadata__", None)

        tensors = []
        for name, entry in header.items():
            start, end = (data_start + offset for offset in entry["data_offsets"])
            tensors.append(StoredTensor(name, entry["dtype"], entry["shape"], file, start, end))
        data_end = max((tensor.end for tensor in tensors), default=data_start)
        if data_end != file_size:
            raise ValueError(f"it has {file_size:,} bytes, and its header describes {data_end:,}")
    return tensors


def _read_range(file: WeightFile, start: int, end: int) -> bytes:
    with _reading(file.path):
        content = file.read(start, end)
        if len(content) != end - start:
            raise ValueError("it was cut short as it was being read")
    return content


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    """Turns a failure to read or parse a file into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}. Download it again.") from error


class TensorWriter:
    """Writes files in the background, so that this host can go on helping to gather the others'.

    At most one file's tensors wait in memory.
    """

    def __init__(self) -> None:
        self._background = concurrent.futures.ThreadPoolExecutor(1, "export")
        self._writes: list[concurrent.futures.Future[int]] = []
        self._file: IO[bytes] | None = None

    def begin_file(self, path: epath.Path, tensors: Mapping[str, Entry]) -> None:
        """Finishes the last file, and begins one to which these tensors will come, in order."""
        self._finish_file()
        self._file = path.open("wb")
        self._file.write(_header(tensors))

    def write(self, tensor: np.ndarray) -> None:
        """Appends a tensor, or the next part of one."""
        assert self._file
        content = tensor.reshape(-1).view(np.uint8).data
        self._writes.append(self._background.submit(self._file.write, content))

    def close(self) -> None:
        """Waits for the last file, and raises if it could not be written."""
        with self._background:
            self._finish_file()

    def _finish_file(self) -> None:
        file, writes = self._file, self._writes
        self._file, self._writes = None, []
        with file or contextlib.nullcontext():
            concurrent.futures.wait(writes)
            for write in writes:
                write.result()


def _header(tensors: Mapping[str, Entry]) -> bytes:
    """All of a file that comes before these tensors' bytes."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape, byte_count) in tensors.items():
        start, end = end, end + byte_count
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)  # Readers that map the file need it aligned.
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
