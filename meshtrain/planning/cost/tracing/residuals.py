"""An operation's residuals: the values of its forward pass that its backward pass reads.

They are read off the jaxpr of `jax.vjp` of the operation's function, so any function will do.
For `x * y` they are both inputs, for `exp(x)` the output, and for `x + y` nothing.
"""

import math
from collections.abc import Container
from typing import Any, NamedTuple

import jax

from meshtrain.language.graph import Operation, Tensor
from meshtrain.planning.cost.tracing.rules import cost_rule

# When one of these keeps the number of entries, its result is taken to be the same array.
_ALIASING_PRIMITIVES = ("broadcast_in_dim", "reshape", "squeeze", "transpose")


class Intermediate(NamedTuple):
    """A value made inside an operation's function. Its dimensions have no names."""

    entries: int
    bytes: int


class Residuals(NamedTuple):
    tensors: tuple[Tensor, ...] = ()  # Some of the operation's inputs and outputs.
    intermediates: tuple[Intermediate, ...] = ()


def residuals(operation: Operation, active: Container[Tensor]) -> Residuals:
    """Finds what the operation keeps in order to differentiate its inputs that are in `active`."""
    if operation.function is None or cost_rule(operation).rearranges:
        return Residuals()
    jaxpr = _vjp_jaxpr(operation, active)
    outputs = jaxpr.outvars[: len(operation.outputs)]
    kept = jaxpr.outvars[len(operation.outputs) :]

    # A jaxpr's variables go by `id`, since its literals cannot be hashed.
    aliases = _aliases(jaxpr)

    def original(variable: Any) -> int:
        return aliases.get(id(variable), id(variable))

    variables, tensors = [*jaxpr.invars, *outputs], [*operation.inputs, *operation.outputs]
    tensor_of = {original(variable): x for variable, x in zip(variables, tensors, strict=False)}
    distinct = {original(variable): variable for variable in kept}

    kept_tensors, intermediates = [], []
    for key, variable in distinct.items():
        entries = _entries(variable)
        if key in tensor_of:
            kept_tensors.append(tensor_of[key])
        elif entries > 1:
            intermediates.append(Intermediate(entries, entries * variable.aval.dtype.itemsize))
    return Residuals(tuple(kept_tensors), tuple(intermediates))


def _vjp_jaxpr(operation: Operation, active: Container[Tensor]) -> Any:
    """A jaxpr from the operation's inputs to its outputs, followed by its residuals."""
    function = operation.function
    assert function
    active_indices = [index for index, x in enumerate(operation.inputs) if x in active]

    def forward_pass(*arrays: jax.Array) -> Any:
        def of_active_inputs(*active_arrays: jax.Array) -> Any:
            arguments = list(arrays)
            for index, array in zip(active_indices, active_arrays, strict=True):
                arguments[index] = array
            return function(*arguments)

        # The pull-back that this returns is a pytree, whose leaves are the residuals.
        return jax.vjp(of_active_inputs, *(arrays[index] for index in active_indices))

    abstract_inputs = [jax.ShapeDtypeStruct(x.shape.sizes, x.dtype) for x in operation.inputs]
    with jax.disable_jit():  # A nested `jit` would hide its equations.
        return jax.make_jaxpr(forward_pass)(*abstract_inputs).jaxpr


def _aliases(jaxpr: Any) -> dict[int, int]:
    """From the `id` of each variable that only rearranges another, to the `id` of the original."""
    aliases: dict[int, int] = {}
    for equation in jaxpr.eqns:
        if equation.primitive.name in _ALIASING_PRIMITIVES:
            source, result = equation.invars[0], equation.outvars[0]
            if _entries(source) == _entries(result):
                aliases[id(result)] = aliases.get(id(source), id(source))
    return aliases


def _entries(variable: Any) -> int:
    return math.prod(variable.aval.shape)
