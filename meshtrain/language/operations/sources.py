"""Tensors made from nothing: inputs and constants."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Operation, current_graph
from meshtrain.language.shapes import Dimension, Shape, ShapeLike
from meshtrain.language.tensor import Tensor, apply, emit


def placeholder(name: str, shape: ShapeLike, dtype: DTypeLike = "float32") -> Tensor:
    """An input of the graph, fed by `name` when it runs."""
    graph = current_graph()
    if name in graph.placeholders:
        source = graph.placeholders[name].operation.source
        raise UserError(f"there is already a placeholder named {name} ({source})")
    operation = Operation(kind="placeholder", name=name)
    (graph.placeholders[name],) = emit(operation, [(Shape(shape), dtype)], graph.root)
    return graph.placeholders[name]


def constant(value: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Tensor:
    """An array whose axes are the dimensions of `shape`, or one number repeated to fill it."""
    array, shape = np.array(value), Shape(shape)
    if array.ndim and array.shape != shape.sizes:
        raise UserError(f"a constant of sizes {array.shape} cannot have the shape {shape}")
    return apply(
        "constant", lambda: jnp.broadcast_to(jnp.asarray(array, dtype), shape.sizes), [], [shape]
    )[0]


def zeros(shape: ShapeLike, dtype: DTypeLike = "float32") -> Tensor:
    return constant(0, shape, dtype)


def ones(shape: ShapeLike, dtype: DTypeLike = "float32") -> Tensor:
    return constant(1, shape, dtype)


def zeros_like(x: Tensor) -> Tensor:
    with x.graph:
        return zeros(x.shape, x.dtype)


def ones_like(x: Tensor) -> Tensor:
    with x.graph:
        return ones(x.shape, x.dtype)


def range(dim: Dimension, dtype: DTypeLike = "int32") -> Tensor:
    return apply("constant", lambda: jnp.arange(dim.size, dtype=dtype), [], [Shape(dim)])[0]
