"""Walks a training step as XLA would run it, and lists its buffers, its work and its exchanges.

No layout is known yet, so everything is listed with its dimensions. Take two operations in float32:

    y = einsum([x, w], [batch, hidden])         x: [batch=8, d=4]    w: [d=4, hidden=16], trained
    loss = reduce_sum(y)

Buffers. Each event needs some (#), and a buffer lives from its first event to its last (-). The
peak memory is the largest sum of a column. A prime marks a gradient.

                    bytes   start   w   einsum   sum   sum'   einsum'   w'   update
    w                 256     #     #     -       -     -       -       -      #
    x                 128     #     -     #       -     -       #       -      #
    w, gathered *     256           #     #
    y                 512                 #       #
    loss                4                         #     -       -       -      #
    loss'               4                               #
    y'                512                               #       #
    w', gathered *    256                                       #       #
    w'                256                                               #      #

    * Only if the storage layout splits w, as FSDP does. The optimizer state, and the sum of w' over
      microbatches, are left out here. They live as long as w.

Work. Only products have FLOPs. A backward pass has one for each input that needs a gradient.

                ranges over         FLOPs   bytes read and written
    einsum      batch, d, hidden     1024   128 + 256 + 512
    sum         batch, hidden           0   512 + 4
    sum'        batch, hidden           0   2 * 512 + 4
    einsum'     batch, d, hidden     1024   2 * (128 + 256 + 512)
    update      d, hidden               0   4 * 256, and twice the optimizer state

Exchanges. Each is free unless the layout gives it cause.

    move w         256 bytes    an all-gather, if the storage layout splits w
    reduce y       512          an all-reduce, if d is split
    reduce loss      4          an all-reduce, if batch or hidden is split
    move w'        256          back to the storage layout, for which a slice is enough
    reduce w'      256          an all-reduce if batch is split; with FSDP, a reduce-scatter

The walk goes forward through the graph, then backward, and ends with the optimizer's update. A
loop's body is walked once in each direction, and what it lists carries the number of passes. Under
a remat policy, the body's backward pass begins with the forward operations that run again.

`program.py` says what is saved and what is recomputed, `memory.py` makes the buffers, `work.py` the
work, and `exchanges.py` the exchanges.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from meshtrain.language.graph import Operation
from meshtrain.language.operations.control import Loop, Subgraph
from meshtrain.lowering.chunked_loss import has_known_gradient
from meshtrain.lowering.kernels.heavy import Target
from meshtrain.planning.cost.parts import Buffer, Event, Exchange, LoopNest, Work
from meshtrain.planning.cost.schedules import ScheduleName
from meshtrain.planning.cost.tracing.exchanges import (
    backward_exchanges,
    forward_exchanges,
    neighbour_exchanges,
    pipeline_exchanges,
)
from meshtrain.planning.cost.tracing.memory import Memory, nest_of_body
from meshtrain.planning.cost.tracing.program import Program
from meshtrain.planning.cost.tracing.rules import cost_rule
from meshtrain.planning.cost.tracing.work import Pass, work_of, work_of_view
from meshtrain.planning.cost.workload import Workload

FORWARD, BACKWARD, UPDATE = range(3)  # The phases of a step.

_NO_LOOPS = LoopNest()
_BROADCAST_SHARE = 1 / 4  # A source with at most this share of the output's entries is broadcast.


class Trace:
    """The events, work and exchanges of one step under one remat policy.

    It serves every layout that has the same kernels as that of `target`.

    Attributes:
        events: The moments of the step, in order, each with the buffers that it needs.
        work_owners: For each item of `work`, its outermost operation and its phase.
    """

    def __init__(
        self, workload: Workload, remat: str, schedule: ScheduleName, target: Target
    ) -> None:
        self.events: list[Event] = []
        self.work: list[Work] = []
        self.work_owners: list[tuple[Operation, int]] = []
        self.exchanges: list[Exchange] = []

        self._workload = workload
        self._program = Program(workload, remat, schedule, target)
        self._memory = Memory(self._program)
        self._phase = FORWARD
        self._unfused: set[Operation] = set()  # Those that do work, and write their outputs.
        self._saved: dict[Operation, list[Buffer]] = {}  # What each holds until its backward pass.
        self._walk_step()

    @functools.cached_property
    def lives(self) -> dict[Buffer, tuple[int, int]]:
        """For each buffer, the index of the first event that needs it, and one past the last."""
        first: dict[Buffer, int] = {}
        last: dict[Buffer, int] = {}
        for index, event in enumerate(self.events):
            for buffer in event.buffers:
                first.setdefault(buffer, index)
                last[buffer] = index
        return {buffer: (first[buffer], last[buffer] + 1) for buffer in first}

    def _walk_step(self) -> None:
        memory, graph = self._memory, self._workload.graph
        resident = [memory.allocate(v.value, _NO_LOOPS, "variables") for v in graph.all_variables]
        for x in graph.placeholders.values():
            resident.append(memory.allocate(x, _NO_LOOPS, "activations"))
        trained = memory.buffers_of(graph.variables[name].value for name in self._workload.slots)
        for name, variable in zip(self._workload.slots, trained, strict=True):
            resident += self._add_optimizer(name, variable)
        if sampling := self._workload.sampling:
            held = [memory.allocate(x, _NO_LOOPS) for x in sampling.held]
            for buffer in held:
                buffer.when = "unsplit"
            self._add_event("sampling", [*held, *(x for x in resident if x.when == "always")])
        self._add_event("start", resident)

        operations = self._program.order[graph.root]
        for operation in operations:
            memory.owner = operation
            self._forward([operation], _NO_LOOPS)
        self._phase = BACKWARD
        for operation in reversed(operations):
            memory.owner = operation
            self._backward([operation], _NO_LOOPS)

        gradients = [memory.gradient(variable) for variable in trained]
        outputs = memory.buffers_of(self._workload.outputs)
        self._add_event("update", [*resident, *gradients, *outputs, *memory.padded_tables()])

    def _add_optimizer(self, name: str, variable: Buffer) -> list[Buffer]:
        """Adds the work of one variable's update. Returns its optimizer state and gradient sum."""
        slot_bytes = self._workload.slots[name]
        # The variable, its gradient and its optimizer state are each taken to be moved twice.
        traffic = ((variable.extent, 4 * variable.bytes + 2 * slot_bytes),)
        self.work.append(Work(LoopNest(once=True), variable.extent, 0, traffic))
        self.work_owners.append((variable.owner, UPDATE))
        slots = dataclasses.replace(variable, kind="slots", bytes=slot_bytes)
        pieces = self._workload.offloadable_slots
        if name in pieces:
            slots.offload = "optimizer"
            # The pieces come to the device in turn, so it needs room for the largest.
            if name == max(pieces, key=lambda other: pieces[other]):
                slots.in_transit = pieces[name] / slot_bytes
        return [
            slots,
            dataclasses.replace(variable, kind="gradients", when="accumulating"),
        ]

    # The forward pass.

    def _forward(self, operations: Sequence[Operation], nest: LoopNest) -> None:
        for operation in operations:
            if isinstance(operation, Subgraph):
                self._forward_subgraph(operation, nest)
            elif not cost_rule(operation).is_given:
                self._forward_operation(operation, nest)

    def _forward_operation(self, operation: Operation, nest: LoopNest) -> None:
        memory, rule = self._memory, cost_rule(operation)
        inputs, y = memory.buffers_of(operation.inputs), operation.outputs[0]
        large_inputs = [b for b in inputs if b.entries > _BROADCAST_SHARE * y.shape.size]
        is_again = self._phase == BACKWARD
        which: Pass = "again" if is_again else "forward"
        if rule.reads_variable:
            memory.allocate(y, nest).when = "gathered"
        elif (
            rule.fuses
            and len(large_inputs) <= 1
            and not self._program.is_written(operation, is_again)
        ):
            for output in operation.outputs:
                memory.make_view(output, inputs)
            self._add_work(work_of_view(operation, nest, which, self._program))
        else:
            for output in operation.outputs:
                memory.allocate(output, nest, _kind_of_output(nest))
            self._unfused.update(() if is_again else [operation])
            self._add_work(work_of(operation, nest, which, self._program, memory))

        saved = [] if rule.fuses else memory.saved_inside(operation, nest)
        halos = self._program.footprints[operation].halos
        if halos and operation.inputs[0].operation not in self._unfused:
            saved.append(memory.unfused_copy(operation.inputs[0], nest, [h.dim for h in halos]))
        self._saved[operation] = saved

        outputs, scratch = memory.buffers_of(operation.outputs), memory.scratch(operation, nest)
        self._add_event(operation.name, [*inputs, *outputs, *saved, *scratch])
        readers = self._workload.readers[y]
        self.exchanges += forward_exchanges(operation, self._hoisted(operation, nest), readers)
        self.exchanges += neighbour_exchanges(operation, nest, self._program.footprints[operation])

    def _forward_subgraph(self, subgraph: Subgraph, nest: LoopNest) -> None:
        memory, body, body_nest = self._memory, subgraph.body, nest_of_body(subgraph, nest)
        saved = [*memory.saved_inside(subgraph, nest), *memory.hoisted_weights(subgraph, nest)]
        self._saved[subgraph] = saved

        held = [*memory.buffers_of(subgraph.inputs), *saved]  # For as long as the body runs.
        for y in subgraph.outputs:
            if self._workload.readers[y] or y in self._workload.outputs:
                held.append(memory.allocate(y, nest, _kind_of_output(nest)))
            else:
                memory.make_view(y, ())  # XLA drops an output that nothing reads.

        self._bind_parameters(subgraph, body_nest)
        self._add_event(subgraph.name, held)
        self._forward(self._program.order[body], body_nest)
        self._add_event(f"end of {subgraph.name}", [*held, *memory.buffers_of(body.results)])
        self._add_pipeline_exchanges(subgraph, body_nest)

    def _bind_parameters(self, subgraph: Subgraph, body_nest: LoopNest) -> None:
        """A loop's state has buffers of its own. Other parameters are views of what is outside."""
        for index, parameter in enumerate(subgraph.body.parameters):
            if index < subgraph.carried:
                self._memory.allocate(parameter, body_nest)
            else:
                self._memory.make_view(parameter, self._memory.buffers_of([subgraph.inputs[index]]))

    # The backward pass.

    def _backward(
        self, operations: Sequence[Operation], nest: LoopNest, residuals_are_stacked: bool = False
    ) -> None:
        """With `residuals_are_stacked`, the enclosing loop already holds what gradients read."""
        for operation in reversed(operations):
            if not self._workload.is_differentiated(operation):
                continue
            if isinstance(operation, Subgraph):
                self._backward_subgraph(operation, nest)
            elif operation.inputs:
                self._backward_operation(operation, nest, residuals_are_stacked)

    def _backward_operation(
        self, operation: Operation, nest: LoopNest, residuals_are_stacked: bool
    ) -> None:
        memory, workload = self._memory, self._workload
        needed = memory.gradients_of([*operation.inputs, *operation.outputs])
        if not residuals_are_stacked:
            needed += memory.buffers_of(self._program.residuals(operation).tensors)
            needed += self._saved[operation]
        needed += memory.scratch(operation, nest)
        self._add_event(f"gradient of {operation.name}", needed)
        if operation in self._unfused and not operation.is_sum:
            self._add_work(work_of(operation, nest, "backward", self._program, memory))
        elif cost_rule(operation).fuses:
            self._add_work(work_of_view(operation, nest, "backward", self._program))

        y = operation.outputs[0]
        readers = [reader for reader in workload.readers[y] if workload.is_differentiated(reader)]
        merges_sums = self._program.platform != "cpu"  # Only the accelerators' compilers do.
        hoisted = self._hoisted(operation, nest)
        self.exchanges += backward_exchanges(operation, hoisted, readers, merges_sums)
        self.exchanges += neighbour_exchanges(operation, nest, self._program.footprints[operation])

    def _backward_subgraph(self, subgraph: Subgraph, nest: LoopNest) -> None:
        memory, body_nest = self._memory, nest_of_body(subgraph, nest)
        # Its first inputs and outputs are the state, which each pass replaces. The others stay.
        other_inputs = subgraph.inputs[subgraph.carried :]
        other_outputs = subgraph.outputs[subgraph.carried :]
        held = [*self._saved[subgraph], *memory.buffers_of(other_inputs)]
        held += memory.gradients_of([*subgraph.inputs, *other_outputs])
        if self._program.is_unrolled_on_gpu(subgraph):
            held += memory.frozen_slices(subgraph, nest)
        incoming = memory.gradients_of(subgraph.outputs)
        self._add_event(f"gradient of {subgraph.name}", [*held, *incoming])

        recomputes = self._program.recomputes(subgraph)
        if recomputes:
            self._recompute(subgraph, body_nest)
        operations = self._program.order[subgraph.body]
        self._backward(operations, body_nest, residuals_are_stacked=not recomputes)
        self._add_event(f"end of the gradient of {subgraph.name}", held)
        self._add_pipeline_exchanges(subgraph, body_nest)

    def _recompute(self, subgraph: Subgraph, body_nest: LoopNest) -> None:
        """Walks again the part of the body's forward pass whose results were not kept."""
        self._bind_parameters(subgraph, body_nest)
        operations = self._program.order[subgraph.body]
        recomputed = set(self._program.recomputed(subgraph))
        for operation in operations:
            if operation not in recomputed and not cost_rule(operation).is_given:
                # New buffers stand for what was kept, so that those of the first run can be freed.
                self._saved[operation] = []
                for y in operation.outputs:
                    self._memory.allocate(y, body_nest)
        if isinstance(subgraph, Loop) and has_known_gradient(subgraph):
            # A chunk's two passes run together. That takes the same memory, and no more time.
            body_nest = body_nest._replace(passes=0)
        self._forward([op for op in operations if op in recomputed], body_nest)

    def _hoisted(self, operation: Operation, nest: LoopNest) -> LoopNest:
        """The loops around an operation's exchanges. A loss's chunks share one read of a weight."""
        is_shared = cost_rule(operation).reads_variable
        chunks = self._program.chunks.get(operation.block, 1) if is_shared else 1
        return nest._replace(passes=nest.passes / chunks)

    # The lists.

    def _add_event(self, name: str, buffers: Iterable[Buffer]) -> None:
        self.events.append(Event(name, tuple(buffers)))

    def _add_work(self, kernels: Iterable[Work]) -> None:
        assert self._memory.owner
        for kernel in kernels:
            self.work.append(kernel)
            self.work_owners.append((self._memory.owner, self._phase))

    def _add_pipeline_exchanges(self, subgraph: Subgraph, body_nest: LoopNest) -> None:
        if isinstance(subgraph, Loop) and subgraph.body.stack is not None:  # It is a `repeat`.
            self.exchanges += pipeline_exchanges(subgraph, body_nest)


def _kind_of_output(nest: LoopNest) -> str:
    """Within a loop, an output lasts for one pass. What the loop saves of it is another buffer."""
    return "activations" if nest == _NO_LOOPS else "temporaries"
