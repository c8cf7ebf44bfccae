"""How long collectives take on a torus or a switch ("How to Scale Your Model", chapter 3).

A collective runs within a group of devices. Fast links join the devices of one island (a TPU slice,
or a node of GPUs). A group that spans several islands also pays for the slow links between them.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from meshtrain.planning.hardware.machines import Hardware


@dataclasses.dataclass(frozen=True)
class Links:
    """Costs in seconds. Each array has an entry for each group, which is 0 for a lone device."""

    gather_seconds: np.ndarray  # For each byte that an all-gather gives or a reduce-scatter takes.
    all_to_all_seconds: np.ndarray  # For each byte that a device holds.
    permute_seconds: np.ndarray  # For each byte that a device sends.
    latency: np.ndarray  # For each collective.
    stall: np.ndarray  # The part of the latency that no compute can hide.


class _FastLinks(NamedTuple):
    """The part of each group's costs that lies within an island."""

    gather_seconds: np.ndarray
    all_to_all_seconds: np.ndarray
    hops: np.ndarray


def links(hardware: Hardware, size: np.ndarray, islands: np.ndarray) -> Links:
    """The costs for groups of `size` devices that span so many `islands`, entry by entry."""
    chip, efficiency = hardware.chip, hardware.chip.link_efficiency
    size_in_island = size / islands
    if chip.network == "switch":
        fast = _through_switch(hardware, size_in_island, size)
    else:
        fast = _on_torus(hardware, size_in_island)

    slow_seconds_per_byte = 1 / chip.island_bandwidth
    between_islands = _fraction_sent(islands) * slow_seconds_per_byte
    permute_seconds = np.where(islands > 1, slow_seconds_per_byte, 1 / chip.link_bandwidth)
    stall = np.where(islands > 1, chip.island_seconds, 0)
    return Links(
        # In a gather, an island's devices each fetch a different part from the other islands.
        gather_seconds=(fast.gather_seconds + between_islands / size_in_island) / efficiency,
        all_to_all_seconds=(fast.all_to_all_seconds + between_islands) / efficiency,
        permute_seconds=np.where(size > 1, permute_seconds, 0) / efficiency,
        latency=np.where(size > 1, chip.hop_seconds * np.maximum(fast.hops, 1), 0) + stall,
        stall=stall,
    )


def _fraction_sent(members: np.ndarray) -> np.ndarray:
    """The part of an array that must cross a link. Each member already has its own part."""
    return (members - 1) / members


def _through_switch(hardware: Hardware, size_in_island: np.ndarray, size: np.ndarray) -> _FastLinks:
    """Every device reaches every other at its link's full rate. The hops are those of a tree."""
    seconds = _fraction_sent(size_in_island) / hardware.chip.link_bandwidth
    return _FastLinks(gather_seconds=seconds, all_to_all_seconds=seconds, hops=np.log2(size))


def _on_torus(hardware: Hardware, size: np.ndarray) -> _FastLinks:
    """A group is taken to be a cube of `size` devices, in some of the torus's dimensions."""
    grid, link_bandwidth = hardware.grid, hardware.chip.link_bandwidth

    # A larger group spreads over more dimensions, and so has more links. A whole island has all.
    rank = max(1, len([side for side in grid if side > 1]))
    dimensions = np.clip(rank * np.log(size) / math.log(max(2, math.prod(grid))), 1, rank)
    side = size ** (1 / dimensions)

    # A group that is large enough to close a ring sends both ways round it.
    ring_sizes = [length for length, wraps in zip(grid, hardware.wraps, strict=True) if wraps]
    directions = np.where(size >= min(ring_sizes, default=np.inf), 2, 1)

    sent = _fraction_sent(size)
    return _FastLinks(
        gather_seconds=sent / (link_bandwidth * directions * dimensions),
        all_to_all_seconds=sent * side / (4 * link_bandwidth * directions),
        hops=dimensions * (side - 1) / directions,
    )
