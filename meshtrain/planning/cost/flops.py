"""The arithmetic of a training step, counted from the graph."""

from meshtrain.language.graph import Block, Graph
from meshtrain.language.operations.control import Subgraph
from meshtrain.planning.cost.parts import LoopNest
from meshtrain.planning.cost.tracing.memory import nest_of_body
from meshtrain.planning.cost.tracing.rules import cost_rule
from meshtrain.planning.cost.workload import Workload


def training_flops(graph: Graph) -> float:
    """Counts the FLOPs of the products in one forward and one backward pass, as MFU does.

    What a remat policy computes twice counts once. A frozen weight has no gradient to count.
    """
    return _block_flops(graph.root, Workload.of(graph))


def _block_flops(block: Block, workload: Workload) -> float:
    total = 0.0
    for operation in block.operations:
        if isinstance(operation, Subgraph):
            passes = nest_of_body(operation, LoopNest()).passes
            total += passes * sum(_block_flops(x, workload) for x in operation.subgraphs)
        if cost_rule(operation).is_product:
            trains_all = not any(x.is_frozen for x in workload.graph.all_variables)
            backward = (
                operation.backward_flops if trains_all else workload.backward_flops(operation)
            )
            total += operation.flops + backward
    return total
