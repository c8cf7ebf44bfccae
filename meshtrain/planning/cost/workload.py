"""What is to be planned: a graph, the outputs wanted of it, and what is trained."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from meshtrain.language.graph import Block, Graph, Operation, Tensor, ancestors
from meshtrain.language.operations.control import Subgraph
from meshtrain.language.operations.differentiation import Gradients
from meshtrain.lowering.offload import may_wait_on_host
from meshtrain.planning.cost.tracing.residuals import Residuals, residuals

_FLOAT32_BYTES = 4


class Sampling(NamedTuple):
    """Generation that comes before a step. It takes the whole batch at once."""

    programs: Sequence[tuple["Workload", float]]  # Each, and how often it runs for one step.
    held: Sequence[Tensor]  # What is in memory meanwhile, beside the variables and their slots.


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """One step of a graph, with the facts about it that hold under every plan.

    Args:
        graph: For the whole batch.
        outputs: Computed, and held to the end of the step.
        losses: Differentiated with respect to the variables in `slots`.
        slots: For each trained variable, the bytes of its optimizer state.
        other_graphs: The same model's, for which the layout must be legal too.
        updates_by_layer: Whether the optimizer can take a layer at a time, as offloading needs.
    """

    graph: Graph
    outputs: Sequence[Tensor]
    losses: Sequence[Tensor]
    slots: Mapping[str, float]
    other_graphs: Sequence[Graph] = ()
    updates_by_layer: bool = True
    sampling: Sampling | None = None

    @classmethod
    def of(cls, graph: Graph, outputs: Iterable[Tensor] = (), slots: float = 0) -> "Workload":
        """The step that computes `outputs` and, if there is a loss, trains every variable.

        The losses are the graph's own, what `mt.gradients` is taken of, and any scalar output.

        Args:
            slots: The optimizer state, in float32 copies of each variable: 2 for Adam.
        """
        outputs = list(outputs)
        gradients = [op for op in ancestors(outputs) if isinstance(op, Gradients)]
        # What is made from a gradient is left out. The planner's own backward pass stands for it.
        forward_outputs = [x for x in outputs if set(gradients).isdisjoint(ancestors([x]))]

        losses = [term.total for terms in graph.losses.values() for term in terms]
        losses += [y for operation in gradients for y in operation.ys]
        losses += [x for x in forward_outputs if not x.shape.names and _is_float(x)]
        trained = graph.trainable_variables if losses else []
        slot_bytes = {v.name: _FLOAT32_BYTES * slots * v.shape.size for v in trained}
        return cls(graph, forward_outputs, losses, slot_bytes)

    @functools.cached_property
    def operations(self) -> dict[Block, list[Operation]]:
        """The operations of each block that the step needs. XLA drops the others."""
        needed: dict[Block, list[Operation]] = {}

        def visit(block: Block, results: Sequence[Tensor]) -> None:
            needed[block] = ancestors(results, set(block.captures))
            used = {*results, *(x for operation in needed[block] for x in operation.inputs)}
            for operation in needed[block]:
                if isinstance(operation, Subgraph):
                    visit(operation.body, _needed_results(operation, used))

        visit(self.graph.root, [*self.outputs, *self.losses, *self.graph.assignments.values()])
        return needed

    @functools.cached_property
    def readers(self) -> Mapping[Tensor, list[Operation]]:
        """The operations that read each tensor. It gives an empty list for a tensor with none."""
        readers = collections.defaultdict(list)
        for operations in self.operations.values():
            for operation in operations:
                for x in dict.fromkeys(operation.inputs):
                    readers[x].append(operation)
        return readers

    @functools.cached_property
    def active(self) -> set[Tensor]:
        """The tensors on a path from a trained variable to a loss, which have gradients."""
        # First go forward from the variables, and then back from the losses through what was found.
        dependents = {self.graph.variables[name].value for name in self.slots}
        self._add_dependents(self.graph.root, dependents)

        active: set[Tensor] = set()
        to_visit = list(self.losses)
        while to_visit:
            x = to_visit.pop()
            if x in active or x not in dependents:
                continue
            active.add(x)
            operation = x.operation
            to_visit += operation.inputs
            if isinstance(operation, Subgraph):
                to_visit += _needed_results(operation, {x})
        return active

    @functools.cached_property
    def offloadable_slots(self) -> dict[str, float]:
        """For each variable whose optimizer state can wait on the host, its bytes for one layer.

        State with less than two bytes for each weight is factored, and stays on the device.
        """
        if not self.updates_by_layer:
            return {}
        pieces = {}
        for name, slot_bytes in self.slots.items():
            variable = self.graph.variables[name]
            if may_wait_on_host(variable.layer_shape) and slot_bytes >= 2 * variable.shape.size:
                pieces[name] = slot_bytes / variable.stack.size
        return pieces

    def is_differentiated(self, operation: Operation) -> bool:
        """Whether the backward pass goes through the operation."""
        return not self.active.isdisjoint(operation.outputs)

    def backward_flops(self, operation: Operation) -> float:
        """Each input that needs no gradient, as a frozen weight does not, saves one product."""
        passes = min(2, sum(x in self.active for x in operation.inputs))
        return min(operation.backward_flops, passes * operation.flops)

    @functools.cache  # noqa: B019  (A workload lives for one search.)
    def residuals(self, operation: Operation) -> Residuals:
        """What JAX keeps of the operation's function, for the backward pass."""
        if not self.is_differentiated(operation):
            return Residuals()
        return residuals(operation, self.active)

    def _add_dependents(self, block: Block, dependents: set[Tensor]) -> None:
        """Adds the tensors of `block` that depend differentiably on those in `dependents`."""
        for operation in self.operations[block]:
            if not operation.has_gradient or dependents.isdisjoint(operation.inputs):
                continue
            outputs = list(operation.outputs)
            if isinstance(operation, Subgraph):
                body = operation.body
                for index, parameter in enumerate(body.parameters):
                    # A loop's state may come to depend on them in a later pass.
                    is_state = index < operation.carried
                    if _is_float(parameter) and (is_state or operation.inputs[index] in dependents):
                        dependents.add(parameter)
                self._add_dependents(body, dependents)
                results_and_outputs = zip(body.results, outputs, strict=True)
                outputs = [y for result, y in results_and_outputs if result in dependents]
            dependents.update(y for y in outputs if _is_float(y))


def _needed_results(operation: Subgraph, wanted_outputs: set[Tensor]) -> list[Tensor]:
    """The results of the body that these outputs need: their own, and all of a loop's state."""
    results_and_outputs = zip(operation.body.results, operation.outputs, strict=True)
    return [
        result
        for index, (result, output) in enumerate(results_and_outputs)
        if index < operation.carried or output in wanted_outputs
    ]


def _is_float(x: Tensor) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))
