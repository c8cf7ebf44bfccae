"""A memory-aware list scheduler: each unit in turn goes where it would finish first."""

import numpy as np

from meshtrain.placement.simulator import Simulator

# It sees only one unit ahead, so it is tried with several guesses at what leaving a device costs,
# and at how much room the units to come will need.
_RELUCTANCES = (1, 4, 16, 1e9)
_FILLS = (1.0, 0.9, 0.75)


def list_schedule(simulator: Simulator) -> list[int]:
    tries = [_schedule(simulator, r, fill) for r in _RELUCTANCES for fill in _FILLS]
    return min(tries, key=lambda placement: simulator(placement).rank)


def _schedule(simulator: Simulator, reluctance: float, fill: float) -> list[int]:
    units, devices = simulator.units, np.arange(simulator.devices)
    incoming = [[edge for edge in units.edges if n in edge.readers] for n in range(len(units))]
    live, copies = np.zeros((len(devices), units.live_bytes.shape[1])), np.zeros(len(devices))
    free, ends, placement = np.zeros(len(devices)), np.zeros(len(units)), [0] * len(units)
    for n, edges in enumerate(incoming):
        start, received = free.copy(), np.zeros(len(devices))
        for edge in edges:
            moves = devices != placement[edge.source]
            # There and back, each with a transfer and a new segment.
            delay = 2 * (edge.bytes / simulator.bandwidth + 2 * simulator.dispatch_seconds)
            start = np.maximum(start, ends[edge.source] + moves * delay * reluctance)
            received += moves * edge.bytes
        peaks = (live + units.live_bytes[n]).max(1) + copies + received
        has_room = peaks <= fill * simulator.memory_bytes
        best = int(np.where(has_room, start, np.inf).argmin() if has_room.any() else peaks.argmin())
        placement[n], ends[n] = best, start[best] + units.seconds[n].sum()
        free[best] = ends[n]
        live[best] += units.live_bytes[n]
        copies[best] += received[best]
    return placement
