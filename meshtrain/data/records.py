"""Examples spooled to a temporary file, so that any one can be read without holding them all."""

import os
import pickle
import struct
import tempfile
import weakref
from collections.abc import Iterable, Sequence

from meshtrain.data.formats import Example

_OFFSET = struct.Struct("q")


class Records(Sequence[Example]):
    def __init__(self, examples: Iterable[Example] = ()) -> None:
        # Both files have no name, so they vanish with the process, however it ends.
        self._data, self._offsets = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        for file in (self._data, self._offsets):
            weakref.finalize(self, file.close)
        self._count = self._end = 0
        self._offsets.write(_OFFSET.pack(0))
        for example in examples:
            self.append(example)

    def append(self, example: Example) -> None:
        self._end += self._data.write(pickle.dumps(example))
        self._offsets.write(_OFFSET.pack(self._end))
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        if not 0 <= index < self._count:
            raise IndexError(index)
        self._data.flush()
        self._offsets.flush()
        span = os.pread(self._offsets.fileno(), 2 * _OFFSET.size, index * _OFFSET.size)
        (start,), (end,) = _OFFSET.iter_unpack(span)
        return pickle.loads(os.pread(self._data.fileno(), end - start, start))
