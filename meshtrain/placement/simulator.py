"""An event simulator of a whole training step under a placement, as the executor would run it."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshtrain.lowering.segments import levels
from meshtrain.placement.units import Units


class Outcome(NamedTuple):
    seconds: float
    peak_bytes: float  # On the fullest device.
    fits: bool

    @property
    def rank(self) -> tuple[bool, float]:
        """Least for the fastest that fits or, if none does, for the nearest to fitting."""
        return not self.fits, self.seconds if self.fits else self.peak_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Simulator:
    """The host starts segments and transfers one by one. Each device runs its segments in order."""

    units: Units
    devices: int
    memory_bytes: float
    bandwidth: float
    dispatch_seconds: float  # What the host takes to start a segment or a transfer.

    def __call__(self, placement: Sequence[int]) -> Outcome:
        units, placement = self.units, list(placement)
        level = levels(self._inputs, placement, [False] * len(units))
        keys = sorted(set(zip(level, placement, strict=True)))
        number = {key: index for index, key in enumerate(keys)}
        segment = [number[key] for key in zip(level, placement, strict=True)]
        device = [place for _, place in keys]
        seconds = np.zeros((len(keys), 3))
        np.add.at(seconds, segment, units.seconds)

        # For each segment and each pass: the segments that it waits for, and the bytes they send.
        waits: list[list[list[tuple[int, float]]]] = [[[] for _ in keys] for _ in range(2)]
        copies = np.zeros(self.devices)
        for edge in units.edges:
            source = segment[edge.source]
            for reader in {segment[n] for n in edge.readers} - {source}:
                size = edge.bytes * (device[reader] != device[source])
                copies[device[reader]] += size
                waits[0][reader].append((source, size))
                if edge.has_gradient:
                    waits[1][source].append((reader, size))

        host, free = 0.0, [0.0] * self.devices
        for phase, order in enumerate([range(len(keys)), reversed(range(len(keys)))]):
            ends: dict[int, float] = collections.defaultdict(float)
            for n in order:
                host += self.dispatch_seconds * (1 + sum(size > 0 for _, size in waits[phase][n]))
                arrivals = (ends[other] + size / self.bandwidth for other, size in waits[phase][n])
                ends[n] = free[device[n]] = (
                    max(host, free[device[n]], *arrivals) + seconds[n, phase]
                )
        # No update starts before the norm of all the gradients is known.
        updates = np.bincount(device, seconds[:, 2])
        total = max(free) + len(set(device)) * self.dispatch_seconds + updates.max()

        held = np.eye(self.devices)[placement].T @ self._live
        peak = float((held.max(1) + copies).max())
        return Outcome(float(total), peak, peak <= self.memory_bytes)

    @functools.cached_property
    def _inputs(self) -> list[list[int]]:
        inputs: list[list[int]] = [[] for _ in range(len(self.units))]
        for edge in self.units.edges:
            for reader in edge.readers:
                inputs[reader].append(edge.source)
        return inputs

    @functools.cached_property
    def _live(self) -> np.ndarray:
        return np.unique(self.units.live_bytes, axis=1)
