"""Random operations.

A value depends on the seed, the step, the operation's name, the indices of enclosing loops and the
example's row in the global batch. It never depends on the mesh or the microbatch.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Operation, Tensor, emit
from meshtrain.language.operations.pointwise import where
from meshtrain.language.operations.shaping import transpose
from meshtrain.language.shapes import Shape, ShapeLike

# (key, sizes) -> array.
Sampler = Callable[[jax.Array, tuple[int, ...]], jax.Array]


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Random(Operation):
    """Draws an array with `sample(key, sizes)`. The lowering supplies the key."""

    kind: str = "random"
    sample: Sampler


def _draw(sample: Sampler, shape: ShapeLike, dtype: DTypeLike) -> Tensor:
    shape = Shape(shape)
    return emit(Random(sample=sample, flops=shape.size), [(shape, dtype)])[0]


def random_uniform(
    shape: ShapeLike, minval: float = 0.0, maxval: float = 1.0, dtype: DTypeLike = "float32"
) -> Tensor:
    """Uniform random floats or integers, from `minval` up to but excluding `maxval`.

    They are drawn anew at each step, and are the same under every layout.
    """

    def sample(key: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
        if jnp.issubdtype(dtype, jnp.integer):
            return jax.random.randint(key, sizes, minval, maxval, dtype)
        return jax.random.uniform(key, sizes, dtype, minval, maxval)

    return _draw(sample, shape, dtype)


def random_normal(
    shape: ShapeLike, mean: float = 0.0, stddev: float = 1.0, dtype: DTypeLike = "float32"
) -> Tensor:
    """Normal random values. They are drawn anew at each step, and the same under every layout."""

    def sample(key: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
        return mean + stddev * jax.random.normal(key, sizes)

    return _draw(sample, shape, dtype)


def dropout(
    x: Tensor,
    is_training: bool,
    keep_prob: float | None = None,
    rate: float | None = None,
    noise_shape: ShapeLike | None = None,
) -> Tensor:
    """In training, zeroes entries at random, and scales up the rest so that the mean stays.

    Args:
        keep_prob: The chance that an entry is kept. Give either this or `rate`.
        rate: The chance that an entry is zeroed.
        noise_shape: The shape of the mask, which is broadcast along the other dimensions of `x`.
    """
    if keep_prob is None and rate is not None:
        keep_prob = 1 - rate
    elif keep_prob is None or rate is not None:
        raise UserError("dropout takes either keep_prob or rate")
    if not 0 < keep_prob <= 1:
        raise UserError(f"a dropout rate must be at least 0 and below 1, not {1 - keep_prob:g}")
    if not is_training or keep_prob == 1:
        return x

    def sample(key: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
        return jax.random.bernoulli(key, keep_prob, sizes)

    with x.graph:
        shape = x.shape if noise_shape is None else x.shape.resolve(noise_shape)
        is_kept = _draw(sample, shape, bool)
        return transpose(where(is_kept, x / keep_prob, 0), x.shape)
