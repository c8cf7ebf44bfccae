"""Tensors, and the calls through which every operation enters the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Block, Graph, Operation, caller_line, current_graph
from meshtrain.language.shapes import (
    DimensionLike,
    Shape,
    ShapeLike,
    broadcast_shapes,
    name_of,
)

if TYPE_CHECKING:
    from meshtrain.language.variables import Variable

_MAX_ELEMENTS = 2**56  # XLA aborts the process when a size in bytes overflows 64 bits.


def _operator(function: Callable[..., jax.Array], reflected: bool = False) -> Callable[..., Tensor]:
    def method(*operands: Operand) -> Tensor:
        return elementwise(function, *(operands[::-1] if reflected else operands))

    return method


@dataclasses.dataclass(eq=False, repr=False)
class Tensor:
    """An output of an operation. `==` compares identity; `equal` compares values."""

    operation: Operation
    shape: Shape
    dtype: np.dtype
    # Set on a variable's value at rest, and on one layer's slice of it.
    variable: Variable | None = None

    @property
    def graph(self) -> Graph:
        return self.operation.block.graph

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def bytes(self) -> int:
        return self.shape.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<Tensor {self.name} {self.shape} {self.dtype}>"

    def __bool__(self) -> bool:
        raise UserError(f"{self} has no value while the graph is built; choose with mt.where")

    __array_ufunc__ = None  # Makes `np.float32(2) * tensor` defer to the tensor.
    __add__, __radd__ = _operator(jnp.add), _operator(jnp.add, True)
    __sub__, __rsub__ = _operator(jnp.subtract), _operator(jnp.subtract, True)
    __mul__, __rmul__ = _operator(jnp.multiply), _operator(jnp.multiply, True)
    __truediv__, __rtruediv__ = _operator(jnp.divide), _operator(jnp.divide, True)
    __floordiv__, __rfloordiv__ = _operator(jnp.floor_divide), _operator(jnp.floor_divide, True)
    __mod__, __rmod__ = _operator(jnp.mod), _operator(jnp.mod, True)
    __pow__, __rpow__ = _operator(jnp.power), _operator(jnp.power, True)
    __and__, __rand__ = _operator(jnp.bitwise_and), _operator(jnp.bitwise_and, True)
    __or__, __ror__ = _operator(jnp.bitwise_or), _operator(jnp.bitwise_or, True)
    __lt__, __le__ = _operator(jnp.less), _operator(jnp.less_equal)
    __gt__, __ge__ = _operator(jnp.greater), _operator(jnp.greater_equal)
    __neg__, __abs__ = _operator(jnp.negative), _operator(jnp.abs)
    __invert__ = _operator(jnp.invert)


Operand = Tensor | bool | int | float


def emit(
    operation: Operation, types: Iterable[tuple[Shape, DTypeLike]], block: Block | None = None
) -> tuple[Tensor, ...]:
    """Adds an operation with outputs of these shapes and dtypes, by default to the open block."""
    block = block or current_graph(*operation.inputs).block
    block.graph.append(operation, block)
    operation.outputs = tuple(
        Tensor(operation, shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in types
    )
    for x in operation.outputs:
        if x.shape.size > _MAX_ELEMENTS:
            raise UserError(
                f"{x.name} {x.shape} ({operation.source}) has more elements than any machine can "
                "hold. Lower the settings that give these sizes."
            )
    return operation.outputs


def apply(
    kind: str,
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    shapes: Sequence[Shape],
    *,
    name: str | None = None,
    unsplittable: Iterable[DimensionLike] = (),
    per_shard: bool = False,
    flops: float | None = None,
) -> tuple[Tensor, ...]:
    """Adds a pure function of arrays to the graph, taking its output dtypes from JAX."""
    arguments = (jax.ShapeDtypeStruct(x.shape.sizes, x.dtype) for x in inputs)
    results = jax.tree.leaves(jax.eval_shape(function, *arguments))
    if [result.shape for result in results] != [shape.sizes for shape in shapes]:
        raise UserError(
            f"{name or kind} ({caller_line()}) returns arrays of sizes "
            f"{[result.shape for result in results]}, but its output shapes are {list(shapes)}"
        )
    if flops is None:
        flops = max(shape.size for shape in [*shapes, *(x.shape for x in inputs)])
    graph = current_graph(*inputs)
    operation = Operation(
        kind=kind,
        name=graph.scope + graph.unique_name(name or kind),
        inputs=tuple(inputs),
        function=function,
        unsplittable=frozenset(map(name_of, unsplittable)),
        per_shard=per_shard,
        flops=flops,
        # A gradient costs about one more pass for each factor of a product that can have one.
        backward_flops=flops * min(2, sum(jnp.issubdtype(x.dtype, jnp.floating) for x in inputs)),
    )
    return emit(operation, [(s, result.dtype) for s, result in zip(shapes, results, strict=True)])


def jax_operation(
    function: Callable[..., jax.Array],
    inputs: Sequence[Tensor],
    output_shape: ShapeLike,
    *,
    name: str | None = None,
    unsplittable: Iterable[DimensionLike] = (),
    flops: float | None = None,
) -> Tensor:
    """Wraps any JAX function. It gets whole arrays, with axes in the order of each input's shape.

    `unsplittable` names the dimensions that a layout must leave whole.
    """
    name = name or getattr(function, "__name__", "function")
    shapes = [Shape(output_shape)]
    return apply(
        "custom", function, inputs, shapes, name=name, unsplittable=unsplittable, flops=flops
    )[0]


def elementwise(
    function: Callable[..., jax.Array], *operands: Operand, name: str | None = None
) -> Tensor:
    """Applies `function` to operands that are matched up by dimension name."""
    for operand in operands:
        if not isinstance(operand, Tensor) and np.ndim(operand):
            raise UserError("an array has no dimension names; wrap it in mt.constant(array, shape)")
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = broadcast_shapes(x.shape for x in tensors)

    def aligned_function(*arrays: jax.Array) -> jax.Array:
        aligned = (align(array, x.shape, shape) for array, x in zip(arrays, tensors, strict=True))
        return function(*(next(aligned) if isinstance(x, Tensor) else x for x in operands))

    name = name or getattr(function, "__name__", None)
    return apply("elementwise", aligned_function, tensors, [shape], name=name)[0]


def align(array: jax.Array, shape: Shape, target: Shape) -> jax.Array:
    """Puts an array's axes in the order of `target`, with size 1 for those that it lacks."""
    array = jnp.transpose(array, [shape.axis(name) for name in target.names if name in shape])
    return jnp.expand_dims(array, [i for i, name in enumerate(target.names) if name not in shape])
