"""The training batches, as a function of the seed and the number of rows read.

The rows of all the batches are numbered in one sequence, so row `r` of batch `b` is number
`b * batch_size + r`. Arithmetic alone leads from that number to a row of a source. Here the batch
size is 4, and two sources are mixed 3 to 1. `web` has 4 rows an epoch, and `code` has 9.

    batch                0                       1
    number               0     1     2     3     4     5     6     7
    source               code  web   web   web   code  web   web   web      `turns_taken`
    that source's turn   0     0     1     2     1     3     4     5
    epoch, place         0,0   0,0   0,1   0,2   0,1   0,3   1,0   1,1      divmod by its rows
    row of the source    6     2     0     3     1     1     3     2        `shuffled`

So a host reads just the rows that its devices need, and the batches are the same on any number of
hosts. The position in the data is the number of rows read, whatever the batch size was.

When the weights change, each source's count of turns so far is noted, and the dealing of turns
starts afresh from those counts. No row is read twice in an epoch, and none is passed over.
"""

import collections
import dataclasses
import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from meshtrain.data.rows.packing import Rows, join_rows, select_rows
from meshtrain.data.rows.shuffle import hashed, shuffled, turns_taken
from meshtrain.data.rows.truncation import Shortfall
from meshtrain.data.text.documents import Example

_MOST_UNUSED_BATCHES = 64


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
    """The rows of all the batches, without end. By default it is the same at every step."""

    def read(self, numbers: np.ndarray) -> Rows:
        """The rows with these numbers, [n]."""

    def examples(self, numbers: np.ndarray) -> list[Example]:
        """The examples in those rows."""

    def from_step(self, step: int, number: int) -> Self:
        """The sequence as it goes on after so many steps, from the row with this number."""
        return self

    def record(self) -> dict[str, Any]:
        """What a position must hold of it, as JSON."""
        return {}

    def restored(self, record: Mapping[str, Any]) -> Self:
        return self

    def turns_by(self, step: int, number: int, last_step: int, batch_size: int) -> list[int]:
        """How many rows each source will have given after `last_step`, if it has sources."""
        return []


class Share(NamedTuple):
    """One source's part in a mixture."""

    weight: float  # Its share of the tokens, or for arrays of the rows, in any unit.
    rows: int  # In an epoch.
    tokens: int
    earlier_turns: int = 0  # Under other weights.


def row_shares(shares: Iterable[Share]) -> list[float]:
    """A source whose rows are less full needs more of them for its share of the tokens."""
    rows = [x.weight * x.rows / (x.tokens or x.rows) for x in shares]
    return [share / sum(rows) for share in rows]


@dataclasses.dataclass(frozen=True)
class Mixture(RowSequence):
    """Some sources, each shuffled afresh in each of its epochs. A key tells a source's content.

    Attributes:
        weights_at: Gives each source's weight after so many steps.
        changes: The steps at which those change.
        shares: Of every source that the run has had, in the order in which they came.
        first_number: The row from which the shares hold.
    """

    sources: Mapping[str, RowSet]
    weights_at: Callable[[int], Sequence[float]]
    changes: Sequence[int]
    seed: int
    shares: Mapping[str, Share] = dataclasses.field(default_factory=dict)
    first_number: int = 0

    def from_step(self, step: int, number: int) -> Self:
        weights = dict(zip(self.sources, self.weights_at(step), strict=True))
        shares = {key: x._replace(weight=0) for key, x in self.shares.items()}
        for key, source in self.sources.items():
            turns = shares[key].earlier_turns if key in shares else 0
            shares[key] = Share(weights[key], source.count, source.tokens, turns)
        if shares == self.shares:
            return self
        for key, turns in self._turns_before(number).items():
            shares[key] = shares[key]._replace(earlier_turns=turns)
        return dataclasses.replace(self, shares=shares, first_number=number)

    def record(self) -> dict[str, Any]:
        return {"shares": self.shares, "first_number": self.first_number}

    def restored(self, record: Mapping[str, Any]) -> Self:
        if "shares" not in record:  # `upgrades.py` knows only the weights.
            as_it_began = dataclasses.replace(
                self, weights_at=lambda _: record["weights"], shares={}
            )
            record = as_it_began.from_step(0, 0).record()
        shares = {key: Share(*values) for key, values in record["shares"].items()}
        return dataclasses.replace(self, shares=shares, first_number=record["first_number"])

    def turns_by(self, step: int, number: int, last_step: int, batch_size: int) -> list[int]:
        mixture = self
        for change in step, *(x for x in self.changes if step < x < last_step):
            mixture = mixture.from_step(change, number + (change - step) * batch_size)
        turns = mixture._turns_before(number + (last_step - step) * batch_size)
        return [turns[key] for key in self.sources]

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
        before, after = self._turns(numbers), self._turns(numbers + 1)
        draws = []
        for index, key in enumerate(self.shares):
            wanted = np.flatnonzero(after[index] > before[index])
            if wanted.size:
                source = self.sources[key]
                epochs, places = np.divmod(before[index, wanted], source.count)
                keys = hashed(self.seed, index, epochs)
                draws.append((source, wanted, shuffled(places, source.count, keys), keys))
        return draws

    def _turns(self, numbers: np.ndarray) -> np.ndarray:
        """Each source's turns before each of these rows: [shares, n]."""
        earlier = np.array([x.earlier_turns for x in self.shares.values()])
        shares = row_shares(self.shares.values())
        return earlier[:, None] + turns_taken(numbers - self.first_number, shares)

    def _turns_before(self, number: int) -> dict[str, int]:
        turns = self._turns(np.array([number]))[:, 0].tolist() if self.shares else []
        return dict(zip(self.shares, turns, strict=True))


class IndexedStream:
    """The `Stream` of the `wanted` shards of a sequence's batches, after `step` steps."""

    def __init__(
        self, sequence: RowSequence, batch_size: int, shards: int, wanted: Iterable[int], step: int
    ) -> None:
        self.rows_per_shard = batch_size // shards
        self._batch_size, self._wanted, self._step = batch_size, list(wanted), step
        self._rows = np.arange(batch_size).reshape(shards, -1)[self._wanted].ravel()
        # The sequence and the next row's number, after each of the latest batches.
        self._places = collections.deque([(sequence, 0)], _MOST_UNUSED_BATCHES)
        self._start = step, sequence, 0
        self._failure: Exception | None = None

    def read(self) -> dict[int, Rows]:
        if self._failure:
            raise self._failure
        sequence, number = self._places[-1]
        try:
            sequence = sequence.from_step(self._step, number)
            rows = sequence.read(number + self._rows)
        except Exception as error:
            self._failure = error
            raise
        self._places.append((sequence, number + self._batch_size))
        self._step += 1
        size = self.rows_per_shard
        return {
            shard: select_rows(rows, slice(index * size, (index + 1) * size))
            for index, shard in enumerate(self._wanted)
        }

    def state(self, unused: Sequence[Mapping[int, Rows]] = ()) -> dict[int, bytes]:
        sequence, number = self._places[-1 - len(unused)]
        file = io.BytesIO()
        np.savez(file, rows=number, sequence=json.dumps(sequence.record()))
        return dict.fromkeys(self._wanted, file.getvalue())

    def restore(self, states: Mapping[int, bytes]) -> None:
        saved = np.load(io.BytesIO(states[self._wanted[0]]))
        sequence = self._places.pop()[0].restored(json.loads(str(saved["sequence"])))
        self._places.append((sequence, int(saved["rows"])))
        self._start = self._step, *self._places[-1]

    def rows_read_by(self, last_step: int) -> list[int]:
        step, sequence, number = self._start
        return sequence.turns_by(step, number, last_step, self._batch_size)
