"""Reading and writing tensors at computed indices."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshtrain.language.arrays import align
from meshtrain.language.errors import UserError
from meshtrain.language.graph import Tensor, apply
from meshtrain.language.operations import sources
from meshtrain.language.operations.pointwise import cast, equal
from meshtrain.language.operations.shaping import transpose
from meshtrain.language.shapes import Dimension, DimensionLike, Shape, ShapeLike


def one_hot(indices: Tensor, output_dim: Dimension, dtype: DTypeLike = "float32") -> Tensor:
    """Appends `output_dim`, with a 1 at each index. An index out of range gives all zeros.

    >>> print(mt.evaluate(mt.one_hot(mt.constant([2, 7], "batch:2"), mt.Dimension("classes", 3))))
    [[0. 0. 1.]
     [0. 0. 0.]]
    """
    shape = indices.shape + output_dim
    with indices.graph:
        matches = equal(indices, sources.range(output_dim))
        return cast(transpose(matches, shape), dtype)


def gather(
    weights: Tensor, indices: Tensor, dim: DimensionLike, output_shape: ShapeLike | None = None
) -> Tensor:
    """Looks `indices` up along `dim` of `weights`. An index out of range gives zeros.

    Other dimensions that the two share are matched up. The dimensions of `indices` come first,
    unless `output_shape` gives another order.

    >>> ids = mt.zeros("batch:8,length:16", "int32")
    >>> mt.gather(mt.ones("vocab:100,d_model:4"), ids, "vocab").shape
    [batch=8, length=16, d_model=4]
    >>> mt.gather(mt.ones("batch:8,length:16,vocab:100"), ids, "vocab").shape
    [batch=8, length=16]
    """
    function, shape = _gathering(weights, indices, dim)
    (result,) = apply("gather", function, [weights, indices], [shape], flops=shape.size)
    return result if output_shape is None else transpose(result, output_shape)


def look_up(table: Tensor, indices: Tensor, dim: DimensionLike) -> Tensor:
    """`gather` from what `get_variable` returned, but read from the variable where it is stored."""
    (stored,) = table.operation.inputs
    gathered, shape = _gathering(stored, indices, dim)

    def function(array: jax.Array, ids: jax.Array) -> jax.Array:
        # In float32, since the gradient adds up every use of a row, which a 16-bit sum cannot do.
        return gathered(array.astype(jnp.float32), ids).astype(table.dtype)

    return apply("lookup", function, [stored, indices], [shape], name="gather", flops=0)[0]


def _gathering(
    weights: Tensor, indices: Tensor, dim: DimensionLike
) -> tuple[Callable[[jax.Array, jax.Array], jax.Array], Shape]:
    """The JAX function of `gather`, and the shape of its result."""
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise UserError(f"gather needs integer indices, not {indices}")
    dim = weights.shape[dim]
    entry_shape = weights.shape - dim
    shape = indices.shape | entry_shape
    # The shared dimensions go first in both arrays, and the lookup is mapped over each.
    shared = Shape([other for other in indices.shape if other in entry_shape])
    table_shape = shared + dim + (entry_shape - shared)
    ids_shape = shared + (indices.shape - shared)

    def lookup(table: jax.Array, ids: jax.Array) -> jax.Array:
        return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    for _ in shared:
        lookup = jax.vmap(lookup)

    def function(table: jax.Array, ids: jax.Array) -> jax.Array:
        table = align(table, weights.shape, table_shape)
        ids = align(ids, indices.shape, ids_shape)
        return align(lookup(table, ids), ids_shape | entry_shape, shape)

    return function, shape


def update_slice(x: Tensor, update: Tensor, start: Tensor, dim: DimensionLike) -> Tensor:
    """A copy of `x` with `update` written along `dim` from the index `start`.

    This is how a KV cache is filled. `update` has the dimensions of `x`, with a shorter `dim`.
    `start` is a scalar, or has some of the other dimensions, as with an index for each row.

    >>> print(mt.evaluate(mt.update_slice(mt.zeros("i:4"), mt.ones("i:2"), mt.constant(1), "i")))
    [0. 1. 1. 0.]
    """
    name, rest = x.shape[dim].name, x.shape - start.shape
    update = transpose(update, x.shape.replace(name, update.shape[name]))
    write: Callable[..., jax.Array] = functools.partial(
        jax.lax.dynamic_update_slice_in_dim, axis=rest.axis(name)
    )
    for row in reversed(start.shape.dims):
        axis = (x.shape - start.shape.dims[: start.shape.axis(row)]).axis(row)
        write = jax.vmap(write, (axis, axis, 0), axis)

    inputs = [x, update, start]
    return apply(
        "update", write, inputs, [x.shape], name="update_slice", unsplittable=[name], flops=0
    )[0]
