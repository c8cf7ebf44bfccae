"""The steps that `--mode=tune` has timed on a chip. They correct its later plans.

They are kept in the compilation cache, a file for each chip.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import jax
from etils import epath

from meshtrain.paths import write_bytes
from meshtrain.planning.hardware.machines import Hardware


class Timing(NamedTuple):
    """One plan's step."""

    kind: str  # Of the model, as `kind_of` gives it.
    islands: int
    slowdown: float  # Of its kernels, over their estimate. The links are taken to be as estimated.


def read_timings(hardware: Hardware) -> list[Timing]:
    path = _path(hardware)
    return [Timing(**x) for x in json.loads(path.read_text())] if path and path.exists() else []


def keep_timings(hardware: Hardware, timings: Sequence[Timing]) -> epath.Path | None:
    """They replace the earlier ones of the same kind of model and number of islands."""
    replaced = {timing[:2] for timing in timings}
    kept = [timing for timing in read_timings(hardware) if timing[:2] not in replaced]
    if path := _path(hardware):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, json.dumps([x._asdict() for x in (*kept, *timings)]).encode())
    return path


def _path(hardware: Hardware) -> epath.Path | None:
    """Simulated devices share their cores, so each number of them is a chip of its own."""
    name = hardware.name if hardware.chip.platform == "cpu" else hardware.chip.name
    cache = jax.config.values["jax_compilation_cache_dir"]
    return epath.Path(cache) / f"meshtrain-timings-{name}.json" if cache else None
