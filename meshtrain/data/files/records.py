"""Examples spooled to a temporary file, so that any one can be read without holding them all."""

import contextlib
import os
import pickle
import struct
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import IO, Any

from meshtrain.language.errors import UserError

_OFFSET = struct.Struct("q")  # An int64.


class Records(Sequence[Any]):
    """A list of examples that lives on disk. It can be appended to, and read by index.

    One temporary file holds the pickled examples end to end. Another holds their offsets, so that
    example `i` lies between offsets `i` and `i + 1`.
    """

    def __init__(self, examples: Iterable[Any] = ()) -> None:
        self._data = temporary_file(self)
        self._offsets = temporary_file(self)
        self._count = 0
        self._end = 0  # The size of the data file.
        self._offsets.write(_OFFSET.pack(0))
        for example in examples:
            self.append(example)

    def append(self, example: Any) -> None:
        try:
            self._end += self._data.write(pickle.dumps(example))
            self._offsets.write(_OFFSET.pack(self._end))
        except OSError as error:
            raise no_room_error(error) from error
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:  # type: ignore[override]
        if not 0 <= index < self._count:
            raise IndexError(index)
        try:
            self._data.flush()
            self._offsets.flush()
        except OSError as error:
            raise no_room_error(error) from error
        # `pread` moves no file pointer, so several threads can read at once.
        two_offsets = os.pread(self._offsets.fileno(), 2 * _OFFSET.size, index * _OFFSET.size)
        (start,), (end,) = _OFFSET.iter_unpack(two_offsets)
        return pickle.loads(os.pread(self._data.fileno(), end - start, start))


def temporary_file(owner: object) -> IO[bytes]:
    """A file that closes with its owner. It has no name, so it vanishes with the process."""
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    except OSError as error:
        raise no_room_error(error) from error
    weakref.finalize(owner, _discard, file)
    return file


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing writes the buffer, which a full disk refuses.
        file.close()


def no_room_error(error: OSError) -> UserError:
    # With no usable folder `tempdir` is unset, and the error lists those that were tried.
    folder = f" {tempfile.tempdir}" if tempfile.tempdir else ""
    return UserError(
        f"cannot copy the examples to the temporary folder{folder}: {error.strerror or error}. "
        "Make room there, or set the environment variable TMPDIR to a folder that has room."
    )
