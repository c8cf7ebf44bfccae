"""What is to be planned: a graph, the outputs wanted of it, and what is trained."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp

from meshtrain.language.graph import Block, Graph, Operation, ancestors
from meshtrain.language.operations.control import Subgraph
from meshtrain.language.operations.differentiation import Gradients
from meshtrain.language.tensor import Tensor
from meshtrain.planning.cost.residuals import Residuals, residuals


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """The graph is of the whole batch.

    Args:
        outputs: Computed, and held to the end of the step.
        losses: Differentiated with respect to the variables in `slots`.
        slots: For each trained variable, its optimizer's bytes.
        other_graphs: The same model's, for which the layout must be legal too.
    """

    graph: Graph
    outputs: Sequence[Tensor]
    losses: Sequence[Tensor]
    slots: Mapping[str, float]
    other_graphs: Sequence[Graph] = ()

    @classmethod
    def of(cls, graph: Graph, outputs: Iterable[Tensor] = (), slots: float = 0) -> "Workload":
        """The losses are the graph's, what `mt.gradients` is taken of, and any scalar output.

        Each trained variable has `slots` times its own float32 bytes of optimizer state.
        """
        outputs = list(outputs)
        taken = [op for op in ancestors(outputs) if isinstance(op, Gradients)]
        plain = [x for x in outputs if not set(taken) & set(ancestors([x]))]
        losses = [term.total for terms in graph.losses.values() for term in terms]
        losses += [y for operation in taken for y in operation.ys]
        losses += [x for x in plain if not x.shape.names and jnp.issubdtype(x.dtype, jnp.floating)]
        trained = graph.trainable_variables if losses else []
        return cls(graph, plain, losses, {v.name: 4 * slots * v.shape.size for v in trained})

    @functools.cached_property
    def operations(self) -> dict[Block, list[Operation]]:
        """Those of each block that the step needs."""
        found: dict[Block, list[Operation]] = {}

        def visit(block: Block, results: Sequence[Tensor]) -> None:
            found[block] = ancestors(results, set(block.captures))
            used = {*results, *(x for operation in found[block] for x in operation.inputs)}
            for operation in found[block]:
                if isinstance(operation, Subgraph):
                    carried = operation.carried
                    pairs = enumerate(zip(operation.body.results, operation.outputs, strict=True))
                    visit(operation.body, [x for i, (x, y) in pairs if i < carried or y in used])

        visit(self.graph.root, [*self.outputs, *self.losses, *self.graph.assignments.values()])
        return found

    @functools.cached_property
    def readers(self) -> Mapping[Tensor, list[Operation]]:
        readers = collections.defaultdict(list)
        for operation in (op for block in self.operations.values() for op in block):
            for x in dict.fromkeys(operation.inputs):
                readers[x].append(operation)
        return readers

    @functools.cached_property
    def active(self) -> set[Tensor]:
        """The tensors on a path from a trained variable to a loss, which have gradients."""
        varying = {self.graph.variables[name].value for name in self.slots}
        self._spread(self.graph.root, varying)
        found: set[Tensor] = set()
        frontier = list(self.losses)
        while frontier:
            x = frontier.pop()
            if x in varying and x not in found:
                found.add(x)
                frontier += x.operation.inputs
                if isinstance(x.operation, Subgraph):
                    carried = x.operation.carried
                    results = x.operation.body.results
                    frontier += [*results[:carried], results[x.operation.outputs.index(x)]]
        return found

    @functools.cache  # noqa: B019  (A workload lives for one search.)
    def residuals(self, operation: Operation) -> Residuals:
        is_differentiated = not self.active.isdisjoint(operation.outputs)
        return residuals(operation, self.active) if is_differentiated else Residuals()

    def _spread(self, block: Block, varying: set[Tensor]) -> None:
        for operation in self.operations[block]:
            if not operation.has_gradient or varying.isdisjoint(operation.inputs):
                continue
            outputs = list(operation.outputs)
            if isinstance(operation, Subgraph):
                body, carried = operation.body, operation.carried
                pairs = enumerate(zip(body.parameters, operation.inputs, strict=False))
                varying.update(_floats(p for i, (p, x) in pairs if i < carried or x in varying))
                self._spread(body, varying)
                outputs = [y for x, y in zip(body.results, outputs, strict=True) if x in varying]
            varying.update(_floats(outputs))


def _floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [x for x in tensors if jnp.issubdtype(x.dtype, jnp.floating)]
