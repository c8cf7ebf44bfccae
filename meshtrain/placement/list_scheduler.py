"""A memory-aware list scheduler: each unit in turn goes where it would finish first.

It sees only one unit ahead. So it is run with several guesses at what leaving a device costs, and
at how much room the units to come will need, and the simulator picks the best result.
"""

import numpy as np

from meshtrain.placement.simulator import Simulator
from meshtrain.placement.units import Edge

_TRANSFER_PENALTIES = (1, 4, 16, 1e9)  # Multiples of a transfer's time.
_MEMORY_FRACTIONS = (1.0, 0.9, 0.75)  # Of a device's memory, which may be filled.


def list_schedule(simulator: Simulator) -> list[int]:
    """A device for each unit."""
    placements = [
        _schedule(simulator, transfer_penalty, memory_fraction)
        for transfer_penalty in _TRANSFER_PENALTIES
        for memory_fraction in _MEMORY_FRACTIONS
    ]
    return min(placements, key=lambda placement: simulator(placement).rank)


def _schedule(simulator: Simulator, transfer_penalty: float, memory_fraction: float) -> list[int]:
    units, device_count = simulator.units, simulator.devices
    placement = [0] * len(units)
    finished_at = np.zeros(len(units))  # [units]
    free_at = np.zeros(device_count)  # [devices]
    live_bytes = np.zeros((device_count, units.live_bytes.shape[1]))  # [devices, moments]
    copied_bytes = np.zeros(device_count)  # [devices]: of tensors from other devices.

    for unit in range(len(units)):
        # For each device: when the unit could start there, and what would have to be copied there.
        start_at, new_copies = free_at.copy(), np.zeros(device_count)
        for edge in units.incoming_edges[unit]:
            is_remote = np.arange(device_count) != placement[edge.source]
            delay = np.where(is_remote, _round_trip_seconds(simulator, edge) * transfer_penalty, 0)
            start_at = np.maximum(start_at, finished_at[edge.source] + delay)
            new_copies += np.where(is_remote, edge.bytes, 0)

        peak_bytes = (live_bytes + units.live_bytes[unit]).max(axis=1) + copied_bytes + new_copies
        has_room = peak_bytes <= memory_fraction * simulator.memory_bytes
        if has_room.any():
            device = int(np.where(has_room, start_at, np.inf).argmin())
        else:
            device = int(peak_bytes.argmin())

        placement[unit] = device
        finished_at[unit] = free_at[device] = start_at[device] + units.seconds[unit].sum()
        live_bytes[device] += units.live_bytes[unit]
        copied_bytes[device] += new_copies[device]
    return placement


def _round_trip_seconds(simulator: Simulator, edge: Edge) -> float:
    """The time to send a tensor and get its gradient. Each way starts a transfer and a segment."""
    return 2 * (edge.bytes / simulator.bandwidth + 2 * simulator.dispatch_seconds)
