"""Lists the communication in a compiled program, by reading its HLO text.

The text is a list of computations, each with an instruction on a line:

    %body (x: f32[4,8]) -> f32[4,8] {
      ROOT %sum = f32[4,8]{1,0} all-reduce(%x), to_apply=%add, metadata={op_name="dense/einsum"}
    }
    ENTRY %main (x: f32[4,8]) -> f32[4,8] {
      %loop = f32[4,8]{1,0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"3"}}
    }

The walk starts at the entry and follows each call. Here it finds one all-reduce that runs 3 times.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%?(?P<name>[\w.-]+) \(.*\{$")
_COLLECTIVE = re.compile(rf"= (?P<result>.*?) (?:ragged-)?(?P<kind>{_KINDS})(?P<start>-start)?\(")
_ARRAY = re.compile(r"[a-z]+(?P<bits>\d*)\w*\[(?P<sizes>[\d,]*)\]")  # Such as bf16[8,128].
# One name, or several in braces, as for a conditional's branches.
_CALLEES = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(\{.*?\}|%?[\w.-]+)")
_NAME = re.compile(r"[\w.-]+")
_TRIP_COUNT = re.compile(r'known_trip_count"?:\{"?n"?:"(\d+)')
_OP_NAME = re.compile(r'op_name="([^"]*)"')
# These may name the computation that their `async-start` has already called.
_ASYNC_SEQUEL = re.compile(r" async-(update|done)\(")


class Collective(NamedTuple):
    """One array that a collective gives. Its sizes and bytes are those on one device."""

    kind: str
    sizes: tuple[int, ...]
    bytes: int
    times: int  # How often it runs, where loops of known length surround it.
    origin: str  # The scope of the JAX operation that needs it.


def collectives(compiled: jax.stages.Compiled) -> list[Collective]:
    """An entry for each array of each collective, whether it is synchronous or not."""
    entry, computations = _computations(compiled.as_text() or "")

    def walk(computation: str, times: int) -> Iterator[Collective]:
        for line in computations.get(computation, ()):
            yield from _collectives_on(line, times)
            trip_count = _TRIP_COUNT.search(line)
            callee_times = times * int(trip_count[1]) if trip_count else times
            for callee in _callees(line):
                yield from walk(callee, callee_times)

    return list(walk(entry, 1))


def _computations(text: str) -> tuple[str, dict[str, list[str]]]:
    """The name of the entry computation, and the lines of each computation."""
    entry = ""
    computations: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            lines = computations[header["name"]] = []
            if header["entry"]:
                entry = header["name"]
        else:
            lines.append(line)
    return entry, computations


def _callees(line: str) -> list[str]:
    """The names of the computations that an instruction runs."""
    if _ASYNC_SEQUEL.search(line):
        return []
    return [name for names in _CALLEES.findall(line) for name in _NAME.findall(names)]


def _collectives_on(line: str, times: int) -> Iterator[Collective]:
    """An entry for each array of the instruction's result, if it is a collective."""
    instruction = _COLLECTIVE.search(line)
    if not instruction:
        return
    arrays = list(_ARRAY.finditer(instruction["result"]))
    if instruction["start"] and instruction["kind"] != "all-reduce":
        # A start returns its operands, then its results, then some scalars of its own.
        operands_and_results = [array for array in arrays if array["sizes"]]
        arrays = operands_and_results[len(operands_and_results) // 2 :]
    op_name = _OP_NAME.search(line)
    origin = op_name[1] if op_name else ""
    for array in arrays:
        sizes = tuple(int(size) for size in array["sizes"].split(",") if size)
        bits = int(array["bits"] or 8)  # The type `pred` has no number, and takes a byte.
        yield Collective(instruction["kind"], sizes, math.prod(sizes) * bits // 8, times, origin)
