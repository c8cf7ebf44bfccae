"""So many chips of one kind: the name that `HARDWARE` gives them, and how they are joined."""

import dataclasses
import math
import re
from collections.abc import Sequence

from meshtrain.language.errors import UserError, suggest
from meshtrain.planning.hardware.chips import CHIPS, GPU_MEMORY_FRACTION, Chip, chip_named

MAX_DEVICES = 65_536

_NAME = re.compile(r"(.*)-([0-9]+)(?:x([0-9]+))?")


@dataclasses.dataclass(frozen=True)
class Hardware:
    """So many devices of one kind.

    Args:
        per_island: The devices of each TPU slice or GPU node, if not the most that the chip allows.
        memory_limit: What a plan may use of a device's memory, if not the chip's usual share.
        slowdown: The time of its kernels over the estimate, where `--mode=tune` has timed them.
    """

    chip: Chip
    count: int
    per_island: int | None = None
    memory_limit: float | None = None
    slowdown: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.count <= MAX_DEVICES:
            raise UserError(
                f"the planner takes from 1 to {MAX_DEVICES:,} devices, not {self.count:,}"
            )

    @classmethod
    def named(cls, name: str, user_chips: Sequence[Chip] = ()) -> "Hardware":
        """Parses a name. `v5e-256` is 256 chips. `v5p-128` is 64, as that name counts cores.

        `v6e-64x4` is four slices of `v6e-64`, and `a100-4x2` is two nodes of four GPUs.
        """
        parts = _NAME.fullmatch(name.strip())
        chip = chip_named(parts[1], user_chips) if parts else None
        if not parts or not chip:
            known = [chip.name for chip in (*CHIPS, *user_chips)]
            raise UserError(
                f"HARDWARE = {name!r} is not a known chip, or one with a count, as in 'v5e-256'. "
                f"{suggest(name.rpartition('-')[0] or name, known)} Describe another with "
                "Experiment.chips."
            )
        cores = int(parts[2])
        if cores % (per_chip := chip.cores * chip.devices_per_chip) or cores == 0:
            raise UserError(f"HARDWARE = {name!r} counts cores, and a {chip.name} has {per_chip}")
        devices = cores // chip.cores
        if not parts[3]:
            return cls(chip, devices)
        if devices > chip.island_size:
            largest = cls(chip, chip.island_size).name
            raise UserError(f"HARDWARE = {name!r}: the largest slice or node is {largest}")
        return cls(chip, devices * int(parts[3]), devices)

    def with_count(self, count: int) -> "Hardware":
        return dataclasses.replace(self, count=count)

    @property
    def memory_bytes(self) -> float:
        """What a plan may use on one device."""
        share = GPU_MEMORY_FRACTION if self.chip.platform == "gpu" else 1
        return self.memory_limit or share * self.chip.memory_bytes

    @property
    def name(self) -> str:
        """As `HARDWARE` would give it."""
        if self.islands == Hardware(self.chip, self.count).islands:
            return f"{self.chip.name}-{self.count * self.chip.cores}"
        return f"{self.chip.name}-{self.island_size * self.chip.cores}x{self.islands}"

    @property
    def chips(self) -> int:
        """The number of chips, which is what a price is for."""
        return self.count // self.chip.devices_per_chip

    @property
    def description(self) -> str:
        """The name, with what it does not show, as in "v5e-512 (2 slices of 256 chips)"."""
        if self.islands > 1:
            kind = "slices" if self.chip.platform == "tpu" else "nodes"
            return f"{self.name} ({self.islands} {kind} of {self.chips // self.islands} chips)"
        is_in_cores = self.chip.cores * self.chip.devices_per_chip > 1
        return f"{self.name} ({self.chips} chips)" if is_in_cores else self.name

    @property
    def islands(self) -> int:
        """The number of TPU slices, or of GPU nodes."""
        return math.ceil(self.count / (self.per_island or self.chip.island_size))

    @property
    def island_size(self) -> int:
        """The devices of each."""
        return math.ceil(self.count / self.islands)

    @property
    def grid(self) -> tuple[int, ...]:
        """An island's sizes along each dimension of its network, as near equal as can be.

        They are in the order of a TPU topology's name: (4, 8) for v5e-32, and (2, 2, 1) for v4-8.
        """
        rank = {"2d": 2, "3d": 3, "switch": 1}[self.chip.network]
        sizes = [1] * rank
        # A slice is whole hosts of 2 by 2 chips, so the odd factors go in last.
        for factor in _prime_factors(self.chips // self.islands):
            sizes[sizes.index(min(sizes))] *= factor
        if rank == 3:  # There the sides of 1 are named last.
            return tuple(sorted(sizes, key=lambda size: (size == 1, size)))
        return tuple(sorted(sizes))

    @property
    def wraps(self) -> tuple[bool, ...]:
        """Whether each dimension of the grid is a ring, with a link from its end to its start.

        A 3-D torus wraps if it is whole cubes of 4 by 4 by 4. A 2-D one wraps along a side of 16.
        """
        if self.chip.network == "3d":
            is_whole_cubes = all(size % 4 == 0 for size in self.grid)
            return is_whole_cubes, is_whole_cubes, is_whole_cubes
        return tuple(size == 16 for size in self.grid)


def has_count(name: str) -> bool:
    """Whether a name in `HARDWARE` says how many, as "h100-8" does and "h100" does not."""
    return bool(_NAME.fullmatch(name.strip()))


def _prime_factors(number: int) -> list[int]:
    """Smallest first: [2, 2, 3] for 12."""
    factors = []
    while number > 1:
        factor = next(n for n in range(2, number + 1) if number % n == 0)
        factors.append(factor)
        number //= factor
    return factors
