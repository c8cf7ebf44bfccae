"""Reads the HLO text of a compiled program.

The text is a list of computations, each with an instruction on a line, in the schedule's order:

    %body (x: f32[4,8]) -> f32[4,8] {
      ROOT %sum = f32[4,8]{1,0} all-reduce(%x), to_apply=%add, metadata={op_name="dense/einsum"}
    }
    ENTRY %main (x: f32[4,8]) -> f32[4,8] {
      %loop = f32[4,8]{1,0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"3"}}
    }
"""

import dataclasses
import math
import re
from typing import NamedTuple

COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.+?) ([a-z][a-z0-9-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\](\{[^}]*\})?")  # As bf16[8,128]{1,0}.
_NAME = re.compile(r"%([\w.-]+)")
_HOST_MEMORY = "S(5)"  # In a layout.


class Array(NamedTuple):
    """The type of one device's array."""

    bits: int
    sizes: tuple[int, ...]
    is_on_host: bool

    @property
    def entries(self) -> int:
        return math.prod(self.sizes)

    @property
    def bytes(self) -> int:
        return self.bits * self.entries // 8


@dataclasses.dataclass(eq=False, repr=False)
class Instruction:
    """One line. `arrays` are its results, and `callees` the computations that it names."""

    opcode: str
    arrays: list[Array]
    operands: list["Instruction"]
    callees: list[list["Instruction"]]
    attributes: str
    users: list["Instruction"] = dataclasses.field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    @property
    def origin(self) -> str:
        """The scope of the JAX operation that it comes from."""
        return self.attribute(r'op_name="([^"]*)"')

    @property
    def trip_count(self) -> int | None:
        """The passes of a loop, if the compiler knows them."""
        count = self.attribute(r'known_trip_count"?:\{"?n"?:"(\d+)')
        return int(count) if count else None

    @property
    def collective(self) -> str | None:
        """Its kind, if it is a collective or the start of one."""
        kind = self.opcode.removesuffix("-start").removeprefix("ragged-")
        return kind if kind in COLLECTIVES else None

    @property
    def results(self) -> list[Array]:
        """What it computes. Most starts give their operands first, and last some scalars."""
        if not self.opcode.endswith("-start") or self.collective == "all-reduce":
            return self.arrays
        operands_and_results = [array for array in self.arrays if array.sizes]
        return operands_and_results[len(operands_and_results) // 2 :]

    def attribute(self, pattern: str) -> str:
        """The first group of the pattern's match, or "" with none."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""


def entry_of(text: str) -> list[Instruction]:
    """The instructions of the entry computation. All others are reached through `callees`."""
    computations: dict[str, list[Instruction]] = {}
    named: dict[str, Instruction] = {}
    entry: list[Instruction] = []
    instructions: list[Instruction] = []
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            name, result, opcode, operands, attributes = match.groups()
            arrays = [
                Array(int(bits or 8), tuple(map(int, re.findall(r"\d+", sizes))), _HOST_MEMORY in x)
                for bits, sizes, x in _ARRAY.findall(result)
            ]
            inputs = [named[x] for x in _NAME.findall(operands) if x in named]
            mentioned = _NAME.findall(attributes.partition(", metadata=")[0])
            callees = [computations[x] for x in mentioned if x in computations]
            named[name] = Instruction(opcode, arrays, inputs, callees, attributes)
            instructions.append(named[name])
            for operand in inputs:
                operand.users.append(named[name])
        elif header := _HEADER.match(line):
            instructions = computations[header[2]] = entry if header[1] else []
    return entry
