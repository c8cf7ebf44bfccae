"""What each operation keeps for its gradient. JAX is asked, so this holds for any function."""

import math
from collections.abc import Container
from typing import Any, NamedTuple

import jax

from meshtrain.language.graph import Operation
from meshtrain.language.tensor import Tensor

_ALIASING = ("broadcast_in_dim", "reshape", "squeeze", "transpose")


class Residuals(NamedTuple):
    tensors: tuple[Tensor, ...] = ()  # Its own inputs and outputs.
    inner: tuple[tuple[int, int], ...] = ()  # The entries and bytes of values made inside it.


def residuals(operation: Operation, active: Container[Tensor]) -> Residuals:
    """`active` holds the tensors that need a gradient."""
    function = operation.function
    if function is None or operation.kind == "reshape":
        return Residuals()
    varied = [index for index, x in enumerate(operation.inputs) if x in active]

    def linearised(*arrays: jax.Array) -> Any:
        def of_varied(*values: jax.Array) -> Any:
            given = dict(zip(varied, values, strict=True))
            return function(*(given.get(index, array) for index, array in enumerate(arrays)))

        return jax.vjp(of_varied, *(arrays[index] for index in varied))

    arguments = (jax.ShapeDtypeStruct(x.shape.sizes, x.dtype) for x in operation.inputs)
    with jax.disable_jit():
        jaxpr = jax.make_jaxpr(linearised)(*arguments).jaxpr
    origin: dict[int, int] = {}
    for equation in jaxpr.eqns:
        before, after = equation.invars[:1], equation.outvars[:1]
        if equation.primitive.name in _ALIASING and _size(before[0]) == _size(after[0]):
            origin[id(after[0])] = origin.get(id(before[0]), id(before[0]))

    def root(variable: Any) -> int:
        return origin.get(id(variable), id(variable))

    ends = [*jaxpr.invars, *jaxpr.outvars]
    named = dict(zip(map(root, ends), [*operation.inputs, *operation.outputs], strict=False))
    kept: dict[int, Any] = {root(v): v for v in jaxpr.outvars[len(operation.outputs) :]}
    inner = [v for key, v in kept.items() if key not in named and _size(v) > 1]
    return Residuals(
        tuple(named[key] for key in kept if key in named),
        tuple((_size(v), _size(v) * v.aval.dtype.itemsize) for v in inner),
    )


def _size(variable: Any) -> int:
    return math.prod(variable.aval.shape)
