"""Tensors made from nothing: inputs and constants."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Operation, Tensor, apply, current_graph, emit
from meshtrain.language.shapes import Dimension, Shape, ShapeLike


def placeholder(name: str, shape: ShapeLike, dtype: DTypeLike = "float32") -> Tensor:
    """An input of the graph, fed by `name` when it runs.

    >>> x = mt.placeholder("x", "i:2")
    >>> print(mt.evaluate(2 * x, {"x": np.array([1.0, 2.0])}))
    [2. 4.]
    """
    graph = current_graph()
    if name in graph.placeholders:
        source = graph.placeholders[name].operation.source
        raise UserError(f"there is already a placeholder named {name} ({source})")
    operation = Operation(kind="placeholder", name=name)
    (x,) = emit(operation, [(Shape(shape), dtype)], graph.root)
    graph.placeholders[name] = x
    return x


def constant(value: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Tensor:
    """A tensor from an array whose axes `shape` names, or from one number that fills `shape`.

    >>> mt.constant([[1, 2, 3], [4, 5, 6]], "rows:2,cols:3")
    <Tensor constant [rows=2, cols=3] int32>
    """
    array = np.array(value)
    shape = Shape(shape)
    if array.ndim > 0 and array.shape != shape.sizes:
        raise UserError(f"a constant of sizes {array.shape} cannot have the shape {shape}")

    def function() -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(array, dtype), shape.sizes)

    return apply("constant", function, [], [shape])[0]


def zeros(shape: ShapeLike, dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of `shape` that is all zeros."""
    return constant(0, shape, dtype)


def ones(shape: ShapeLike, dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of `shape` that is all ones."""
    return constant(1, shape, dtype)


def zeros_like(x: Tensor) -> Tensor:
    """Zeros with the shape and dtype of `x`."""
    with x.graph:
        return zeros(x.shape, x.dtype)


def ones_like(x: Tensor) -> Tensor:
    """Ones with the shape and dtype of `x`."""
    with x.graph:
        return ones(x.shape, x.dtype)


def range(dim: Dimension, dtype: DTypeLike = "int32") -> Tensor:
    """The indices 0, 1, ... of `dim`, as a tensor that has only that dimension."""
    return apply("constant", lambda: jnp.arange(dim.size, dtype=dtype), [], [Shape(dim)])[0]
