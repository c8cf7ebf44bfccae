"""Examples spooled to a temporary file, so that any one can be read without holding them all."""

import os
import pickle
import struct
import tempfile
import zlib
from collections.abc import Iterable, Sequence

from meshtrain.data.formats import Example

_OFFSET = struct.Struct("q")


class Records(Sequence[Example]):
    """Reads `examples` once, which also finds every fault in them before training starts."""

    def __init__(self, examples: Iterable[Example]) -> None:
        # Both files have no name, so they vanish with the process, however it ends.
        self._data, self._offsets = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._count = self.checksum = end = 0
        self._offsets.write(_OFFSET.pack(0))
        for example in examples:
            end += self._data.write(pickle.dumps(example))
            for value in example.values():
                content = value.encode() if isinstance(value, str) else value.tobytes()
                self.checksum = zlib.crc32(content, self.checksum)
            self._offsets.write(_OFFSET.pack(end))
            self._count += 1
        self._data.flush()
        self._offsets.flush()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        if not 0 <= index < self._count:
            raise IndexError(index)
        span = os.pread(self._offsets.fileno(), 2 * _OFFSET.size, index * _OFFSET.size)
        (start,), (end,) = _OFFSET.iter_unpack(span)
        return pickle.loads(os.pread(self._data.fileno(), end - start, start))
