"""Contractions, reductions and order statistics."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshtrain.language.arrays import align, contract
from meshtrain.language.errors import UserError
from meshtrain.language.graph import Operand, Tensor, apply, elementwise
from meshtrain.language.operations.pointwise import exp, log, stop_gradient
from meshtrain.language.operations.shaping import broadcast
from meshtrain.language.shapes import Dimension, DimensionLike, Dimensions, Shape, ShapeLike


def einsum(
    xs: Sequence[Tensor],
    output_shape: ShapeLike | None = None,
    reduced_dims: Dimensions | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The product of `xs`, summed over every dimension that the output lacks.

    With neither `output_shape` nor `reduced_dims`, it sums each dimension that two inputs share,
    the batch too. `dtype` is the dtype that it accumulates and returns.

    >>> x, w = mt.ones("batch:8,io:4"), mt.ones("io:4,hidden:16")
    >>> mt.einsum([x, w], reduced_dims="io").shape
    [batch=8, hidden=16]
    >>> mt.einsum([x, x], ["batch"]).shape
    [batch=8]
    """
    shapes = [x.shape for x in xs]
    union = functools.reduce(operator.or_, shapes)
    if output_shape is None and reduced_dims is None:
        uses = collections.Counter(dim for shape in shapes for dim in shape)
        reduced_dims = [dim for dim in union if uses[dim] > 1]
    output = _output_shape(union, output_shape, reduced_dims)
    # The output may also have dimensions that no input has. The product is broadcast along those.
    product_shape = Shape([dim for dim in output if dim in union])

    def function(*arrays: jax.Array) -> jax.Array:
        return contract(arrays, shapes, product_shape, dtype)

    flops = 2 * union.size
    (product,) = apply("contraction", function, xs, [product_shape], name="einsum", flops=flops)
    return broadcast(product, output)


def _output_shape(
    shape: Shape,
    output_shape: ShapeLike | None,
    reduced_dims: Dimensions | None,
) -> Shape:
    """What is left of `shape` after a reduction. If both arguments are given, they must agree."""
    if output_shape is None:
        return Shape() if reduced_dims is None else shape - shape.select(reduced_dims)
    output = shape.resolve(output_shape)
    dropped = (shape | output) - output
    if reduced_dims is not None and set(shape.select(reduced_dims)) != set(dropped):
        raise UserError(f"going from {shape} to {output} reduces {dropped}, not {reduced_dims}")
    return output


def _reduce(
    reduce: Callable[..., jax.Array],
    x: Tensor,
    reduced_dim: Dimensions | None,
    output_shape: ShapeLike | None,
) -> Tensor:
    """Applies `reduce(array, axis)` over the dimensions that the output lacks."""
    output = x.shape.select(_output_shape(x.shape, output_shape, reduced_dim))
    reduced = x.shape - output
    axes = tuple(x.shape.axis(dim) for dim in reduced)

    def function(array: jax.Array) -> jax.Array:
        return align(reduce(array, axis=axes), x.shape - reduced, output)

    return apply("reduction", function, [x], [output], name=reduce.__name__)[0]


def _with_safe_gradient(
    extreme: Callable[..., jax.Array], arg_extreme: Callable[..., jax.Array]
) -> Callable[..., Any]:
    """Gives `jnp.max` or `jnp.min` a gradient rule that has JAX's values and never gives NaN.

    JAX shares the gradient among the entries that equal the result. But XLA may compute the entries
    twice and round them differently. None is then equal, and JAX's rule gives 0 / 0. So here the
    entry that `arg_extreme` finds always counts.
    """

    def jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (array,), (tangent,) = primals, tangents
        # Reduce one axis at a time, and narrow `is_found` down to one entry for each result.
        result = array
        is_found = jnp.bool(True)
        for axis in axes:
            indices = jax.lax.broadcasted_iota(jnp.int32, result.shape, axis)
            is_found &= indices == arg_extreme(result, axis, keepdims=True)
            result = extreme(result, axis, keepdims=True)
        mask = (is_found | (array == result)).astype(array.dtype)
        return result.squeeze(axes), (tangent * mask).sum(axes) / mask.sum(axes)

    @functools.wraps(extreme)  # The operation is named after it.
    def reduce(array: jax.Array, axis: tuple[int, ...]) -> jax.Array:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return extreme(array, axis)
        function = jax.custom_jvp(lambda x: extreme(x, axis))
        function.defjvp(functools.partial(jvp, axis))
        return function(array)

    return reduce


_max = _with_safe_gradient(jnp.max, jnp.argmax)
_min = _with_safe_gradient(jnp.min, jnp.argmin)


def reduce_sum(
    x: Tensor, reduced_dim: Dimensions | None = None, output_shape: ShapeLike | None = None
) -> Tensor:
    """Sums over `reduced_dim`, or over what `output_shape` lacks, or else over everything.

    >>> x = mt.ones("a:2,b:3,c:4")
    >>> mt.reduce_sum(x, "b").shape
    [a=2, c=4]
    >>> mt.reduce_sum(x, output_shape=["c", "b"]).shape
    [c=4, b=3]
    """
    return _reduce(jnp.sum, x, reduced_dim, output_shape)


def reduce_mean(
    x: Tensor, reduced_dim: Dimensions | None = None, output_shape: ShapeLike | None = None
) -> Tensor:
    """The mean, over dimensions that are chosen as for `reduce_sum`."""
    return _reduce(jnp.mean, x, reduced_dim, output_shape)


def reduce_max(
    x: Tensor, reduced_dim: Dimensions | None = None, output_shape: ShapeLike | None = None
) -> Tensor:
    """The maximum, over dimensions chosen as for `reduce_sum`. Ties share the gradient."""
    return _reduce(_max, x, reduced_dim, output_shape)


def reduce_min(
    x: Tensor, reduced_dim: Dimensions | None = None, output_shape: ShapeLike | None = None
) -> Tensor:
    """The minimum, over dimensions chosen as for `reduce_sum`. Ties share the gradient."""
    return _reduce(_min, x, reduced_dim, output_shape)


def reduce_any(
    x: Tensor, reduced_dim: Dimensions | None = None, output_shape: ShapeLike | None = None
) -> Tensor:
    """Whether any entry is true, over dimensions that are chosen as for `reduce_sum`."""
    return _reduce(jnp.any, x, reduced_dim, output_shape)


def reduce_all(
    x: Tensor, reduced_dim: Dimensions | None = None, output_shape: ShapeLike | None = None
) -> Tensor:
    """Whether every entry is true, over dimensions that are chosen as for `reduce_sum`."""
    return _reduce(jnp.all, x, reduced_dim, output_shape)


def _subtract_max(x: Tensor, dim: Dimensions) -> tuple[Tensor, Tensor]:
    """`x` minus its maximum over `dim`, and that maximum, which is taken as 0 if not finite.

    This keeps `exp` in range. The maximum cancels out of a softmax, so it needs no gradient.
    """

    def finite(array: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(array), array, 0)

    peak = elementwise(finite, reduce_max(stop_gradient(x), dim))
    return x - peak, peak


def reduce_logsumexp(
    x: Tensor, reduced_dim: Dimensions, extra_logit: Operand | None = None
) -> Tensor:
    """`log(reduce_sum(exp(x), reduced_dim))`, computed without overflow.

    `extra_logit` counts as one more entry of each sum.
    """
    shifted, peak = _subtract_max(x, reduced_dim)
    result = log(reduce_sum(exp(shifted), reduced_dim)) + peak
    return result if extra_logit is None else elementwise(jnp.logaddexp, result, extra_logit)


def log_softmax(x: Tensor, reduced_dim: Dimensions) -> Tensor:
    """The logarithm of `softmax`, which stays finite where a probability would round to 0."""
    shifted, _ = _subtract_max(x, reduced_dim)
    return shifted - log(reduce_sum(exp(shifted), reduced_dim))


def softmax(x: Tensor, reduced_dim: Dimensions) -> Tensor:
    """Turns logits into probabilities that sum to 1 over `reduced_dim`. The shape is kept."""
    shifted, _ = _subtract_max(x, reduced_dim)
    weights = exp(shifted)
    return weights / reduce_sum(weights, reduced_dim)


def cumsum(x: Tensor, dim: DimensionLike, exclusive: bool = False) -> Tensor:
    """The running sum along `dim`. If `exclusive`, each sum leaves its own entry out.

    >>> print(mt.evaluate(mt.cumsum(mt.constant([1, 2, 3], "i:3"), "i", exclusive=True)))
    [0 1 3]
    """
    axis = x.shape.axis(dim)

    def function(array: jax.Array) -> jax.Array:
        sums = jnp.cumulative_sum(array, axis=axis, include_initial=exclusive)
        return jax.lax.slice_in_dim(sums, 0, array.shape[axis], axis=axis)

    return apply("reduction", function, [x], [x.shape], name="cumsum")[0]


def argmax(x: Tensor, dim: DimensionLike) -> Tensor:
    """The index of the largest entry along `dim`. Ties go to the lower index."""
    function = functools.partial(jnp.argmax, axis=x.shape.axis(dim))
    return apply("reduction", function, [x], [x.shape - dim], name="argmax")[0]


def top_k(x: Tensor, reduced_dim: DimensionLike, k_dim: Dimension) -> tuple[Tensor, Tensor]:
    """The `k_dim.size` largest values along `reduced_dim`, descending, and their indices.

    Both have `k_dim` last. Ties go to the lower index.

    >>> x = mt.constant([5, 9, 5, 1], "i:4")
    >>> print(*mt.evaluate(mt.top_k(x, "i", mt.Dimension("k", 2))))
    [9 5] [1 0]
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
    """The `n`th smallest value along `reduced_dim`, where `n=0` gives the minimum."""
    dim = x.shape[reduced_dim]
    if not 0 <= n < dim.size:
        raise UserError(f"there is no element {n} in {dim}; n counts from 0")
    axis = x.shape.axis(dim)

    def function(array: jax.Array) -> jax.Array:
        return jnp.take(jnp.sort(array, axis), n, axis)

    return apply("reduction", function, [x], [x.shape - dim], name="nth", unsplittable=[dim])[0]


def nth_largest_element(x: Tensor, n: int, reduced_dim: DimensionLike) -> Tensor:
    """The `n`th largest value along `reduced_dim`, where `n=0` gives the maximum."""
    return nth_smallest_element(x, x.shape[reduced_dim].size - 1 - n, reduced_dim)
