"""Estimates the time and memory of a training step under a placement, without running it.

It follows `lowering/segments.py`, which runs the real step. The units are cut into the same
segments. The forward pass takes the segments in order, and the backward pass in reverse. A segment
starts once the host has dispatched it, its device is free, and its inputs have arrived.

Here units 0 and 1 are segment A, unit 2 is B and unit 3 is C. Small letters are the backward pass,
and `>` is a transfer:

    0 -> 1 -> 3     device 0    AAAAA       Cc           aaaaaaaaaa update
    |         ^                      >   >>>  >>>       >
    +--> 2 ---+     device 1          BBB        bbbbbbb            update

A device's memory is the most that its units hold at any one moment of the step, plus a copy of
each tensor that a segment of it receives from another device.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshtrain.lowering.segments import levels
from meshtrain.placement.units import BACKWARD, FORWARD, PHASES, UPDATE, Units


class Outcome(NamedTuple):
    """The estimate for one placement."""

    seconds: float
    peak_bytes: float  # On the fullest device.
    fits: bool

    @property
    def rank(self) -> tuple[int, float]:
        """A key to sort by: those that fit, fastest first, and then the rest, smallest first."""
        return (0, self.seconds) if self.fits else (1, self.peak_bytes)


class _Dependency(NamedTuple):
    """Another segment that must finish first, and what it sends."""

    segment: int
    bytes: float  # 0 if both are on one device.


@dataclasses.dataclass
class _Segment:
    """The units of one level and one device, which run as one program."""

    device: int
    seconds: np.ndarray  # [phases]
    # For the forward pass and for the backward pass.
    dependencies: dict[int, list[_Dependency]] = dataclasses.field(
        default_factory=lambda: {FORWARD: [], BACKWARD: []}
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Simulator:
    """Call it with a placement, which is the number of a device for each unit."""

    units: Units
    devices: int
    memory_bytes: float  # Of one device.
    bandwidth: float  # In bytes a second, between any two devices.
    dispatch_seconds: float  # What the host takes to start a segment or a transfer.

    def __call__(self, placement: Sequence[int]) -> Outcome:
        segments = self._segments(placement)
        peak_bytes = self._peak_bytes(placement, segments)
        return Outcome(self._step_seconds(segments), peak_bytes, peak_bytes <= self.memory_bytes)

    def _segments(self, placement: Sequence[int]) -> list[_Segment]:
        """The segments, in the order of the forward pass."""
        level = levels(self._sources_of_units, placement, late=[False] * len(self.units))
        unit_keys = list(zip(level, placement, strict=True))
        segment_keys = sorted(set(unit_keys))
        number_of_key = {key: number for number, key in enumerate(segment_keys)}
        segment_of_unit = [number_of_key[key] for key in unit_keys]

        seconds = np.zeros((len(segment_keys), len(PHASES)))  # [segments, phases]
        np.add.at(seconds, segment_of_unit, self.units.seconds)
        segments = [_Segment(device, seconds[n]) for n, (_, device) in enumerate(segment_keys)]

        for edge in self.units.edges:
            source = segment_of_unit[edge.source]
            for reader in {segment_of_unit[unit] for unit in edge.readers} - {source}:
                sent = edge.bytes if segments[reader].device != segments[source].device else 0
                segments[reader].dependencies[FORWARD].append(_Dependency(source, sent))
                if edge.has_gradient:
                    segments[source].dependencies[BACKWARD].append(_Dependency(reader, sent))
        return segments

    def _step_seconds(self, segments: Sequence[_Segment]) -> float:
        host_free_at = 0.0
        device_free_at = [0.0] * self.devices
        in_order = range(len(segments))
        for phase, order in ((FORWARD, in_order), (BACKWARD, in_order[::-1])):
            finished_at = [0.0] * len(segments)
            for number in order:
                segment = segments[number]
                dependencies = segment.dependencies[phase]
                transfers = sum(1 for dependency in dependencies if dependency.bytes > 0)
                host_free_at += self.dispatch_seconds * (1 + transfers)
                arrivals = [
                    finished_at[dependency.segment] + dependency.bytes / self.bandwidth
                    for dependency in dependencies
                ]
                start = max(host_free_at, device_free_at[segment.device], *arrivals)
                finished_at[number] = start + segment.seconds[phase]
                device_free_at[segment.device] = finished_at[number]

        # No update starts before the norm of all the gradients is known. The host then starts one
        # on each device that is in use, and they run side by side.
        devices = [segment.device for segment in segments]
        update_seconds = np.bincount(devices, [segment.seconds[UPDATE] for segment in segments])
        dispatching = len(set(devices)) * self.dispatch_seconds
        return float(max(device_free_at) + dispatching + update_seconds.max())

    def _peak_bytes(self, placement: Sequence[int], segments: Sequence[_Segment]) -> float:
        is_on_device = np.eye(self.devices)[list(placement)].T  # [devices, units]
        live_bytes = is_on_device @ self._distinct_live_bytes  # [devices, moments]
        copied_bytes = np.zeros(self.devices)
        for segment in segments:
            for dependency in segment.dependencies[FORWARD]:
                copied_bytes[segment.device] += dependency.bytes
        return float((live_bytes.max(axis=1) + copied_bytes).max())

    @functools.cached_property
    def _sources_of_units(self) -> list[list[int]]:
        """For each unit, the units that it reads."""
        return [[edge.source for edge in edges] for edges in self.units.incoming_edges]

    @functools.cached_property
    def _distinct_live_bytes(self) -> np.ndarray:
        """`[units, moments]`, without the moments that repeat another, to save time."""
        return np.unique(self.units.live_bytes, axis=1)
