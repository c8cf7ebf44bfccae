"""Reads the communication out of a compiled program."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf"= (.*?) (?:ragged-)?({_KINDS})(-start)?\(")
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")
# One name, or several in braces, as for a conditional's branches.
_CALLEES = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(\{.*?\}|%?[\w.-]+)")

# These may name the computation that their `async-start` has already called.
_ASYNC_SEQUEL = re.compile(r" async-(update|done)\(")


class Collective(NamedTuple):
    kind: str
    sizes: tuple[int, ...]  # Of its result, on one device.
    bytes: int
    times: int  # How often it runs, where loops of known length surround it.
    origin: str


def collectives(compiled: jax.stages.Compiled) -> list[Collective]:
    """An entry for each array of each collective, whether it is synchronous or not."""
    bodies: dict[str, list[str]] = {}
    entry, lines = "", []
    for line in (compiled.as_text() or "").splitlines():
        if header := re.match(r"(ENTRY )?%?([\w.-]+) \(.*\{$", line):
            lines = bodies[header[2]] = []
            entry = header[2] if header[1] else entry
        else:
            lines.append(line)

    def walk(name: str, times: int) -> Iterator[Collective]:
        for line in bodies.get(name, ()):
            if found := _COLLECTIVE.search(line):
                yield from _results(found, line, times)
            trips = re.search(r'known_trip_count"?:\{"?n"?:"(\d+)', line)
            if _ASYNC_SEQUEL.search(line):
                continue
            for callee in re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(line))):
                yield from walk(callee, times * int(trips[1] if trips else 1))

    return list(walk(entry, 1))


def _results(found: re.Match[str], line: str, times: int) -> Iterator[Collective]:
    arrays = _ARRAY.findall(found[1])
    if found[3] and found[2] != "all-reduce":
        # A start returns its operands, then its results, then some scalars of its own.
        arrays = [array for array in arrays if array[2]]
        arrays = arrays[len(arrays) // 2 :]
    origin = re.search(r'op_name="([^"]*)"', line)
    for _, bits, dims in arrays:
        sizes = tuple(int(size) for size in dims.split(",") if size)
        size = math.prod(sizes) * int(bits or 8) // 8
        yield Collective(found[2], sizes, size, times, origin[1] if origin else "")
