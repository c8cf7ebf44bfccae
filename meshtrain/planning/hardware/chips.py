"""What is known of each kind of chip, and of the machines made from it."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import gin
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from meshtrain.language.errors import UserError, suggest

MAX_DEVICES = 65_536
_GIB = 2**30


@gin.register
@dataclasses.dataclass(frozen=True)
class Chip:
    """One device. Rates are per second, and a link's is one way.

    Args:
        name: As in `HARDWARE = '<name>-<count>'`.
        device_kind: A regular expression for what JAX calls it.
        flops: In bfloat16.
        memory_bytes: What a program may use.
        network: A torus of 2 or 3 dimensions, or a switch between all the chips of an island.
        island_size: The most chips that the fast links join: a pod's slice, or a node.
        island_bandwidth: Each chip's share of the slow link between islands.
        cores: What a TPU's name counts for each chip.
        topology: What to compile for with no such chip at hand: libtpu's name for a TPU, or
            `a100`, `h100` or `h200`.
        platform: JAX's, which decides the kernels and the default activation type.
        efficiency: The share of `flops` that a large product reaches.
        hop_seconds: The latency of one link.
        kernel_seconds: What it costs to start a kernel.
        overlaps: Whether weights can move between devices while they compute.
    """

    name: str
    device_kind: str
    flops: PositiveFloat
    memory_bytes: PositiveFloat
    memory_bandwidth: PositiveFloat
    link_bandwidth: PositiveFloat
    network: Literal["2d", "3d", "switch"] = "switch"
    island_size: PositiveInt = 8
    island_bandwidth: PositiveFloat = 5e10
    cores: PositiveInt = 1
    topology: str | None = None
    platform: Literal["cpu", "gpu", "tpu"] = "gpu"
    efficiency: PositiveFloat = 0.7
    hop_seconds: NonNegativeFloat = 3e-6
    kernel_seconds: NonNegativeFloat = 3e-6
    overlaps: bool = True


# The rates are from "How to Scale Your Model" (Austin et al., 2025). A TPU's memory is the limit
# that its compiler enforces. Efficiencies and latencies are assumptions.
_tpu = functools.partial(
    Chip, platform="tpu", efficiency=0.9, hop_seconds=1e-6, kernel_seconds=1e-6
)
CHIPS = (
    _tpu("v4", "TPU v4", 2.75e14, 30.75 * _GIB, 1.2e12, 4.5e10, "3d", 4096, 6.25e9, 2, "v4"),
    _tpu("v5e", "TPU v5 lite", 1.97e14, 15.75 * _GIB, 8.1e11, 4.5e10, "2d", 256, 6.25e9, 1, "v5e"),
    _tpu("v5p", "TPU v5p?", 4.59e14, 95.74 * _GIB, 2.8e12, 9e10, "3d", 8960, 6.25e9, 2, "v5"),
    _tpu("v6e", "TPU v6 lite", 9.2e14, 31.25 * _GIB, 1.6e12, 9e10, "2d", 256, 6.25e9, 1, "v6e"),
    Chip(
        "a100",
        "NVIDIA A100-SXM4-80GB",
        3.12e14,
        80e9,
        2.0e12,
        3.0e11,
        island_bandwidth=2.5e10,
        topology="a100",
    ),
    Chip("h100", "NVIDIA H100 80GB HBM3", 9.9e14, 80e9, 3.35e12, 4.5e11, topology="h100"),
    Chip("h200", "NVIDIA H200", 9.9e14, 141e9, 4.8e12, 4.5e11, topology="h200"),
)


def chip_of(device: Any, own: Sequence[Chip] = ()) -> Chip | None:
    known = (*own, *CHIPS)
    return next((c for c in known if re.fullmatch(c.device_kind, device.device_kind)), None)


@dataclasses.dataclass(frozen=True)
class Hardware:
    chip: Chip
    count: int

    def __post_init__(self) -> None:
        if not 0 < self.count <= MAX_DEVICES:
            raise UserError(
                f"the planner takes from 1 to {MAX_DEVICES:,} devices, not {self.count:,}"
            )

    @classmethod
    def named(cls, name: str, own: Sequence[Chip] = ()) -> "Hardware":
        """`v5e-256` is 256 chips. `v5p-128` is 64, as that name counts cores."""
        known = {chip.name: chip for chip in (*CHIPS, *own)}
        kind, _, number = name.strip().replace("v5litepod", "v5e").rpartition("-")
        chip = known.get(kind) or known.get(kind.lower())
        if chip is None or not number.isdecimal():
            raise UserError(
                f"HARDWARE = {name!r} is not a known chip and a count, as in 'v5e-256'. "
                f"{suggest(kind or name, known)} Describe another with Experiment.chips."
            )
        if not int(number) or int(number) % chip.cores:
            raise UserError(f"HARDWARE = {name!r} counts cores, and a {kind} has {chip.cores}")
        return cls(chip, int(number) // chip.cores)

    def with_memory(self, memory_bytes: float | None) -> "Hardware":
        chip = dataclasses.replace(self.chip, memory_bytes=memory_bytes or self.chip.memory_bytes)
        return Hardware(chip, self.count)

    @property
    def name(self) -> str:
        return f"{self.chip.name}-{self.count * self.chip.cores}"

    @property
    def islands(self) -> int:
        return -(-self.count // self.chip.island_size)

    @property
    def grid(self) -> tuple[int, ...]:
        """An island's sizes along each dimension of its network, as near equal as can be."""
        rank = {"2d": 2, "3d": 3, "switch": 1}[self.chip.network]
        left, sizes = self.count // self.islands, [1] * rank
        while left > 1:
            # A slice is whole hosts of 2 by 2 chips, so the odd factors go in last.
            factor = next(n for n in range(2, left + 1) if left % n == 0)
            sizes[sizes.index(min(sizes))] *= factor
            left //= factor
        return tuple(sorted(sizes, key=lambda size: (size == 1 and rank == 3, size)))

    @property
    def wraps(self) -> tuple[bool, ...]:
        """Whether each dimension of the grid is a ring."""
        if self.chip.network == "3d":
            return (math.gcd(*self.grid) % 4 == 0,) * 3
        return tuple(size == 16 for size in self.grid)
