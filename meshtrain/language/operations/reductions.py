"""Contractions, reductions and order statistics."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshtrain.language.errors import UserError
from meshtrain.language.operations.pointwise import exp, log, stop_gradient
from meshtrain.language.operations.shaping import broadcast
from meshtrain.language.shapes import Dimension, DimensionLike, Dimensions, Shape, ShapeLike
from meshtrain.language.tensor import Operand, Tensor, align, apply, elementwise


def einsum(
    xs: Sequence[Tensor],
    output_shape: ShapeLike | None = None,
    reduced_dims: Dimensions | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The product of `xs`, summed over every dimension that the output lacks.

    With neither `output_shape` nor `reduced_dims`, it sums each dimension that two inputs share,
    the batch too. `dtype` is the type that it accumulates and returns.
    """
    shapes = [x.shape for x in xs]
    union = functools.reduce(operator.or_, shapes)
    if output_shape is None and reduced_dims is None:
        reduced_dims = [dim for dim in union if sum(dim in shape for shape in shapes) > 1]
    output = _output_shape(union, output_shape, reduced_dims)
    kept = Shape([dim for dim in output if dim in union])

    def function(*arrays: jax.Array) -> jax.Array:
        return contract(arrays, shapes, kept, dtype)

    (product,) = apply("contraction", function, xs, [kept], name="einsum", flops=2 * union.size)
    return broadcast(product, output)


def contract(
    arrays: Sequence[jax.Array], shapes: Sequence[Shape], output: Shape, dtype: DTypeLike | None
) -> jax.Array:
    """`jnp.einsum` on arrays whose axes are named by `shapes`."""
    union = functools.reduce(operator.or_, shapes)
    operands: list[object] = []
    for array, shape in zip(arrays, shapes, strict=True):
        operands += [array, [union.axis(dim) for dim in shape]]
    output_axes = [union.axis(dim) for dim in output]
    return jnp.einsum(*operands, output_axes, preferred_element_type=dtype)


def _output_shape(
    shape: Shape,
    output_shape: ShapeLike | None,
    reduced_dims: Dimensions | None,
) -> Shape:
    if output_shape is None:
        return Shape() if reduced_dims is None else shape - shape.select(reduced_dims)
    output = shape.resolve(output_shape)
    dropped = (shape | output) - output
    if reduced_dims is not None and set(shape.select(reduced_dims)) != set(dropped):
        raise UserError(f"going from {shape} to {output} reduces {dropped}, not {reduced_dims}")
    return output


def _reduction(reduce: Callable[..., jax.Array]) -> Callable[..., Tensor]:
    def operation(
        x: Tensor,
        reduced_dim: Dimensions | None = None,
        output_shape: ShapeLike | None = None,
    ) -> Tensor:
        """Reduces `reduced_dim`, or what `output_shape` lacks, or else everything."""
        output = x.shape.select(_output_shape(x.shape, output_shape, reduced_dim))
        reduced = x.shape - output
        axes = tuple(x.shape.axis(dim) for dim in reduced)

        def function(array: jax.Array) -> jax.Array:
            return align(reduce(array, axis=axes), x.shape - reduced, output)

        return apply("reduction", function, [x], [output], name=reduce.__name__)[0]

    return operation


def _extreme(
    find: Callable[..., jax.Array], locate: Callable[..., jax.Array]
) -> Callable[..., Any]:
    """`find`, whose gradient is shared by the entries that equal its result, as in JAX.

    XLA may compute the entries twice and round them differently. None is then equal, and JAX's own
    rule gives 0 / 0. So here the entry that `locate` finds always counts.
    """

    def tangent(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (array,), (change,) = primals, tangents
        best, located = array, jnp.bool(True)
        for axis in axes:
            places = jax.lax.broadcasted_iota(jnp.int32, best.shape, axis)
            located &= places == locate(best, axis, keepdims=True)
            best = find(best, axis, keepdims=True)
        chosen = (located | (array == best)).astype(array.dtype)
        return best.squeeze(axes), (change * chosen).sum(axes) / chosen.sum(axes)

    @functools.wraps(find)
    def reduce(array: jax.Array, axis: tuple[int, ...]) -> jax.Array:
        function = jax.custom_jvp(lambda x: find(x, axis))
        function.defjvp(functools.partial(tangent, axis))
        return function(array) if jnp.issubdtype(array.dtype, jnp.floating) else find(array, axis)

    return reduce


reduce_sum = _reduction(jnp.sum)
reduce_mean = _reduction(jnp.mean)
reduce_max = _reduction(_extreme(jnp.max, jnp.argmax))
reduce_min = _reduction(_extreme(jnp.min, jnp.argmin))
reduce_any = _reduction(jnp.any)
reduce_all = _reduction(jnp.all)


def _shifted_to_zero(x: Tensor, dim: Dimensions) -> tuple[Tensor, Tensor]:
    """Subtracts the maximum, which keeps `exp` in range and cancels out of every gradient."""
    peak = reduce_max(stop_gradient(x), dim)
    peak = elementwise(lambda p: jnp.where(jnp.isfinite(p), p, 0), peak, name="finite")
    return x - peak, peak


def reduce_logsumexp(
    x: Tensor, reduced_dim: Dimensions, extra_logit: Operand | None = None
) -> Tensor:
    shifted, peak = _shifted_to_zero(x, reduced_dim)
    result = log(reduce_sum(exp(shifted), reduced_dim)) + peak
    return result if extra_logit is None else elementwise(jnp.logaddexp, result, extra_logit)


def log_softmax(x: Tensor, reduced_dim: Dimensions) -> Tensor:
    shifted, _ = _shifted_to_zero(x, reduced_dim)
    return shifted - log(reduce_sum(exp(shifted), reduced_dim))


def softmax(x: Tensor, reduced_dim: Dimensions) -> Tensor:
    weights = exp(_shifted_to_zero(x, reduced_dim)[0])
    return weights / reduce_sum(weights, reduced_dim)


def cumsum(x: Tensor, dim: DimensionLike, exclusive: bool = False) -> Tensor:
    axis = x.shape.axis(dim)

    def function(array: jax.Array) -> jax.Array:
        sums = jnp.cumulative_sum(array, axis=axis, include_initial=exclusive)
        return jax.lax.slice_in_dim(sums, 0, array.shape[axis], axis=axis)

    return apply("reduction", function, [x], [x.shape], name="cumsum")[0]


def argmax(x: Tensor, dim: DimensionLike) -> Tensor:
    function = functools.partial(jnp.argmax, axis=x.shape.axis(dim))
    return apply("reduction", function, [x], [x.shape - dim], name="argmax")[0]


def top_k(x: Tensor, reduced_dim: DimensionLike, k_dim: Dimension) -> tuple[Tensor, Tensor]:
    """The largest values, descending, and their indices, with `k_dim` last.

    Ties go to the lower index.
    """
    dim = x.shape[reduced_dim]
    if k_dim.size > dim.size:
        raise UserError(f"top_k cannot take {k_dim} from {dim}")
    shape = x.shape - dim + k_dim

    def function(array: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.lax.top_k(jnp.moveaxis(array, x.shape.axis(dim), -1), k_dim.size)

    values, indices = apply(
        "reduction",
        function,
        [x],
        [shape, shape],
        name="top_k",
        unsplittable=[dim, k_dim],
        per_shard=True,
    )
    return values, indices


def nth_smallest_element(x: Tensor, n: int, reduced_dim: DimensionLike) -> Tensor:
    """The value at index `n`, counted from 0, once `reduced_dim` is sorted."""
    dim = x.shape[reduced_dim]
    if not 0 <= n < dim.size:
        raise UserError(f"there is no element {n} in {dim}; n counts from 0")
    axis = x.shape.axis(dim)

    def function(array: jax.Array) -> jax.Array:
        return jnp.take(jnp.sort(array, axis), n, axis)

    return apply("reduction", function, [x], [x.shape - dim], name="nth", unsplittable=[dim])[0]


def nth_largest_element(x: Tensor, n: int, reduced_dim: DimensionLike) -> Tensor:
    return nth_smallest_element(x, x.shape[reduced_dim].size - 1 - n, reduced_dim)
