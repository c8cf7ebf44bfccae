"""Ways to tell attention where each token is."""

import math

import jax
import jax.numpy as jnp

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.language.shapes import DimensionLike
from meshtrain.language.tensor import elementwise


def rotary_embedding(
    x: Tensor, positions: Tensor, dim: DimensionLike, base: float = 10_000.0
) -> Tensor:
    """Turns each pair of entries `i` and `i + size / 2` by an angle that grows with position."""
    if x.shape[dim].size % 2:
        raise mt.UserError(
            f"rotary positions turn pairs of entries, so {x.shape[dim]} must be even"
        )
    halves, pairs = Dimension("_half", 2), Dimension("_pair", x.shape[dim].size // 2)
    angles = mt.cast(positions, "float32") * base ** (-mt.range(pairs, "float32") / pairs.size)
    cos, sin = mt.cos(angles), mt.sin(angles)
    first, second = mt.unstack(mt.replace_dimensions(x, dim, [halves, pairs]), halves)
    turned = [first * cos - second * sin, second * cos + first * sin]
    stacked = mt.stack([mt.cast(half, x.dtype) for half in turned], halves.name, axis=-2)
    return mt.transpose(mt.replace_dimensions(stacked, [halves, pairs], x.shape[dim]), x.shape)


def relative_position_bucket(
    relative_position: Tensor,
    bidirectional: bool = True,
    num_buckets: int = 32,
    max_distance: int = 128,
) -> Tensor:
    """T5's bucket for a key's position minus a query's: exact when near, logarithmic when far."""
    per_side = num_buckets // 2 if bidirectional else num_buckets
    exact = per_side // 2
    if not 0 < exact < max_distance:
        raise mt.UserError(
            f"relative positions need at least {4 if bidirectional else 2} buckets and a maximum "
            f"distance above {exact}, not {num_buckets} and {max_distance}"
        )

    def bucket(offset: jax.Array) -> jax.Array:
        distance = jnp.abs(offset) if bidirectional else jnp.maximum(-offset, 0)
        # The margin keeps rounding from moving a distance that lies just on a boundary.
        scaled = jnp.log(jnp.maximum(distance, exact) / exact) / math.log(max_distance / exact)
        far = exact + (scaled * (per_side - exact) + 1e-5).astype(jnp.int32)
        side = per_side * (offset > 0) if bidirectional else 0
        return side + jnp.where(distance < exact, distance, jnp.minimum(far, per_side - 1))

    return elementwise(bucket, relative_position)
