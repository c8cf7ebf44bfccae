"""A workload as it will be compiled: its order, its kernels, and what it saves or recomputes.

These are questions about the graph alone. `trace.py` turns the answers into buffers and work.
"""

import functools

from meshtrain.language.errors import check_choice
from meshtrain.language.graph import Operation, Tensor, ancestors
from meshtrain.language.operations.control import Loop, Subgraph
from meshtrain.lowering.kernels.heavy import Footprint, Target
from meshtrain.lowering.remat import REMAT_POLICIES, kept_tensors
from meshtrain.lowering.rules import heavy_operation, lowering_rule
from meshtrain.lowering.unrolling import unrolls
from meshtrain.planning.cost.schedules import SCHEDULES, ScheduleName
from meshtrain.planning.cost.tracing.exchanges import as_it_is_read
from meshtrain.planning.cost.tracing.residuals import Residuals
from meshtrain.planning.cost.tracing.rules import cost_rule
from meshtrain.planning.cost.workload import Workload


class Program:
    """A workload with the kernels that `target` chooses, under one remat policy.

    Attributes:
        order: Each block's operations, in the order in which they run.
        chunks: For the body of each loop over a loss's chunks, how many there are.
        footprints: What each operation says of its own cost. It is empty unless that is heavy.
    """

    def __init__(
        self, workload: Workload, remat: str, schedule: ScheduleName, target: Target
    ) -> None:
        check_choice("remat policy", remat, REMAT_POLICIES)
        check_choice("schedule", schedule, SCHEDULES)
        self.workload = workload
        self.platform = target.platform
        self._remat, self._target = remat, target
        loops = [op for op in workload.graph.operations if isinstance(op, Loop)]
        self.chunks = {op.body: op.dim.size for op in loops if lowering_rule(op).is_chunked}
        self.order = {
            block: SCHEDULES[schedule](operations)
            for block, operations in workload.operations.items()
        }
        self.footprints: dict[Operation, Footprint] = {}
        for operation in workload.graph.operations:
            heavy = heavy_operation(operation, target)
            self.footprints[operation] = heavy.footprint() if heavy else Footprint()

    def residuals(self, operation: Operation) -> Residuals:
        """What the operation's backward pass reads: as its kernel states, or else as JAX finds."""
        stated = self.footprints[operation].residuals
        if stated is not None and self.workload.is_differentiated(operation):
            return Residuals(stated)
        return self.workload.residuals(operation)

    def source(self, x: Tensor) -> Tensor:
        """The array that `x` is an elementwise function of, but for what is broadcast, or `x`."""
        source = self._sources.get(x)
        return x if source is None else source

    @functools.cached_property
    def _sources(self) -> dict[Tensor, Tensor | None]:
        """None is for what is made from no array of its size, as a mask is."""
        sources: dict[Tensor, Tensor | None] = {}
        for operation in self.workload.graph.operations:
            for y in operation.outputs if cost_rule(operation).fuses else ():
                whole = (x for x in operation.inputs if x.shape.size == y.shape.size)
                found = {sources.get(x, x) for x in whole} - {None}
                sources[y] = y if len(found) > 1 else next(iter(found), None)
        return sources

    def is_written(self, operation: Operation, is_again: bool) -> bool:
        """Whether a GPU holds in memory an elementwise result that a TPU would fuse.

        Its products are cuBLAS's and cuDNN's, which cannot compute their operands. And when a gate
        is recomputed, its kernel also writes the activation that its gradient will read.
        """
        if self.platform != "gpu" or cost_rule(operation).rearranges or not operation.inputs:
            return False
        y = operation.outputs[0]
        readers = list(self.workload.readers[y])
        for reader in readers:  # It grows.
            if cost_rule(reader).rearranges:
                readers += self.workload.readers[reader.outputs[0]]
        gates = [
            x for x in readers if [z.shape for z in self.residuals(x).tensors] == [y.shape] * 2
        ]
        is_gate = any(len(set(gate.inputs)) == 2 for gate in gates)
        return (is_again and is_gate) or any(cost_rule(reader).is_product for reader in readers)

    def is_kept(self, x: Tensor) -> bool:
        """Whether a GPU writes it for the backward pass, even if its readers could compute it."""
        return self.platform == "gpu" and x in self._saved_by_loops

    @functools.cached_property
    def _saved_by_loops(self) -> set[Tensor]:
        loops = [op for op in self.workload.graph.operations if isinstance(op, Loop)]
        trained = filter(self.workload.is_differentiated, loops)
        return {x for loop in trained for x in self.saved_each_pass(loop)}

    def is_unrolled_on_gpu(self, subgraph: Subgraph) -> bool:
        if self.platform != "gpu" or not isinstance(subgraph, Loop):
            return False
        return unrolls(subgraph, subgraph.dim.size, self._target, True, self._remat, False)

    def recomputes(self, subgraph: Subgraph) -> bool:
        """Whether its backward pass begins by running some of its forward pass again."""
        return self._kept(subgraph) is not None

    def recomputed(self, subgraph: Subgraph) -> list[Operation]:
        """The operations of its body that run again, if it `recomputes`."""
        kept = self._kept(subgraph)
        assert kept is not None
        wanted = self._read_by_backward_pass(subgraph)
        at_hand = {*kept, *subgraph.body.captures}
        for operation in self.order[subgraph.body]:
            # Loops and kernels save values from inside themselves, for which they must run again.
            if isinstance(operation, Loop) or self.footprints[operation].residuals is not None:
                wanted += operation.outputs
            if self.footprints[operation].always_reruns:
                at_hand -= set(operation.outputs)
        return ancestors(wanted, at_hand)

    def saving_inside(self, loop: Loop) -> list[Operation]:
        """The operations of its body whose inner values a loop stacks for the backward pass."""
        operations, kept = self.order[loop.body], self._kept(loop)
        if kept is None:
            return operations
        attentions = [op for op in operations if lowering_rule(op).attends]
        with_kept_output = [op for op in attentions if op.outputs[0] in kept]
        return [op for op in with_kept_output if not self.footprints[op].always_reruns]

    def saved_each_pass(self, loop: Loop) -> list[Tensor]:
        """The tensors of its body that a loop stacks, pass after pass, for the backward pass."""
        body, kept = loop.body, self._kept(loop)
        state, slices = body.parameters[: loop.carried], body.parameters[loop.carried :]
        saved = set(self._read_by_backward_pass(loop))
        if kept is not None:
            saved |= {x for operation in self.recomputed(loop) for x in operation.inputs}
            saved &= {*kept, *state}
        saved -= {*body.captures, *slices}  # These are in memory already, outside the loop.
        saved &= _varying_tensors(loop)  # JAX moves what is the same in every pass out of the loop.

        in_order = [y for operation in body.operations for y in operation.outputs if y in saved]
        return list(dict.fromkeys(as_it_is_read(y, self.workload.readers[y]) for y in in_order))

    def _kept(self, subgraph: Subgraph) -> frozenset[Tensor] | None:
        """As `kept_tensors`. `recompute_grad` keeps nothing, whatever the policy."""
        if isinstance(subgraph, Loop):
            return kept_tensors(subgraph, self._remat, self.platform)
        return frozenset()

    def _read_by_backward_pass(self, subgraph: Subgraph) -> list[Tensor]:
        """The residuals of all the operations in its body."""
        tensors: list[Tensor] = []
        for operation in self.order[subgraph.body]:
            if isinstance(operation, Subgraph) and self.workload.is_differentiated(operation):
                tensors += operation.inputs
            else:
                tensors += self.residuals(operation).tensors
        return tensors


def _varying_tensors(loop: Loop) -> set[Tensor]:
    """The tensors of its body that differ from one pass to the next."""
    varying = set(loop.body.parameters)
    for operation in loop.body.operations:
        if cost_rule(operation).is_random or not varying.isdisjoint(operation.inputs):
            varying.update(operation.outputs)
    return varying
