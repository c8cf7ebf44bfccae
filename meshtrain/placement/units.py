"""A graph as the placer sees it: units that go to a device whole, and what they cost there."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from meshtrain.language.graph import Graph, Operation
from meshtrain.lowering.rules import lowering_rule
from meshtrain.lowering.segments import static_operations
from meshtrain.planning.cost.tracing.trace import Trace
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.hardware.chips import Chip

# The phases of a step, numbered as the planner's trace numbers them.
PHASES = FORWARD, BACKWARD, UPDATE = 0, 1, 2


def fingerprint(graph: Graph) -> str:
    """A short hash of the inputs and variables, which ties a placement to its model and batch.

    It leaves out the operations, which a later release may build in another way.
    """
    variables = [f"{x.name} {x.shape} {x.dtype.activation}" for x in graph.all_variables]
    lines = [*variables, *map(repr, graph.placeholders.values())]
    return f"model-{hashlib.sha256('/'.join(lines).encode()).hexdigest()[:16]}"


@dataclasses.dataclass(frozen=True)
class Edge:
    """A tensor that one unit makes and others read."""

    source: int
    readers: tuple[int, ...]
    bytes: float
    has_gradient: bool


@dataclasses.dataclass(frozen=True)
class Units:
    """The units of a graph, numbered in an order in which they can run.

    A unit is an operation on data, with the variables and constants that it is first to read. So a
    variable stays with its optimizer state, its update and its first use.
    """

    operations: Sequence[Sequence[str]]  # For each unit, the names of its operations.
    kinds: Sequence[str]  # For each unit, the kind of its leading operation.
    edges: Sequence[Edge]
    seconds: np.ndarray  # [units, phases]
    live_bytes: np.ndarray  # [units, moments]: what each holds at each event of the step.

    def __len__(self) -> int:
        return len(self.kinds)

    @functools.cached_property
    def incoming_edges(self) -> list[list[Edge]]:
        """For each unit, the edges that it reads."""
        incoming: list[list[Edge]] = [[] for _ in range(len(self))]
        for edge in self.edges:
            for reader in edge.readers:
                incoming[reader].append(edge)
        return incoming

    def assignment(self, devices: Sequence[int]) -> dict[str, int]:
        """From a device for each unit, to a device for each operation's name."""
        pairs = zip(self.operations, devices, strict=True)
        return {name: int(device) for names, device in pairs for name in names}


def units_of(workload: Workload, trace: Trace, chip: Chip) -> Units:
    """Groups a workload's operations into units, and costs them from the planner's trace."""
    operations = [
        op for op in workload.operations[workload.graph.root] if not lowering_rule(op).is_input
    ]
    leader_of = _leaders(operations, workload)
    leaders = [operation for operation in operations if leader_of[operation] is operation]
    number_of = {leader: number for number, leader in enumerate(leaders)}
    unit_of = {operation: number_of[leader_of[operation]] for operation in operations}

    names: list[list[str]] = [[] for _ in leaders]
    for operation in operations:
        names[unit_of[operation]].append(operation.name)
    return Units(
        operations=names,
        kinds=[leader.kind for leader in leaders],
        edges=_edges(unit_of, workload),
        seconds=_seconds(unit_of, len(leaders), trace, chip),
        live_bytes=_live_bytes(unit_of, len(leaders), trace),
    )


def _leaders(operations: Sequence[Operation], workload: Workload) -> dict[Operation, Operation]:
    """For each operation, the one that leads its unit. An operation on data leads its own."""
    static = static_operations(operations)
    leader_of: dict[Operation, Operation] = {}
    for operation in reversed(operations):
        readers = [reader for y in operation.outputs for reader in workload.readers[y]]
        readers_leaders = [leader_of[reader] for reader in readers if reader in leader_of]
        if operation in static and readers_leaders:
            leader_of[operation] = min(readers_leaders, key=lambda leader: leader.index)
        else:
            leader_of[operation] = operation
    for operation in operations:
        if lowering_rule(
            operation
        ).reads_variable:  # It has its variable's name, and so its device.
            leader_of[operation] = leader_of[operation.inputs[0].operation]
    return leader_of


def _edges(unit_of: Mapping[Operation, int], workload: Workload) -> list[Edge]:
    """An edge for each tensor that a later unit reads."""
    edges = []
    for operation, source in unit_of.items():
        for y in operation.outputs:
            readers = {unit_of[reader] for reader in workload.readers[y] if reader in unit_of}
            later_readers = tuple(sorted(reader for reader in readers if reader > source))
            if later_readers:
                edges.append(Edge(source, later_readers, y.bytes, y in workload.active))
    return edges


def _seconds(
    unit_of: Mapping[Operation, int], unit_count: int, trace: Trace, chip: Chip
) -> np.ndarray:
    """`[units, phases]`. A kernel takes as long as its arithmetic or its memory traffic."""
    seconds = np.zeros((unit_count, len(PHASES)))
    for work, (operation, phase) in zip(trace.work, trace.work_owners, strict=True):
        compute_seconds = work.flops / chip.product_rate(work.attends)
        memory_seconds = sum(size for _, size in work.traffic) / chip.memory_rate
        kernel_seconds = max(compute_seconds, memory_seconds) + chip.kernel_seconds
        seconds[unit_of.get(operation, 0), phase] += work.loops.passes * kernel_seconds
    return seconds


def _live_bytes(unit_of: Mapping[Operation, int], unit_count: int, trace: Trace) -> np.ndarray:
    """`[units, moments]`. A buffer of no unit, such as an input, is counted with the first."""
    live_bytes = np.zeros((unit_count, len(trace.events)))
    for buffer, (start, end) in trace.lives.items():
        # The other buffers are there only if something is split, or gradients are accumulated.
        if buffer.when in ("always", "each tick") and not buffer.if_split:
            live_bytes[unit_of.get(buffer.owner, 0), start:end] += buffer.bytes
    return live_bytes
