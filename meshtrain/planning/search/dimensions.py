"""Which of a graph's dimensions a layout may split, and which may not share a mesh axis."""

import collections
import math
from collections.abc import Sequence

from meshtrain.language.errors import refuse, suggest
from meshtrain.language.graph import Graph, Operation
from meshtrain.language.operations.control import Loop
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.planning.cost.layout_arrays import DimensionBits
from meshtrain.planning.cost.tracing.exchanges import span_of
from meshtrain.planning.cost.workload import Workload

_MAX_DIMENSIONS = 62  # Each is a bit of an int64. Any others, the lightest, stay whole.


class Dimensions:
    """The dimensions of a workload, each as a bit. The heaviest has the lowest bit.

    A dimension's weight is the bytes of all the tensors that have it.

    Args:
        in_rules: The dimensions that the user's rules name. They get a bit in any case.

    Attributes:
        bits: From names to bits, and back.
        splittable: The bits of the dimensions that the search may split.
        storable: Those of them that a variable has, for storage rules.
        sizes: For each bit, the number that the count of its shards must divide.
        conflicts: For each bit, a mask of the dimensions that may not be on the same mesh axis.
        stack_mask: The dimensions of loops. Splitting one makes a pipeline.
        batch_mask: The batch dimensions.
        batch_size: The number that the count of microbatches must divide; 0 with no batch.
    """

    def __init__(self, workload: Workload, in_rules: Sequence[str]) -> None:
        graph = workload.graph
        weights, sizes = _weights_and_sizes(graph)
        unknown = [name for name in in_rules if name not in sizes]
        refuse([f"no tensor has a dimension {name}. {suggest(name, sizes)}" for name in unknown])

        unsplittable: set[str] = set()
        exclusive_sets: list[frozenset[str]] = []
        for any_graph in (graph, *workload.other_graphs):
            for operation in any_graph.operations:
                unsplittable |= _unsplittable(operation)
                exclusive_sets += _exclusive_sets(operation)
                _limit_query_heads(operation, sizes)

        names = [
            name
            for name, _ in weights.most_common()
            if sizes[name] > 1 and not name.startswith("_") and name not in unsplittable
        ]
        heaviest = names[: _MAX_DIMENSIONS - len(in_rules)]
        self.bits = bits = DimensionBits(dict.fromkeys([*heaviest, *in_rules]))
        self.splittable = [bits.bit_of[name] for name in names if name in bits.bit_of]
        self.sizes = {bit: sizes[name] for name, bit in bits.bit_of.items()}

        self.conflicts = dict.fromkeys(self.sizes, 0)
        for mask in set(map(bits.mask, exclusive_sets)):
            for bit in self.conflicts:
                if mask & bit:
                    self.conflicts[bit] |= mask & ~bit

        in_variables = bits.mask(name for v in graph.all_variables for name in v.layer_shape.names)
        self.storable = [bit for bit in self.splittable if bit & in_variables]
        self.stack_mask = bits.mask(op.dim.name for op in graph.operations if isinstance(op, Loop))
        self.batch_mask = bits.mask(graph.row_dimensions)
        self.batch_size = math.gcd(*(sizes[name] for name in sizes if name in graph.row_dimensions))


def _weights_and_sizes(graph: Graph) -> tuple[collections.Counter[str], dict[str, int]]:
    """For each dimension's name, its weight and the greatest common divisor of its sizes.

    Tensors that the step does not need count too, since the lowering checks the whole graph.
    """
    weights: collections.Counter[str] = collections.Counter()
    sizes: dict[str, int] = {}
    for tensor in graph.tensors:
        for name, size in tensor.shape:
            weights[name] += tensor.bytes
            sizes[name] = math.gcd(sizes.get(name, 0), size)
    return weights, sizes


def _unsplittable(operation: Operation) -> set[str]:
    """The dimensions that the operation needs whole on each device."""
    names = set(operation.unsplittable)
    attention = operation.function
    if isinstance(attention, PlainAttention):  # An attention kernel holds whole keys.
        names |= {attention.memory_length.name, attention.key_dim.name}
    return names


def _exclusive_sets(operation: Operation) -> list[frozenset[str]]:
    """Sets of dimensions, of each of which one mesh axis may split at most one."""
    sets = [frozenset(tensor.shape.names) for tensor in operation.outputs]
    if function := operation.function:
        span = span_of(operation).dims
        if isinstance(function, PlainAttention) and function.grouped_heads:
            # Query heads lie on the same axis as the key heads that they share.
            _, key_heads = function.grouped_heads
            span -= {key_heads.name}
        sets.append(span)
    if isinstance(operation, Loop):
        # In a pipeline, every tensor of the body gains the loop's dimension.
        made_inside = [tensor for inner in operation.body.walk() for tensor in inner.outputs]
        for tensor in (*operation.body.captures, *made_inside):
            sets.append(frozenset([operation.dim.name, *tensor.shape.names]))
    return sets


def _limit_query_heads(operation: Operation, sizes: dict[str, int]) -> None:
    """In grouped-query attention, the shards of the query heads must divide the key heads too."""
    attention = operation.function
    if isinstance(attention, PlainAttention) and attention.grouped_heads:
        heads, key_heads = attention.grouped_heads
        if key_heads.size > 1 and heads.name in sizes:
            sizes[heads.name] = math.gcd(sizes[heads.name], key_heads.size)
