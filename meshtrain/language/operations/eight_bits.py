"""Products in 8 bits. A product and its two gradients each round both of their operands:

    y  = x w            x' = y' w^T            w' = x^T y'

Every scale comes from the values at hand, so there is no state. A scale is of a whole tensor or a
whole row, and never of a shard, so it does not depend on the layout.

    float8    One scale for each tensor. It is a power of two, so only the rounding loses anything.
              Values have 3 bits of mantissa. Gradients have 2, and a wider range.
    int8      One scale for each row of what is summed over, since integers have so little range.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshtrain.language.arrays import align, contract
from meshtrain.language.shapes import Dimension, Shape

MatmulType = Literal["float8", "int8"]
SCALES = "float8_scales"  # Every remat policy keeps what has this name.
_MOST_INT8_TERMS = 2**31 // 127**2  # Whose sum an int32 always holds.

# Takes rounded weights from where they are stored to where they are used.
Gather = Callable[[jax.Array], jax.Array]


class Scaled(NamedTuple):
    """An array that stands for `values * scale`."""

    values: jax.Array
    scale: jax.Array

    def widened(self, dtype: Any) -> jax.Array:
        """XLA's GPU compiler turns a product of two of these into one call of cuBLASLt."""
        return self.values.astype(dtype) * self.scale.astype(dtype)


def to_float8(x: jax.Array, is_gradient: bool = False) -> Scaled:
    dtype = jnp.float8_e5m2 if is_gradient else jnp.float8_e4m3fn
    largest = jnp.abs(x).max().astype(jnp.float32) / float(jnp.finfo(dtype).max)
    exponent = checkpoint_name(jnp.maximum(jnp.frexp(largest)[1], -126), SCALES)
    scale, inverse = (jnp.ldexp(jnp.float32(1), power) for power in (exponent, -exponent))
    return Scaled((x * inverse.astype(x.dtype)).astype(dtype), scale)


def to_int8(x: jax.Array, axes: tuple[int, ...]) -> Scaled:
    """The scale lacks `axes`."""
    scale = jnp.abs(x).max(axes, keepdims=True).astype(jnp.float32) / 127
    values = jnp.round(x / jnp.where(scale > 0, scale, 1)).astype(jnp.int8)
    return Scaled(values, scale.squeeze(axes))


def with_float8_operands(
    products: Sequence[Callable[..., jax.Array]], gather: Gather
) -> Callable[..., jax.Array]:
    """A function of `(x, weights, *others)`, from the three products above.

    Each of those takes two `Scaled`, and the `others`.
    """
    forward, x_gradient, weights_gradient = products

    def with_residuals(x: jax.Array, weights: jax.Array, *others: Any) -> tuple[jax.Array, Any]:
        x8, stored = to_float8(x), to_float8(weights)
        weights8 = Scaled(gather(stored.values), stored.scale)
        return forward(x8, weights8, *others), (x8, weights8, others)

    def backward(residuals: Any, gradient: jax.Array) -> tuple[Any, ...]:
        (x8, weights8, others), y8 = residuals, to_float8(gradient, is_gradient=True)
        gradients = x_gradient(y8, weights8, *others), weights_gradient(x8, y8, *others)
        return *gradients, *[None] * len(others)

    function = jax.custom_vjp(lambda *arrays: with_residuals(*arrays)[0])
    function.defvjp(with_residuals, backward)
    return function


@dataclasses.dataclass(frozen=True)
class EightBitProduct:
    """The function of a contraction of `x` and `weights`. The result has the dtype of `x`."""

    dtype: MatmulType
    x: Shape
    weights: Shape
    y: Shape

    def __call__(self, x: jax.Array, weights: jax.Array, gather: Gather = lambda w: w) -> jax.Array:
        if self.dtype == "int8":
            return self._in_int8(gather)(x, weights)

        def product(*shapes: Shape) -> Callable[[Scaled, Scaled], jax.Array]:
            return lambda *both: contract(
                [z.widened(x.dtype) for z in both], shapes[:2], shapes[2], None
            )

        a, w, y = self.x, self.weights, self.y
        products = product(a, w, y), product(y, w, a), product(a, y, w)
        return with_float8_operands(products, gather)(x, weights)

    def _in_int8(self, gather: Gather) -> Callable[..., jax.Array]:
        def forward(x: jax.Array, weights: jax.Array) -> jax.Array:
            return _int8_product(x, weights, (self.x, self.weights, self.y), gather)

        def backward(inputs: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
            x, weights = inputs
            return (
                _int8_product(gradient, weights, (self.y, self.weights, self.x), gather),
                _int8_product(x, gradient, (self.x, self.y, self.weights), lambda y: y),
            )

        function = jax.custom_vjp(forward)
        function.defvjp(lambda *inputs: (forward(*inputs), inputs), backward)
        return function


def _int8_product(
    a: jax.Array, b: jax.Array, shapes: tuple[Shape, ...], gather_b: Gather
) -> jax.Array:
    *operands, result = shapes
    a8, b8 = (
        to_int8(x, tuple(map(shape.axis, shape - result)))
        for x, shape in zip((a, b), operands, strict=True)
    )
    sums = _exact_sums([a8.values, gather_b(b8.values)], operands, result)
    for rounded, shape in zip((a8, b8), operands, strict=True):
        sums *= align(rounded.scale, shape - (shape - result), result)
    return sums.astype(a.dtype)


def _exact_sums(arrays: list[jax.Array], shapes: list[Shape], result: Shape) -> jax.Array:
    """In float32. A sum that could overflow an int32, as over a large batch, is made in pieces."""
    summed, pieces = shapes[0] - result, []
    terms = summed.size
    for dim in summed:
        if terms <= _MOST_INT8_TERMS:
            break
        divisors = (n for n in range(1, dim.size) if dim.size % n == 0)
        count = next((n for n in divisors if terms <= n * _MOST_INT8_TERMS), dim.size)
        pieces.append(Dimension(f"pieces_of_{dim.name}", count))
        parts = [pieces[-1], Dimension(dim.name, dim.size // count)]
        shapes = [Shape([y for x in old for y in (parts if x == dim else [x])]) for old in shapes]
        terms //= count
    arrays = [x.reshape(shape.sizes) for x, shape in zip(arrays, shapes, strict=True)]
    sums = contract(arrays, shapes, Shape(pieces) + result, jnp.int32)
    return sums.astype(jnp.float32).sum(range(len(pieces)))
