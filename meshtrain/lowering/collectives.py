"""Lists the communication in a compiled program."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from meshtrain.lowering.hlo import Instruction, entry_of


class Collective(NamedTuple):
    """One array that a collective gives. Its sizes and bytes are those on one device."""

    kind: str
    sizes: tuple[int, ...]
    bytes: int
    times: int  # How often it runs, where loops of known length surround it.
    origin: str  # The scope of the JAX operation that needs it.


def collectives(compiled: jax.stages.Compiled) -> list[Collective]:
    """An entry for each array of each collective, whether it is synchronous or not."""
    return list(_walk(entry_of(compiled.as_text() or ""), times=1))


def _walk(computation: Sequence[Instruction], times: int) -> Iterator[Collective]:
    for instruction in computation:
        if kind := instruction.collective:
            for array in instruction.results:
                yield Collective(kind, array.sizes, array.bytes, times, instruction.origin)
        elif instruction.opcode not in ("async-update", "async-done"):  # Their start has called.
            for callee in instruction.callees:
                yield from _walk(callee, times * (instruction.trip_count or 1))
