"""Reading and writing tensors at computed indices."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshtrain.language.errors import UserError
from meshtrain.language.operations import sources
from meshtrain.language.operations.pointwise import cast, equal
from meshtrain.language.operations.shaping import transpose
from meshtrain.language.shapes import Dimension, DimensionLike, Shape, ShapeLike
from meshtrain.language.tensor import Tensor, align, apply


def one_hot(indices: Tensor, output_dim: Dimension, dtype: DTypeLike = "float32") -> Tensor:
    """Appends `output_dim`. An index outside it gives all zeros."""
    shape = indices.shape + output_dim
    with indices.graph:
        return cast(transpose(equal(indices, sources.range(output_dim)), shape), dtype)


def gather(
    weights: Tensor, indices: Tensor, dim: DimensionLike, output_shape: ShapeLike | None = None
) -> Tensor:
    """Looks `indices` up along `dim` of `weights`. An index out of range gives zeros.

    Other dimensions that the two share are matched up. The dimensions of `indices` come first.
    """
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise UserError(f"gather needs integer indices, not {indices}")
    rest = weights.shape - weights.shape[dim]
    shape = indices.shape | rest
    shared = Shape([other for other in indices.shape if other in rest])
    table_shape = shared + weights.shape[dim] + (rest - shared)
    indices_shape = shared + (indices.shape - shared)

    def lookup(table: jax.Array, ids: jax.Array) -> jax.Array:
        return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    for _ in shared:
        lookup = jax.vmap(lookup)

    def function(table: jax.Array, ids: jax.Array) -> jax.Array:
        found = lookup(
            align(table, weights.shape, table_shape), align(ids, indices.shape, indices_shape)
        )
        return align(found, indices_shape | rest, shape)

    (result,) = apply("gather", function, [weights, indices], [shape], flops=shape.size)
    return result if output_shape is None else transpose(result, output_shape)


def update_slice(x: Tensor, update: Tensor, start: Tensor, dim: DimensionLike) -> Tensor:
    """`x` with `update` written along `dim` from the scalar index `start`."""
    name, axis = x.shape[dim].name, x.shape.axis(dim)
    update = transpose(update, x.shape.replace(name, update.shape[name]))

    def function(array: jax.Array, new: jax.Array, index: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(array, new, index, axis)

    inputs = [x, update, start]
    return apply(
        "gather", function, inputs, [x.shape], name="update_slice", unsplittable=[name], flops=0
    )[0]
