"""How long collectives take on a torus or a switch ("How to Scale Your Model", chapter 3)."""

import dataclasses
import math

import numpy as np

from meshtrain.planning.hardware.chips import Hardware


@dataclasses.dataclass(frozen=True)
class Links:
    """Costs for groups of devices. Each array has an entry for each group."""

    gather_seconds: np.ndarray  # For each byte that a gather gives, or a reduce-scatter takes.
    all_to_all_seconds: np.ndarray  # For each byte that a device holds.
    permute_seconds: np.ndarray  # For each byte that a device sends.
    latency: np.ndarray


def links(hardware: Hardware, size: np.ndarray, islands: np.ndarray) -> Links:
    """For groups of `size` devices that lie in so many `islands`."""
    chip, grid = hardware.chip, hardware.grid
    near, is_group = size / islands, size > 1
    moved, moved_far = (near - 1) / near, (islands - 1) / islands
    if chip.network == "switch":
        bandwidth, hops = np.full_like(near, chip.link_bandwidth), np.log2(size)
        all_to_all = moved / bandwidth
    else:
        # A larger group spreads over more of the torus's dimensions, and so has more links.
        rank = max(1, sum(side > 1 for side in grid))
        dimensions = np.clip(rank * np.log(near) / math.log(max(2, math.prod(grid))), 1, rank)
        rings = [side for side, wraps in zip(grid, hardware.wraps, strict=True) if wraps]
        directions = np.where(near >= min(rings, default=np.inf), 2, 1)
        side, bandwidth = near ** (1 / dimensions), chip.link_bandwidth * directions * dimensions
        hops = dimensions * (side - 1) / directions
        all_to_all = moved * side / (4 * chip.link_bandwidth * directions)
    slow = 1 / chip.island_bandwidth
    return Links(
        gather_seconds=moved / bandwidth + moved_far * slow / near,
        all_to_all_seconds=all_to_all + moved_far * slow,
        permute_seconds=is_group * np.where(islands > 1, slow, 1 / chip.link_bandwidth),
        latency=is_group * chip.hop_seconds * np.maximum(hops, 1),
    )
