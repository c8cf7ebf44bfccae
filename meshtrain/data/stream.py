"""The training stream: logical shards that can each be saved and resumed exactly."""

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from meshtrain.data.files.formats import Example
from meshtrain.data.text.packing import Rows, join_rows, row_count, select_rows
from meshtrain.language.errors import UserError

_MAX_EMPTY_CHUNKS = 100

logger = logging.getLogger(__name__)


class Reader(Protocol):
    """One shard's endless examples, a chunk at a time."""

    def read(self, rng: np.random.Generator) -> list[Example]: ...

    def state(self) -> bytes: ...

    def restore(self, state: bytes) -> None: ...


Converter = Callable[[list[Example], np.random.Generator], Rows]


class Shard:
    """Turns a reader's chunks into rows, and holds those that no batch has taken yet.

    A position is the reader's state and the waiting rows. A reader that has failed has no state to
    trust, so then the position is its last good state and the number of chunks read since.
    """

    def __init__(self, reader: Reader, convert: Converter, seed: int, index: int) -> None:
        self._reader, self._convert, self._key = reader, convert, (seed, index)
        self._chunks = 0
        self._waiting: Rows = {}
        self._failure: Exception | None = None
        self._good_state, self._chunks_at_good_state = b"", 0  # Empty for the very start.

    def fill(self, count: int) -> None:
        """Reads until `count` rows are waiting. Once that has failed, it always does."""
        if self._failure:
            raise self._failure
        try:
            while row_count(self._waiting) < count:
                self._waiting = join_rows([self._waiting, self._next_rows()])
        except Exception as error:
            self._failure = error
            raise

    def take(self, count: int) -> Rows:
        self.fill(count)
        taken = select_rows(self._waiting, slice(count))
        self._waiting = select_rows(self._waiting, slice(count, None))
        return taken

    def state(self, unused: Sequence[Rows]) -> bytes:
        try:
            if not self._failure:
                self._good_state, self._chunks_at_good_state = self._reader.state(), self._chunks
        except UserError as error:
            logger.warning("A resume will read some of the data again to find its place: %s", error)
        arrays: dict[str, Any] = {
            "_reader": np.frombuffer(self._good_state, np.uint8),
            "_chunks": self._chunks,
            "_chunks_to_skip": self._chunks - self._chunks_at_good_state,
        }
        arrays |= join_rows([*unused, self._waiting])
        file = io.BytesIO()
        np.savez(file, **arrays)
        return file.getvalue()

    def restore(self, state: bytes) -> None:
        arrays = dict(np.load(io.BytesIO(state)))
        self._good_state, self._chunks = arrays.pop("_reader").tobytes(), int(arrays.pop("_chunks"))
        self._chunks_at_good_state = self._chunks - int(arrays.pop("_chunks_to_skip", 0))
        self._waiting = arrays
        if self._good_state:
            self._reader.restore(self._good_state)
        for chunk in range(self._chunks_at_good_state, self._chunks):
            self._reader.read(self._rng(chunk))

    def _rng(self, chunk: int) -> np.random.Generator:
        return np.random.default_rng([*self._key, chunk])

    def _next_rows(self) -> Rows:
        for _ in range(_MAX_EMPTY_CHUNKS):
            rng = self._rng(self._chunks)
            rows = self._convert(self._reader.read(rng), rng)
            self._chunks += 1
            if rows:
                # Packing sorts by length, and a long text's windows lie side by side.
                return select_rows(rows, rng.permutation(row_count(rows)))
        raise UserError("the training data gives no examples; its texts are empty or too short")


class Stream:
    """Row `r` of every batch comes from shard `r // rows_per_shard`."""

    def __init__(self, shards: Mapping[int, Shard], rows_per_shard: int) -> None:
        self._shards, self.rows_per_shard = shards, rows_per_shard

    def read(self) -> dict[int, Rows]:
        """The next batch, shard by shard. If any shard fails, no shard's rows are taken."""
        for shard in self._shards.values():
            shard.fill(self.rows_per_shard)
        return {index: shard.take(self.rows_per_shard) for index, shard in self._shards.items()}

    def state(self, unused: Sequence[Mapping[int, Rows]] = ()) -> dict[int, bytes]:
        """Each shard's position, before the `unused` batches that were read ahead."""
        return {i: shard.state([batch[i] for batch in unused]) for i, shard in self._shards.items()}

    def restore(self, states: Mapping[int, bytes]) -> None:
        for index, shard in self._shards.items():
            shard.restore(states[index])
