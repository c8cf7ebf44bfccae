"""The steps that `--mode=tune` has timed on a chip. They correct its later plans."""

from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from meshtrain.planning.hardware.cache import keep_measurements, read_measurements
from meshtrain.planning.hardware.machines import Hardware


class Timing(NamedTuple):
    """One plan's step."""

    kind: str  # Of the model, as `kind_of` gives it.
    islands: int
    slowdown: float  # Of its kernels, over their estimate. The links are taken to be as estimated.


def read_timings(hardware: Hardware) -> list[Timing]:
    return [Timing(**x) for x in read_measurements(_name(hardware)) or ()]


def keep_timings(hardware: Hardware, timings: Sequence[Timing]) -> epath.Path | None:
    """They replace the earlier ones of the same kind of model and number of islands."""
    replaced = {timing[:2] for timing in timings}
    kept = [timing for timing in read_timings(hardware) if timing[:2] not in replaced]
    return keep_measurements(_name(hardware), [x._asdict() for x in (*kept, *timings)])


def _name(hardware: Hardware) -> str:
    """Simulated devices share their cores, so each number of them is a chip of its own."""
    return f"timings-{hardware.name if hardware.chip.platform == 'cpu' else hardware.chip.name}"
