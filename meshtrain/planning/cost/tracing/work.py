"""The kernels that XLA makes of an operation, and the bytes that each one reads and writes.

A kernel reads its inputs and writes its outputs. A product's gradient moves twice as much. Any
other gradient reads the inputs and the outputs' gradient, and writes the inputs'. XLA fuses some:

    a sum of whole arrays       Its gradient is free. If it adds to a product, so is its result.
    a bias or a scale           Its gradient has a kernel, which sums over the broadcast. A sum
                                with a bias is written only if a remat policy keeps it.
    a product's dropout         Its mask is written. Its gradient has a kernel, since a product
                                cannot compute its own operands.
    reductions of one array     One kernel makes those that need not wait for each other.
                                One kernel makes all their gradients.
    what a remat policy redoes  An elementwise result is made by the kernel of its gradient.
"""

from collections.abc import Iterator
from typing import Literal

from meshtrain.language.graph import Operation, Tensor, ancestors
from meshtrain.lowering.kernels.scheduling import ATTENTION_BACKWARD
from meshtrain.lowering.rules import lowering_rule
from meshtrain.planning.cost.parts import Extent, LoopNest, Work, extent_of
from meshtrain.planning.cost.tracing.exchanges import span_of
from meshtrain.planning.cost.tracing.memory import Memory, tensor_like
from meshtrain.planning.cost.tracing.program import Program
from meshtrain.planning.cost.tracing.rules import cost_rule

Pass = Literal["forward", "again", "backward"]


def work_of(
    operation: Operation, nest: LoopNest, which: Pass, program: Program, memory: Memory
) -> Iterator[Work]:
    """The kernels of one pass of an operation that writes its outputs."""
    rule, footprint = cost_rule(operation), program.footprints[operation]
    is_backward, span = which == "backward", span_of(operation)
    # A lookup reads as much as it returns. A view is read from its source, which may be narrower.
    read = _sizes(*operation.outputs)
    if not rule.looks_up:
        in_memory = (x for x in operation.inputs if memory.buffers_of([x]))
        read = [(extent_of(x), min(x.bytes, program.source(x).bytes)) for x in in_memory]
    written = _sizes(*operation.outputs)
    for _, shape, itemsize in footprint.saved:
        written.append((Extent(frozenset(shape.names)), itemsize * shape.size))
    for entries, size in () if rule.fuses else program.residuals(operation).intermediates:
        written.append((extent_of(tensor_like(operation, entries)), size))

    if not rule.is_product:
        if not _is_fused_away(operation, is_backward, program):
            reads = 2 if is_backward else 0 if which == "again" and rule.fuses else 1
            yield Work(nest, span, 0, (*read * reads, *written))
        return

    attends = lowering_rule(operation).attends
    flops = program.workload.backward_flops(operation) if is_backward else operation.flops
    flops *= footprint.slowdown * (ATTENTION_BACKWARD / 2 if attends and is_backward else 1)
    for dim, size in footprint.padded_sizes.items():
        flops *= size / dim.size
    is_widened = ("backward" if is_backward else "forward") in footprint.widened
    dtype = None if is_widened else operation.matmul_dtype
    traffic = (*read, *written) * (2 if is_backward else 1)
    yield Work(nest, span, flops, traffic, _sides(operation), attends, dtype)
    if operation.matmul_dtype:  # An operand is read for its scale, and again to be rounded.
        rounded = _sizes(operation.inputs[0], *operation.outputs * is_backward)
        yield Work(nest, span, 0, tuple((extent, 2.5 * size) for extent, size in rounded))


def work_of_view(
    operation: Operation, nest: LoopNest, which: Pass, program: Program
) -> Iterator[Work]:
    """What is left of one pass of an operation that its readers compute."""
    inputs, y, active = operation.inputs, operation.outputs[0], program.workload.active
    size, moved = min(y.bytes, program.source(y).bytes), 0.0
    if which == "forward" and _adds_a_bias(operation) and program.is_kept(y):
        moved += size
    if which == "backward" and any(x in active and x.shape.size < y.shape.size for x in inputs):
        moved += size
    if (mask := _dropout_mask(operation, program)) is not None:
        moved += {"forward": 2 * mask.bytes, "again": 0, "backward": 2 * size + mask.bytes}[which]
    if moved:
        yield Work(nest, span_of(operation), 0, ((extent_of(y), moved),))


def _adds_a_bias(operation: Operation) -> bool:
    size = operation.outputs[0].shape.size
    return operation.is_sum and any(x.shape.size < size for x in operation.inputs)


def _dropout_mask(operation: Operation, program: Program) -> Tensor | None:
    """Its random input, if on a GPU it changes a product's result by that."""
    source = program.source(operation.outputs[0]).operation
    if program.platform != "gpu" or not cost_rule(source).is_product:
        return None
    return next((x for x in operation.inputs if cost_rule(x.operation).is_random), None)


def _sizes(*tensors: Tensor) -> list[tuple[Extent, float]]:
    return [(extent_of(x), x.bytes) for x in tensors]


def _is_fused_away(operation: Operation, is_backward: bool, program: Program) -> bool:
    if operation.is_sum:
        adds_to_a_product = any(_is_a_product(x, program) for x in operation.inputs)
        return adds_to_a_product and not _adds_a_bias(operation)
    if not cost_rule(operation).reduces:
        return False
    x, order = operation.inputs[0], program.order[operation.block]
    siblings = {
        other
        for other in order[: order.index(operation)]
        if cost_rule(other).reduces and program.source(other.inputs[0]) is program.source(x)
    }
    if is_backward:
        return any(map(program.workload.is_differentiated, siblings))
    return bool(siblings) and siblings.isdisjoint(ancestors([x], {program.source(x)}))


def _is_a_product(x: Tensor, program: Program) -> bool:
    """Whether nothing else reads it, and it is an einsum's result but for a scale or a shape."""
    while len(program.workload.readers[x]) == 1 and cost_rule(x.operation).fuses:
        whole = [y for y in x.operation.inputs if y.shape.size > 1]
        if len(whole) != 1:
            return False
        (x,) = whole
    return len(program.workload.readers[x]) == 1 and lowering_rule(x.operation).contracts


def _sides(operation: Operation) -> tuple[tuple[Extent, int], ...]:
    """A product's rows, its columns and the dimensions that it sums over."""
    if not cost_rule(operation).multiplies_matrices or len(operation.inputs) < 2:
        return ()
    a, b, y = (x.shape for x in (*operation.inputs[:2], operation.outputs[0]))
    sides = [y - b, y - a, a - y]
    if any(side.size == 1 for side in sides):  # It needs no matrix unit.
        return ()
    return tuple((Extent(frozenset(side.names)), side.size) for side in sides)
