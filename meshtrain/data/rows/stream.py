"""The training batches, as a function of the seed and the step.

The rows of all the batches are numbered in one sequence, so row `r` of batch `b` is number
`b * batch_size + r`. Arithmetic alone leads from that number to a row of a source. Here the batch
size is 4, and two sources are mixed 3 to 1. `web` has 4 rows an epoch, and `code` has 9.

    batch                0                       1
    number               0     1     2     3     4     5     6     7
    source               code  web   web   web   code  web   web   web      `turns_taken`
    that source's turn   0     0     1     2     1     3     4     5
    epoch, place         0,0   0,0   0,1   0,2   0,1   0,3   1,0   1,1      divmod by its rows
    row of the source    6     2     0     3     1     1     3     2        `shuffled`

So a host reads just the rows that its devices need, the batches are the same on any number of
hosts, and the position in the data is the number of batches read.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from meshtrain.data.rows.packing import Rows, join_rows, select_rows
from meshtrain.data.rows.shuffle import hashed, shuffled, turns_taken
from meshtrain.data.rows.truncation import Shortfall
from meshtrain.data.text.documents import Example


class RowSet(Protocol):
    """The rows that one epoch of a source fills, by number. They hold each of its tokens once."""

    count: int
    tokens: int  # In all the rows, padding apart. Arrays have none.
    shortfall: Shortfall

    def read(self, rows: np.ndarray, keys: np.ndarray) -> Rows:
        """The rows with these numbers, [n]. `keys`, [n], are the random bits of their epochs."""

    def examples(self, rows: np.ndarray, keys: np.ndarray) -> list[list[Example]]:
        """The examples in each of those rows, before any is trimmed."""


class RowSequence(Protocol):
    """The rows of all the batches, without end."""

    def read(self, numbers: np.ndarray) -> Rows:
        """The rows with these numbers, [n]."""

    def examples(self, numbers: np.ndarray) -> list[Example]:
        """The examples in those rows."""


class Mixture:
    """A `RowSequence` of some sources, each shuffled afresh in each of its epochs.

    Args:
        weights: Each source's share of the tokens, or for arrays of the rows, in any unit.
    """

    def __init__(self, sources: Sequence[RowSet], weights: Sequence[float], seed: int) -> None:
        self.sources = sources
        self._seed = seed
        # A source whose rows are less full needs more of them for its share of the tokens.
        rows = [
            weight * x.count / (x.tokens or x.count)
            for x, weight in zip(sources, weights, strict=True)
        ]
        self.row_shares = [share / sum(rows) for share in rows]

    def read(self, numbers: np.ndarray) -> Rows:
        draws = self._draws(numbers)
        by_source = join_rows([source.read(rows, keys) for source, _, rows, keys in draws])
        return select_rows(by_source, np.argsort(np.concatenate([x for _, x, _, _ in draws])))

    def examples(self, numbers: np.ndarray) -> list[Example]:
        in_row: dict[int, list[Example]] = {}
        for source, wanted, rows, keys in self._draws(numbers):
            in_row.update(zip(wanted, source.examples(rows, keys), strict=True))
        return [example for index in sorted(in_row) for example in in_row[index]]

    def _draws(
        self, numbers: np.ndarray
    ) -> list[tuple[RowSet, np.ndarray, np.ndarray, np.ndarray]]:
        """Each source that gives some of `numbers`: which of them, its rows, and their keys."""
        before = turns_taken(numbers, self.row_shares)  # [sources, n]
        after = turns_taken(numbers + 1, self.row_shares)
        draws = []
        for index, source in enumerate(self.sources):
            wanted = np.flatnonzero(after[index] > before[index])
            if wanted.size:
                epochs, places = np.divmod(before[index, wanted], source.count)
                keys = hashed(self._seed, index, epochs)
                draws.append((source, wanted, shuffled(places, source.count, keys), keys))
        return draws


class IndexedStream:
    """The `Stream` of the `wanted` shards of a sequence's batches."""

    def __init__(
        self, sequence: RowSequence, batch_size: int, shards: int, wanted: Iterable[int]
    ) -> None:
        self.rows_per_shard = batch_size // shards
        self._sequence = sequence
        self._batch_size = batch_size
        self._wanted = list(wanted)
        self._rows = np.arange(self._batch_size).reshape(shards, -1)[self._wanted].ravel()
        self._batches_read = 0
        self._failure: Exception | None = None

    def read(self) -> dict[int, Rows]:
        if self._failure:
            raise self._failure
        try:
            rows = self._sequence.read(self._batches_read * self._batch_size + self._rows)
        except Exception as error:
            self._failure = error
            raise
        self._batches_read += 1
        size = self.rows_per_shard
        return {
            shard: select_rows(rows, slice(index * size, (index + 1) * size))
            for index, shard in enumerate(self._wanted)
        }

    def state(self, unused: Sequence[Mapping[int, Rows]] = ()) -> dict[int, bytes]:
        return dict.fromkeys(self._wanted, position_after(self._batches_read - len(unused)))

    def restore(self, states: Mapping[int, bytes]) -> None:
        self._batches_read = int(np.load(io.BytesIO(states[self._wanted[0]]))["batches"])


def position_after(batches: int) -> bytes:
    """The position of any shard once that many batches are read, as an npz."""
    file = io.BytesIO()
    np.savez(file, batches=batches)
    return file.getvalue()
