"""Reads this host's rows ahead of the step, and puts them on its devices."""

import collections
import concurrent.futures
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from meshtrain.data.stream import Stream
from meshtrain.data.text.packing import Rows
from meshtrain.training.step.train_step import Arrays

_DEPTH = 4


def shard_readers(abstract: Mapping[str, jax.ShapeDtypeStruct], shards: int) -> list[set[int]]:
    """For each data shard, the hosts whose devices need some of its rows."""
    x = next(iter(abstract.values()))
    readers: list[set[int]] = [set() for _ in range(shards)]
    for device, (rows, *_) in x.sharding.devices_indices_map(x.shape).items():
        for shard in _shards_of(range(len(x))[rows], len(x) // shards):
            readers[shard].add(device.process_index)
    return readers


def _shards_of(rows: range, rows_per_shard: int) -> range:
    return range(rows[0] // rows_per_shard, rows[-1] // rows_per_shard + 1)


class Fetched(NamedTuple):
    by_shard: dict[int, Rows]
    batch: Arrays
    tokens_per_row: float  # Padding apart, in this host's rows.


class Prefetcher:
    def __init__(self, stream: Stream, abstract: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        self._stream, self._abstract = stream, abstract
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "prefetch")
        self._ahead = collections.deque(self._worker.submit(self._fetch) for _ in range(_DEPTH))

    def next(self) -> Fetched:
        self._ahead.append(self._worker.submit(self._fetch))
        return self._ahead.popleft().result()

    def wait(self) -> None:
        """Raises if the next batch cannot be read."""
        self._ahead[0].result()

    def positions(self) -> dict[int, bytes]:
        """Where each shard stands after the last batch handed out, not the last one read."""
        read_ahead = [future.result() for future in self._ahead if not future.exception()]
        return self._stream.state([fetched.by_shard for fetched in read_ahead])

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def _fetch(self) -> Fetched:
        by_shard, size = self._stream.read(), self._stream.rows_per_shard

        def placed(name: str, x: jax.ShapeDtypeStruct) -> jax.Array:
            def part(index: tuple[slice, ...] | None) -> np.ndarray:
                assert index
                rows = range(len(x))[index[0]]
                joined = np.concatenate([by_shard[i][name] for i in _shards_of(rows, size)])
                return joined[rows[0] % size :][: len(rows), *index[1:]]

            return jax.make_array_from_callback(x.shape, x.sharding, part)

        segments = [
            x for rows in by_shard.values() for k, x in rows.items() if k.endswith("_segments")
        ]
        tokens_per_row = sum(map(np.count_nonzero, segments)) / (size * len(by_shard))
        batch = {name: placed(name, x) for name, x in self._abstract.items()}
        return Fetched(by_shard, batch, tokens_per_row)
