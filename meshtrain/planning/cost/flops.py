"""The arithmetic of a training step, counted from the graph."""

from collections.abc import Callable

from meshtrain.language.graph import Block, Graph, Operation
from meshtrain.language.operations.control import Subgraph
from meshtrain.planning.cost.parts import LoopNest
from meshtrain.planning.cost.tracing.memory import nest_of_body
from meshtrain.planning.cost.tracing.rules import cost_rule
from meshtrain.planning.cost.workload import Workload


def training_flops(graph: Graph) -> float:
    """Counts the FLOPs of the products in one forward and one backward pass, as MFU does.

    What a remat policy computes twice counts once. A frozen weight has no gradient to count.
    """
    if any(variable.is_frozen for variable in graph.all_variables):
        return _block_flops(graph.root, Workload.of(graph).backward_flops)
    return _block_flops(graph.root, lambda operation: operation.backward_flops)


def _block_flops(block: Block, backward_flops: Callable[[Operation], float]) -> float:
    total = 0.0
    for operation in block.operations:
        if isinstance(operation, Subgraph):
            passes = nest_of_body(operation, LoopNest()).passes
            total += passes * sum(_block_flops(x, backward_flops) for x in operation.subgraphs)
        if cost_rule(operation).is_product:
            total += operation.flops + backward_flops(operation)
    return total
