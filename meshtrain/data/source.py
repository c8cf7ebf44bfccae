"""What the training loop needs of its data: give the next rows, save the place, restore it.

The rows of a batch are cut into equal runs, called shards, so that each host can read just the rows
that its devices need. With 8 rows and 4 shards:

    row      0 1   2 3   4 5   6 7
    shard     0     1     2     3

What a shard gives must not depend on which host reads it, or on the other shards that this host
reads. A run can then resume on any number of hosts.

`store.stream.StoreStream` is the source for files of text. Its rows are a function of the seed and
the step, so the step is its position. `stream.Stream` is for tasks, arrays and synthetic data.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from meshtrain.data.rows.packing import Rows


class Team(NamedTuple):
    """The hosts that make the data ready together. The default is one host alone."""

    host: int = 0
    size: int = 1
    wait: Callable[[], None] = lambda: None  # Returns once every host has called it.

    def first_host_first(self, make_if_missing: Callable[[], None]) -> None:
        """Has every host make something, but the first before the rest, who may then find it."""
        if self.host == 0:
            make_if_missing()
        self.wait()
        make_if_missing()


class SourceSize(NamedTuple):
    """How much one part of the training data holds, and how much of each batch it gives."""

    name: str
    examples: int
    rows: int  # In one epoch.
    tokens: int  # In those rows, padding apart. Arrays have none.
    row_share: float = 1.0


class Source(Protocol):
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
