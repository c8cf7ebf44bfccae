"""The training stream: logical shards that can each be saved and resumed exactly."""

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from meshtrain.data.formats import Example
from meshtrain.data.packing import Rows, join_rows, row_count, select_rows
from meshtrain.language.errors import UserError

_MAX_EMPTY_CHUNKS = 100


class Reader(Protocol):
    """One shard's endless examples, a chunk at a time."""

    def read(self, rng: np.random.Generator) -> list[Example]: ...

    def state(self) -> bytes: ...

    def restore(self, state: bytes) -> None: ...


Converter = Callable[[list[Example], np.random.Generator], Rows]


class Shard:
    """Turns a reader's chunks into rows, and holds those that no batch has taken yet."""

    def __init__(self, reader: Reader, convert: Converter, seed: int, index: int) -> None:
        self._reader, self._convert, self._key = reader, convert, (seed, index)
        self._chunks = 0
        self._waiting: Rows = {}

    def take(self, count: int) -> Rows:
        while row_count(self._waiting) < count:
            self._waiting = join_rows([self._waiting, self._next_rows()])
        taken = select_rows(self._waiting, slice(count))
        self._waiting = select_rows(self._waiting, slice(count, None))
        return taken

    def state(self, unused: Sequence[Rows]) -> bytes:
        rows = join_rows([*unused, self._waiting])
        file, reader = io.BytesIO(), np.frombuffer(self._reader.state(), np.uint8)
        np.savez(file, _reader=reader, _chunks=self._chunks, **rows)  # type: ignore[arg-type]
        return file.getvalue()

    def restore(self, state: bytes) -> None:
        self._waiting = dict(np.load(io.BytesIO(state)))
        self._reader.restore(self._waiting.pop("_reader").tobytes())
        self._chunks = int(self._waiting.pop("_chunks"))

    def _next_rows(self) -> Rows:
        for _ in range(_MAX_EMPTY_CHUNKS):
            rng = np.random.default_rng([*self._key, self._chunks])
            self._chunks += 1
            if rows := self._convert(self._reader.read(rng), rng):
                # Packing sorts by length, and a long text's windows lie side by side.
                return select_rows(rows, rng.permutation(row_count(rows)))
        raise UserError("the training data gives no examples; its texts are empty or too short")


class Stream:
    """Row `r` of every batch comes from shard `r // rows_per_shard`."""

    def __init__(self, shards: Mapping[int, Shard], rows_per_shard: int) -> None:
        self._shards, self.rows_per_shard = shards, rows_per_shard

    def read(self) -> dict[int, Rows]:
        """The next batch, shard by shard."""
        return {index: shard.take(self.rows_per_shard) for index, shard in self._shards.items()}

    def state(self, unused: Sequence[Mapping[int, Rows]] = ()) -> dict[int, bytes]:
        """Each shard's position, before the `unused` batches that were read ahead."""
        return {i: shard.state([batch[i] for batch in unused]) for i, shard in self._shards.items()}

    def restore(self, states: Mapping[int, bytes]) -> None:
        for index, shard in self._shards.items():
            shard.restore(states[index])
