"""Gradients as tensors of the graph. JAX does the differentiating."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Operation, ancestors
from meshtrain.language.operations.pointwise import cast
from meshtrain.language.operations.shaping import broadcast
from meshtrain.language.operations.sources import ones_like
from meshtrain.language.tensor import Tensor, emit
from meshtrain.language.variables import Variable, variable_of


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Gradients(Operation):
    kind: str = "gradients"
    xs: tuple[Tensor, ...]
    ys: tuple[Tensor, ...]
    cotangents: tuple[Tensor, ...]
    region: tuple[Operation, ...]  # The operations on a path from an x to a y.


def gradients(
    ys: Sequence[Tensor],
    xs: Sequence[Tensor | Variable],
    grad_ys: Sequence[Tensor | None] | None = None,
) -> list[Tensor]:
    """The gradient of `sum(ys * grad_ys)` with respect to each x; zeros where there is no path."""
    sources = tuple(map(_source, xs))
    for x in (*sources, *ys):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise UserError(f"gradients need floating-point tensors, not {x}")
    cotangents = tuple(
        ones_like(y) if given is None else cast(broadcast(given, y.shape), y.dtype)
        for y, given in zip(ys, grad_ys or [None] * len(ys), strict=True)
    )
    region, reached = [], set(sources)
    for operation in ancestors(ys):
        if not reached.isdisjoint(operation.inputs):
            if operation.kind == "while_loop":
                raise UserError(f"while_loop ({operation.source}) has no gradient; use scan")
            region.append(operation)
            reached.update(operation.outputs)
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
    """A variable's gradient covers all its reads, not only the one in hand."""
    if isinstance(x, Variable):
        return x.value
    return x.operation.inputs[0] if variable_of(x) and x.operation.inputs else x
