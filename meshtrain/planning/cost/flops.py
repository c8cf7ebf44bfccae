"""The arithmetic of a training step, counted from the graph."""

from meshtrain.language.graph import Block, Graph
from meshtrain.language.operations.control import Loop

PRODUCTS = ("contraction", "convolution", "attention", "custom")


def training_flops(graph: Graph) -> float:
    """The products of one forward and one backward pass. What is computed twice counts once."""
    return _flops(graph.root)


def _flops(block: Block) -> float:
    total = 0.0
    for operation in block.operations:
        passes = operation.dim.size if isinstance(operation, Loop) else 1
        total += passes * sum(map(_flops, operation.subgraphs))
        if operation.kind in PRODUCTS:
            total += operation.flops + operation.backward_flops
    return total
