"""A graph as the placer sees it: units that go to a device whole, and what they cost there."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from meshtrain.language.graph import Graph, Operation
from meshtrain.lowering.segments import static_operations
from meshtrain.planning.cost.trace import Trace
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.hardware.chips import Chip


def fingerprint(graph: Graph) -> str:
    lines = (f"{op.name} {op.kind} {op.outputs}" for op in graph.operations)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Edge:
    """A tensor that one unit makes and others read."""

    source: int
    readers: tuple[int, ...]
    bytes: float
    has_gradient: bool


@dataclasses.dataclass(frozen=True)
class Units:
    """In an order in which they can run. Each array has a row for each unit."""

    operations: Sequence[Sequence[str]]
    kinds: Sequence[str]
    edges: Sequence[Edge]
    seconds: np.ndarray  # Forward, backward and update.
    live_bytes: np.ndarray  # At each moment of the step.

    def __len__(self) -> int:
        return len(self.kinds)

    def assignment(self, devices: Sequence[int]) -> dict[str, int]:
        pairs = zip(self.operations, devices, strict=True)
        return {name: int(device) for names, device in pairs for name in names}


def units_of(workload: Workload, trace: Trace, chip: Chip) -> Units:
    """A unit is an operation on data, with the variables and constants that it is first to read.

    So a variable stays with its slots, its update and its first use.
    """
    operations = [op for op in workload.operations[workload.graph.root] if op.kind != "placeholder"]
    static = static_operations(operations)
    leader: dict[Operation, Operation] = {}
    for operation in reversed(operations):
        readers = [
            leader[op] for y in operation.outputs for op in workload.readers[y] if op in leader
        ]
        follows = operation in static and readers
        leader[operation] = min(readers, key=lambda op: op.index) if follows else operation
    for operation in operations:
        if operation.kind == "read":  # It has its variable's name, and so its device.
            leader[operation] = leader[operation.inputs[0].operation]
    heads = [operation for operation in operations if leader[operation] is operation]
    number = {head: index for index, head in enumerate(heads)}
    unit = {operation: number[leader[operation]] for operation in operations}

    members, edges = collections.defaultdict(list), []
    for operation in operations:
        members[unit[operation]].append(operation.name)
        for y in operation.outputs:
            readers_of = {unit[op] for op in workload.readers[y] if op in unit}
            if later := tuple(sorted(n for n in readers_of if n > unit[operation])):
                edges.append(Edge(unit[operation], later, y.bytes, y in workload.active))

    seconds = np.zeros((len(heads), 3))
    for work, (owner, phase) in zip(trace.work, trace.work_owners, strict=True):
        traffic = sum(size for _, size in work.traffic) / chip.memory_bandwidth
        kernel = max(work.flops / (chip.flops * chip.efficiency), traffic) + chip.kernel_seconds
        seconds[unit.get(owner, 0), phase] += work.place.passes * kernel
    live = np.zeros((len(heads), len(trace.events)))
    for buffer, (start, end) in trace.lives.items():
        if buffer.when in ("always", "each tick") and not buffer.if_split:
            live[unit.get(buffer.owner, 0), start:end] += buffer.bytes
    return Units(
        [members[n] for n in range(len(heads))], [op.kind for op in heads], edges, seconds, live
    )
