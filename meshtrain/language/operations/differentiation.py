"""Gradients as tensors of the graph. JAX does the differentiating."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Operation, Tensor, Variable, ancestors, emit
from meshtrain.language.operations.pointwise import cast
from meshtrain.language.operations.shaping import broadcast
from meshtrain.language.operations.sources import ones_like


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Gradients(Operation):
    """The backward pass from `ys` to `xs`. The lowering runs `region` inside `jax.vjp`."""

    kind: str = "gradients"
    xs: tuple[Tensor, ...]
    ys: tuple[Tensor, ...]
    cotangents: tuple[Tensor, ...]  # One for each y.
    region: tuple[Operation, ...]  # The operations on a path from an x to a y.


def gradients(
    ys: Sequence[Tensor],
    xs: Sequence[Tensor | Variable],
    grad_ys: Sequence[Tensor | None] | None = None,
) -> list[Tensor]:
    """The gradient of `sum(ys * grad_ys)` with respect to each x; zeros where there is no path.

    Args:
        xs: Tensors, or variables such as `graph.trainable_variables`.
        grad_ys: The cotangent of each y. By default they are ones.

    >>> x = mt.constant(3.0)
    >>> (gradient,) = mt.gradients([x * x], [x])
    >>> print(mt.evaluate(gradient))
    6.0
    """
    sources = tuple(_source(x) for x in xs)
    for x in (*sources, *ys):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise UserError(f"gradients need floating-point tensors, not {x}")
    grad_ys = grad_ys or [None] * len(ys)
    cotangents = tuple(_cotangent(y, grad_y) for y, grad_y in zip(ys, grad_ys, strict=True))
    region = _operations_between(sources, ys)
    operation = Gradients(
        inputs=(*sources, *ys, *cotangents),
        flops=sum(step.backward_flops for step in region),
        xs=sources,
        ys=tuple(ys),
        cotangents=cotangents,
        region=tuple(region),
    )
    return list(emit(operation, [(x.shape, x.dtype) for x in sources]))


def _source(x: Tensor | Variable) -> Tensor:
    """The tensor to differentiate by.

    For a read of a variable it is the stored value, so that the gradient covers all its reads.
    """
    if isinstance(x, Variable):
        return x.value
    if x.operation.kind == "read":
        return x.operation.inputs[0]
    return x


def _cotangent(y: Tensor, grad_y: Tensor | None) -> Tensor:
    """`grad_y` with the shape and dtype of `y`, or ones if there is none."""
    if grad_y is None:
        return ones_like(y)
    return cast(broadcast(grad_y, y.shape), y.dtype)


def _operations_between(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> list[Operation]:
    """The operations that depend on an x and that a y depends on, in creation order."""
    region = []
    reached = set(xs)
    for operation in ancestors(ys):
        if reached.isdisjoint(operation.inputs):
            continue
        if operation.kind == "while_loop":
            raise UserError(f"while_loop ({operation.source}) has no gradient; use scan")
        region.append(operation)
        reached.update(operation.outputs)
    return region
