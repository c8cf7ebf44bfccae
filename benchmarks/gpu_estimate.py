"""Estimates the time of a step on one H100, from the HLO that XLA's GPU compiler has scheduled.

Usage: python benchmarks/gpu_estimate.py STEP.hlo

It plays the schedule on two streams, one for compute and one for collectives:

    a product        its FLOPs, at 700 TFLOP/s
    any other fusion the bytes that it reads and writes, at 2.8 TB/s
    a collective     the bytes of the whole array, or twice that for an all-reduce, at 360 GB/s

Kernels that XLA only calls, such as attention, are counted and not priced. Each can hide 1 ms of a
collective. Every link counts as NVLink. So an estimate compares two programs, and predicts neither.

The batch is a usual one: a conditional takes its dearest branch, but no document and no expert's
token waits for a later round.
"""

import collections
import dataclasses
import math
import pathlib
import re
import sys
from collections.abc import Iterator

FLOPS_A_SECOND, MEMORY_BYTES_A_SECOND, LINK_BYTES_A_SECOND = 700e12, 2.8e12, 360e9
KERNEL_SECONDS = 1e-3

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z0-9-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_NO_WORK = {
    *("after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter"),
    *("partition-id", "replica-id", "tuple"),
}
_SLICES = ("slice", "dynamic-slice", "gather")
_PLACE_OF_UPDATE = {"dynamic-update-slice": 1, "scatter": 2}  # Among the operands.


@dataclasses.dataclass
class Instruction:
    opcode: str
    arrays: list[tuple[int, list[int]]]  # Of its result: the bits of an entry, and the sizes.
    operands: list["Instruction"]
    attributes: str
    users: list["Instruction"] = dataclasses.field(default_factory=list)

    @property
    def bytes(self) -> float:
        return sum(bits * math.prod(sizes) / 8 for bits, sizes in self.arrays)

    def attribute(self, pattern: str) -> str:
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""


@dataclasses.dataclass
class Estimate:
    """Seconds by kind and by origin, the calls of each kernel, and bytes in memory by opcode."""

    seconds: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    origins: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    calls: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    moved: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    @property
    def elapsed(self) -> float:
        """The compute stream's clock, on which kernels do take time."""
        return self.seconds.total() + KERNEL_SECONDS * self.calls.total()

    def add(self, kind: str, seconds: float, instruction: Instruction) -> None:
        self.seconds[kind] += seconds
        if kind != "products":
            scope = instruction.attribute(r'op_name="([^"]*)"')
            self.origins[f"{instruction.opcode} {scope}"] += seconds

    def include(self, other: "Estimate", times: int = 1) -> None:
        for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            ours.update({name: times * value for name, value in theirs.items()})


class Program:
    """The computations of an HLO module, each as its instructions in the order of the schedule."""

    def __init__(self, hlo: str) -> None:
        self._computations: dict[str, list[Instruction]] = {}
        named: dict[str, Instruction] = {}
        instructions: list[Instruction] = []
        for line in hlo.splitlines():
            if header := _HEADER.match(line):
                instructions = self._computations["ENTRY" if header[1] else header[2]] = []
            elif match := _INSTRUCTION.match(line):
                name, result, opcode, operands, attributes = match.groups()
                arrays = [
                    (int(bits or 8), [int(size) for size in sizes.split(",") if size])
                    for bits, sizes in _ARRAY.findall(result)
                ]
                inputs = [named[each] for each in re.findall(r"%([\w.-]+)", operands)]
                instructions.append(Instruction(opcode, arrays, inputs, attributes))
                named[name] = instructions[-1]
                for operand in inputs:
                    operand.users.append(instructions[-1])

    def estimate(self, computation: str = "ENTRY") -> Estimate:
        total, links_free_at = Estimate(), 0.0
        arrivals: dict[int, float] = {}
        for each in self._computations[computation]:
            opcode = each.opcode.removesuffix("-start").removeprefix("ragged-")
            if opcode not in (*_NO_WORK, "while", "call", "conditional") and "-done" not in opcode:
                total.moved[opcode] += self._bytes_in_memory(each)
            if opcode in _COLLECTIVES:
                seconds = _bytes_on_links(each) / LINK_BYTES_A_SECOND
                arrivals[id(each)] = links_free_at = max(total.elapsed, links_free_at) + seconds
                if not each.opcode.endswith("-start"):
                    total.add("waiting", links_free_at - total.elapsed, each)
            elif opcode.endswith("-done"):
                arrival = arrivals.get(id(each.operands[0]), 0)
                total.add("waiting", max(0, arrival - total.elapsed), each)
            elif opcode in ("while", "call", "conditional"):
                total.include(*self._control_flow(each))
            elif flops := self._flops(each):
                total.add("products", flops / FLOPS_A_SECOND, each)
            elif opcode == "custom-call":
                total.calls[each.attribute(r'custom_call_target="([^"]+)"')] += 1
            elif opcode not in _NO_WORK and not each.opcode.endswith("-start"):
                total.add("other", self._bytes_in_memory(each) / MEMORY_BYTES_A_SECOND, each)
        return total

    def _control_flow(self, instruction: Instruction) -> tuple[Estimate, int]:
        """What it runs, and how many times."""
        if instruction.opcode == "while":
            passes = instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"')
            return self.estimate(instruction.attribute(r"body=%([\w.-]+)")), int(passes or 0)
        branches = re.findall(r"%([\w.-]+)", instruction.attributes.partition(", metadata=")[0])
        branches = [name for name in branches if name in self._computations]
        if "after_round_0" in instruction.attributes:
            branches = branches[:1]
        return max(map(self.estimate, branches), key=lambda branch: branch.elapsed), 1

    def _fused(self, fusion: Instruction) -> list[Instruction]:
        return self._computations[fusion.attribute(r"calls=%([\w.-]+)")]

    def _flops(self, instruction: Instruction) -> float:
        """A product of 8-bit numbers counts half."""
        if instruction.opcode == "fusion":
            return sum(map(self._flops, self._fused(instruction)))
        if instruction.opcode != "dot" and 'target="__cublas' not in instruction.attributes:
            return 0
        bits, sizes = instruction.operands[0].arrays[0]
        axes = instruction.attribute(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)')
        terms = math.prod(sizes[int(axis)] for axis in re.findall(r"\d+", axes))
        return (2 if bits > 8 else 1) * terms * math.prod(instruction.arrays[0][1])

    def _bytes_in_memory(self, instruction: Instruction) -> float:
        if instruction.opcode == "custom-call":  # Its last result is its workspace.
            bits, sizes = instruction.arrays[0]
            return sum(x.bytes for x in instruction.operands) + bits * math.prod(sizes) / 8
        if instruction.opcode != "fusion":
            return 2 * instruction.bytes
        fused = self._fused(instruction)
        read = sum(min(x.bytes, sum(_reads(x, x.bytes))) for x in fused if x.opcode == "parameter")
        left_in_place = sum(
            x.bytes - x.operands[_PLACE_OF_UPDATE[x.opcode]].bytes
            for x in fused
            if x.opcode in _PLACE_OF_UPDATE
        )
        return read + max(0, instruction.bytes - left_in_place)


def _reads(array: Instruction, whole: float) -> Iterator[float]:
    """How much of an array each user reads: a slice, nothing if it updates it, or else all."""
    for user in array.users:
        is_subject = user.operands[0] is array
        if user.opcode == "bitcast":
            yield from _reads(user, whole)
        elif is_subject and user.opcode in _SLICES:
            yield user.bytes
        elif not (is_subject and user.opcode in _PLACE_OF_UPDATE):
            yield whole


def _bytes_on_links(collective: Instruction) -> float:
    sent = sum(operand.bytes for operand in collective.operands)
    if collective.opcode.startswith("all-gather"):
        # A start returns its operands too.
        return collective.bytes - sent * collective.opcode.endswith("-start")
    return sent * (2 if collective.opcode.startswith("all-reduce") else 1)


def main() -> None:
    estimate = Program(pathlib.Path(sys.argv[1]).read_text()).estimate()
    for name, seconds in [*estimate.seconds.items(), *estimate.origins.most_common(20)]:
        print(f"{1000 * seconds:8.1f} ms  {name[-120:]}")
    for name, count in estimate.calls.items():
        print(f"{count:8} x   {name}")


if __name__ == "__main__":
    main()
