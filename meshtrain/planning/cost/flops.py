"""The arithmetic of a training step, counted from the graph."""

from meshtrain.language.graph import Block, Graph
from meshtrain.language.operations.control import Loop
from meshtrain.planning.cost.tracing.rules import cost_rule


def training_flops(graph: Graph) -> float:
    """Counts the FLOPs of the products in one forward and one backward pass, as MFU does.

    What a remat policy computes twice counts once.
    """
    return _block_flops(graph.root)


def _block_flops(block: Block) -> float:
    total = 0.0
    for operation in block.operations:
        passes = operation.dim.size if isinstance(operation, Loop) else 1
        total += passes * sum(_block_flops(subgraph) for subgraph in operation.subgraphs)
        if cost_rule(operation).is_product:
            total += operation.flops + operation.backward_flops
    return total
