"""Reads safetensors files a tensor at a time, on a disk or in a bucket.

The library's own reader maps a local file, so it cannot read from a bucket. A file is the length
of its header in 8 bytes, that header as JSON, and then the bytes of each tensor.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import IO

import jax.numpy as jnp
import numpy as np
from etils import epath

from meshtrain.language.errors import UserError

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 10**8  # The format's own limit.
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor that is described by a file's header, and has not been read yet."""

    name: str
    dtype: str  # As the format spells it.
    shape: list[int]
    path: epath.Path
    start: int  # Its bytes are those of the file from `start` up to `end`.
    end: int

    def read(self) -> np.ndarray:
        if self.dtype not in _FLOATS:
            raise UserError(
                f"{self.path}: {self.name} is of the type {self.dtype}, and meshtrain reads only "
                f"{', '.join(_FLOATS)}. Use a checkpoint that is not quantised."
            )
        with _opened(self.path) as file:
            file.seek(self.start)
            content = file.read(self.end - self.start)
            return np.frombuffer(content, _FLOATS[self.dtype]).reshape(self.shape)


def stored_tensors(path: epath.Path) -> list[StoredTensor]:
    """The tensors that a file holds. Only its header is read."""
    with _opened(path) as file:
        file_size = path.stat().length
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        data_start = _LENGTH_BYTES + header_size
        if data_start > min(file_size, _MAX_HEADER_BYTES):
            raise ValueError("it does not start with a whole safetensors header")
        header = dict(json.loads(file.read(header_size)))
        header.pop("__metadata__", None)

        tensors = []
        for name, entry in header.items():
            start, end = (data_start + offset for offset in entry["data_offsets"])
            tensors.append(StoredTensor(name, entry["dtype"], entry["shape"], path, start, end))
        data_end = max((tensor.end for tensor in tensors), default=data_start)
        if data_end != file_size:
            raise ValueError(f"it has {file_size:,} bytes, and its header describes {data_end:,}")
    return tensors


@contextlib.contextmanager
def _opened(path: epath.Path) -> Iterator[IO[bytes]]:
    """Opens a file, and turns a failure to read or parse it into a `UserError`."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"cannot read {path}: {error}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}. Download it again.") from error
