"""Reads this host's rows ahead of the step, and puts them on its devices.

A batch is the rows of its data shards, one after another. With 4 shards and 12 rows:

    rows       0  1  2 | 3  4  5 | 6  7  8 | 9 10 11
    shard      0       | 1       | 2       | 3

A host reads the shards that its devices' rows lie in. If it has rows 4 to 7, those are 1 and 2.
"""

import collections
import concurrent.futures
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from meshtrain.data.dataset import Stream
from meshtrain.data.rows.packing import Rows
from meshtrain.training.step.interface import Arrays

_BATCHES_AHEAD = 4


def shard_readers(abstract: Mapping[str, jax.ShapeDtypeStruct], shards: int) -> list[set[int]]:
    """For each data shard, the hosts whose devices need some of its rows."""
    x = next(iter(abstract.values()))  # Every feature is split alike along the batch.
    readers: list[set[int]] = [set() for _ in range(shards)]
    for device, (row_slice, *_) in x.sharding.devices_indices_map(x.shape).items():
        rows = range(len(x))[row_slice]
        for shard in _shards_of(rows, rows_per_shard=len(x) // shards):
            readers[shard].add(device.process_index)
    return readers


def _shards_of(rows: range, rows_per_shard: int) -> range:
    return range(rows[0] // rows_per_shard, rows[-1] // rows_per_shard + 1)


class _Fetched(NamedTuple):
    """One batch."""

    by_shard: dict[int, Rows]  # This host's rows, as they were read.
    batch: Arrays  # The global arrays, on the devices.


class Prefetcher:
    """Keeps a few batches ready, on a thread of its own."""

    def __init__(self, stream: Stream, abstract: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        self._stream, self._abstract = stream, abstract
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "prefetch")
        self._ahead = collections.deque(
            self._worker.submit(self._fetch) for _ in range(_BATCHES_AHEAD)
        )

    def peek(self) -> Arrays:
        """The next batch."""
        return self._ahead[0].result().batch

    def advance(self) -> None:
        """Counts that batch as trained on."""
        self._ahead.append(self._worker.submit(self._fetch))
        self._ahead.popleft()

    def wait(self) -> None:
        """Waits until the next batch is ready, and raises if it cannot be read."""
        self._ahead[0].result()

    def positions(self) -> dict[int, bytes]:
        """Where each shard stands after the last batch handed out, not the last one read."""
        read_ahead = [future.result() for future in self._ahead if not future.exception()]
        return self._stream.state([fetched.by_shard for fetched in read_ahead])

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def _fetch(self) -> _Fetched:
        by_shard = self._stream.read()
        batch = {name: self._on_devices(by_shard, name) for name in next(iter(by_shard.values()))}
        return _Fetched(by_shard, batch)

    def _on_devices(self, by_shard: Mapping[int, Rows], feature: str) -> Any:
        if feature not in self._abstract:  # It stays on the host, which has read every shard.
            return np.concatenate([rows[feature] for rows in by_shard.values()])
        x, rows_per_shard = self._abstract[feature], self._stream.rows_per_shard

        def part_for_a_device(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index
            rows = range(len(x))[index[0]]
            shards = _shards_of(rows, rows_per_shard)
            joined = np.concatenate([by_shard[shard][feature] for shard in shards])
            first = rows[0] - shards[0] * rows_per_shard
            return joined[first : first + len(rows), *index[1:]]

        return jax.make_array_from_callback(x.shape, x.sharding, part_for_a_device)
