"""A run's training data, and the stream of batches that the training loop reads from it.

The rows of a batch are cut into equal runs, called shards, so that each host can read just the rows
that its devices need. With 8 rows and 4 shards:

    row      0 1   2 3   4 5   6 7
    shard     0     1     2     3

What a shard gives must not depend on which host reads it, or on the other shards that this host
reads. A run can then resume on any number of hosts.

There are two kinds of `Dataset`. In `sources/dataset.py`, the rows are a function of the seed and
their number, which is the position. A seqio task, in `task_dataset.py`, is read in order.
"""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from meshtrain.data.eval_sets import EvalSet
from meshtrain.data.identity import Content
from meshtrain.data.rows.packing import Rows
from meshtrain.data.store.hosts import Hosts
from meshtrain.data.text.documents import Example
from meshtrain.data.text.vocabulary import Vocabulary


class SourceSize(NamedTuple):
    """How much one part of the training data holds, and how much of each batch it gives."""

    name: str
    examples: int
    rows: int  # In one epoch.
    tokens: int  # In those rows, padding apart. Arrays have none.
    row_share: float = 1.0


class Stream(Protocol):
    """Some shards of every training batch, without end. Each mapping is keyed by shard number.

    The loop calls `read` from a background thread, but never calls two methods at once.
    """

    @property
    def rows_per_shard(self) -> int:
        """How many rows of a batch each shard gives."""

    def read(self) -> dict[int, Rows]:
        """These shards' rows of the next batch: each array is [rows_per_shard, ...].

        A call that raises must not advance the position, and every later call must raise too.
        The loop then saves the run, and a resume starts with the batch that failed.
        """

    def state(self, unused: Sequence[Mapping[int, Rows]] = ()) -> dict[int, bytes]:
        """Each shard's position, as the bytes of an npz file, which goes into the checkpoint.

        Args:
            unused: The latest results of `read`, oldest first, which the loop has read ahead and
                not yet trained on. The position lies before them.
        """

    def restore(self, states: Mapping[int, bytes]) -> None:
        """Moves to the positions that `state` gave. It is called before the first `read`."""

    def rows_read_by(self, last_step: int) -> list[int]:
        """How many rows each source will have given by then, or nothing if that is not known."""


class Dataset(abc.ABC):
    """The training data. Nothing is read until a method needs it."""

    @abc.abstractmethod
    def stream(self, batch_size: int, shards: int, wanted: Iterable[int], step: int = 0) -> Stream:
        """The `wanted` shards of the batches that follow so many steps."""

    @abc.abstractmethod
    def sample(self, least_examples: int, batch_size: int) -> tuple[list[Example], Rows]:
        """The first tokenised examples, and the rows that they fill."""

    @abc.abstractmethod
    def content(self) -> Content:
        """What a resume compares with its checkpoint's."""

    @abc.abstractmethod
    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        """The data's vocabulary, given any that the run supplies. None if one must be trained."""

    def train_vocabulary(self, size: int, symbols: Sequence[str]) -> Vocabulary:
        """A new vocabulary of the data's text. It is called if `vocabulary` gives None."""
        raise NotImplementedError

    def check(self) -> None:  # noqa: B027
        """Refuses, at little cost, data that is not there or that the settings do not suit."""

    def make_ready(self, hosts: Hosts) -> None:  # noqa: B027
        """Does with the other hosts any work that each would otherwise do alone, on first use."""

    def sizes(self, step: int = 0) -> list[SourceSize]:
        """The size of each source and its share after so many steps, or nothing if not known."""
        return []

    def warn(self) -> None:  # noqa: B027
        """Says what of the data does not reach the model, or not as it was written."""

    def eval_sets(self) -> list[EvalSet]:
        """What to evaluate on when there is no `EVAL_FILE`."""
        return []
