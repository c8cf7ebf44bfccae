"""Reads batches ahead of the step, and puts them on the devices."""

import collections
import concurrent.futures
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from meshtrain.data.packing import Rows, join_rows
from meshtrain.data.stream import Stream
from meshtrain.training.step import Arrays

_DEPTH = 4


class Fetched(NamedTuple):
    by_shard: dict[int, Rows]
    batch: Arrays
    tokens: int  # Padding apart.


class Prefetcher:
    def __init__(self, stream: Stream, abstract: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        self._stream = stream
        self._shardings = {name: x.sharding for name, x in abstract.items()}
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "prefetch")
        self._ahead = collections.deque(self._worker.submit(self._fetch) for _ in range(_DEPTH))

    def next(self) -> Fetched:
        self._ahead.append(self._worker.submit(self._fetch))
        return self._ahead.popleft().result()

    def positions(self) -> dict[int, bytes]:
        """Where each shard stands after the last batch handed out, not the last one read."""
        return self._stream.state([future.result().by_shard for future in self._ahead])

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def _fetch(self) -> Fetched:
        by_shard = self._stream.read()
        rows = join_rows(list(by_shard.values()))
        tokens = sum(np.count_nonzero(x) for name, x in rows.items() if name.endswith("_segments"))
        return Fetched(by_shard, jax.device_put(rows, self._shardings), int(tokens))
