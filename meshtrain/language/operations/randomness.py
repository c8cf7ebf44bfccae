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
from meshtrain.language.graph import Operation
from meshtrain.language.operations.pointwise import where
from meshtrain.language.operations.shaping import transpose
from meshtrain.language.shapes import Shape, ShapeLike
from meshtrain.language.tensor import Tensor, emit

Sampler = Callable[[jax.Array, tuple[int, ...]], jax.Array]


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Random(Operation):
    kind: str = "random"
    sample: Sampler


def _draw(sample: Sampler, shape: ShapeLike, dtype: DTypeLike) -> Tensor:
    shape = Shape(shape)
    return emit(Random(sample=sample, flops=shape.size), [(shape, dtype)])[0]


def random_uniform(
    shape: ShapeLike, minval: float = 0.0, maxval: float = 1.0, dtype: DTypeLike = "float32"
) -> Tensor:
    """Uniform from `minval` up to but excluding `maxval`, in a float or an integer type."""

    def sample(key: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
        if jnp.issubdtype(dtype, jnp.integer):
            return jax.random.randint(key, sizes, minval, maxval, dtype)
        return jax.random.uniform(key, sizes, dtype, minval, maxval)

    return _draw(sample, shape, dtype)


def random_normal(
    shape: ShapeLike, mean: float = 0.0, stddev: float = 1.0, dtype: DTypeLike = "float32"
) -> Tensor:
    return _draw(lambda key, sizes: mean + stddev * jax.random.normal(key, sizes), shape, dtype)


def dropout(
    x: Tensor,
    is_training: bool,
    keep_prob: float | None = None,
    rate: float | None = None,
    noise_shape: ShapeLike | None = None,
) -> Tensor:
    """In training, zeroes a share `rate` of the entries and scales up the rest."""
    if (keep_prob is None) == (rate is None):
        raise UserError("dropout takes either keep_prob or rate")
    kept = 1 - (rate or 0) if keep_prob is None else keep_prob
    if not 0 < kept <= 1:
        raise UserError(f"a dropout rate must be at least 0 and below 1, not {1 - kept:g}")
    if not is_training or kept == 1:
        return x
    with x.graph:
        shape = x.shape if noise_shape is None else x.shape.resolve(noise_shape)
        keep = _draw(lambda key, sizes: jax.random.bernoulli(key, kept, sizes), shape, bool)
        return transpose(where(keep, x / kept, 0), x.shape)
