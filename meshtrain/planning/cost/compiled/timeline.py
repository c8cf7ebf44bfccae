"""Plays a compiled step's schedule on one device, at the chip's rates.

Kernels run in turn. Each takes the slower of its arithmetic and its memory traffic, as in
`costs.py`. Collectives run in turn on a second stream, and copies to the host on a third. Those
cost only the time for which the kernels wait for them.

The batch is a usual one. A conditional takes its dearest branch, but no document and no expert's
token waits for a later round. A loop of unknown length is such a round.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshtrain.lowering.hlo import Instruction, entry_of
from meshtrain.planning.cost.compiled.instructions import arithmetic, bytes_in_memory, groups
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.hardware.network import links

_NO_WORK = {
    *("after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter"),
    *("partition-id", "replica-id", "tuple"),
}

_Totals = dict[Any, float]
_totals = functools.partial(collections.defaultdict[Any, float], float)


@dataclasses.dataclass
class Timeline:
    """Where a program's time goes.

    Attributes:
        seconds: In "products", "attention", "other" kernels, and "waiting".
        origins: The same seconds, by that kind and the instruction's opcode and scope.
        calls: How often each kernel that XLA only calls is run.
        moved: The bytes read and written, by opcode.
    """

    seconds: _Totals = dataclasses.field(default_factory=_totals)
    origins: _Totals = dataclasses.field(default_factory=_totals)
    calls: _Totals = dataclasses.field(default_factory=_totals)
    moved: _Totals = dataclasses.field(default_factory=_totals)

    @property
    def elapsed(self) -> float:
        return sum(self.seconds.values())

    def add(self, kind: str, seconds: float, instruction: Instruction) -> None:
        self.seconds[kind] += seconds
        self.origins[kind, instruction.opcode, instruction.origin] += seconds

    def include(self, other: "Timeline", times: int) -> None:
        for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            for name, value in theirs.items():
                ours[name] += times * value


def timeline(hlo: str, hardware: Hardware) -> Timeline:
    """The estimate for a program's text."""
    return _play(entry_of(hlo), hardware)


def _play(computation: Sequence[Instruction], hardware: Hardware) -> Timeline:
    total = Timeline()
    free_at = {"links": 0.0, "host": 0.0}
    arrivals: dict[Instruction, float] = {}
    for each in computation:
        if each.opcode.endswith("-done"):
            total.add("waiting", max(0, arrivals.get(each.operands[0], 0) - total.elapsed), each)
        elif each.opcode == "while":
            total.include(_play(each.callees[-1], hardware), each.trip_count or 0)
        elif each.opcode in ("call", "conditional"):
            branches = each.callees[:1] if "after_round_0" in each.origin else each.callees
            timelines = [_play(branch, hardware) for branch in branches]
            total.include(max(timelines, key=lambda branch: branch.elapsed), 1)
        elif each.opcode in _NO_WORK:
            continue
        elif transfer := _transfer(each, hardware):
            stream, seconds = transfer
            arrivals[each] = free_at[stream] = max(total.elapsed, free_at[stream]) + seconds
            if not each.opcode.endswith("-start"):
                total.add("waiting", free_at[stream] - total.elapsed, each)
        else:
            _run_kernel(each, hardware, total)
    return total


def _run_kernel(kernel: Instruction, hardware: Hardware, total: Timeline) -> None:
    chip, moved = hardware.chip, bytes_in_memory(kernel)
    kind, seconds = "other", moved / chip.memory_rate
    if work := arithmetic(kernel):
        kind = "attention" if work.attends else "products"
        seconds = max(seconds, work.flops / chip.product_rate(work.attends, work.matmul_dtype))
    total.add(kind, hardware.slowdown * (seconds + chip.kernel_seconds), kernel)
    total.moved[kernel.opcode] += moved
    if target := kernel.attribute(r'custom_call_target="([^"]+)"'):
        total.calls[target] += 1


def _transfer(instruction: Instruction, hardware: Hardware) -> tuple[str, float] | None:
    """The stream and the seconds of a collective, or of a copy to or from the host."""
    wrapped = instruction.callees[0] if instruction.opcode == "async-start" else [instruction]
    if collective := next((x for x in wrapped if x.collective), None):
        return "links", _collective_seconds(collective, hardware)
    arrays = [array for x in (instruction, *instruction.operands) for array in x.arrays]
    if instruction.opcode != "custom-call" and any(array.is_on_host for array in arrays):
        on_device = max((array.bytes for array in arrays if not array.is_on_host), default=0)
        return "host", on_device / hardware.chip.host_bandwidth
    return None


def _collective_seconds(collective: Instruction, hardware: Hardware) -> float:
    """At the rate of the links that its widest group needs."""
    islands = groups(collective, hardware.count) // hardware.island_size  # [group, member]
    spanned = max(len(set(group)) for group in islands)
    network = links(hardware, np.array(islands.shape[1]), np.array(spanned))
    sent = sum(operand.bytes for operand in collective.operands)
    if collective.opcode.startswith("ragged"):  # Its other operands are the output and offsets.
        sent = collective.operands[0].bytes
    seconds = {
        "all-gather": sent * islands.shape[1] * network.gather_seconds,
        "reduce-scatter": sent * network.gather_seconds,
        "all-reduce": 2 * sent * network.gather_seconds,
        "all-to-all": sent * network.all_to_all_seconds,
        "collective-permute": sent * network.permute_seconds,
    }
    return float(seconds[str(collective.collective)] + network.latency)
