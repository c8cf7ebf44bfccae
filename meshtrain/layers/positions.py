"""Ways to tell attention where each token is."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.language.graph import elementwise
from meshtrain.language.shapes import DimensionLike


def rotary_embedding(
    x: Tensor, positions: Tensor, dim: DimensionLike, base: float = 10_000.0
) -> Tensor:
    """Applies rotary position embeddings (RoPE) to queries or keys, and keeps their shape.

    Entries `i` and `i + size / 2` of `dim` form a pair, which is turned by the angle
    `position * base ** (-2 * i / size)`.

    Args:
        positions: The position of each token, such as `[batch, length]`.
        dim: The depth of a head. Its size must be even.
    """
    return rotate_pairs(x, positions, dim, lambda pairs: rotary_frequencies(pairs, base))


def rotary_frequencies(pairs: Dimension, base: float) -> Tensor:
    """The radians by which each pair turns from one position to the next: float32 `[pairs]`."""
    return base ** (-mt.range(pairs, "float32") / pairs.size)


def rotate_pairs(
    x: Tensor,
    positions: Tensor,
    dim: DimensionLike,
    frequencies: Callable[[Dimension], Tensor],
    gain: float = 1.0,
    interleaved: bool = False,
) -> Tensor:
    """`rotary_embedding` times `gain`, with any function from the pairs to their frequencies.

    If `interleaved`, the pairs are neighbours. They come out as halves in any case, which changes
    no product of a query and a key.
    """
    dim = x.shape[dim]
    if dim.size % 2:
        raise mt.UserError(f"rotary positions turn pairs of entries, so {dim} must be even")
    halves = Dimension("_half", 2)
    pairs = Dimension("_pair", dim.size // 2)
    angles = mt.cast(positions, "float32") * frequencies(pairs)  # [..., _pair]
    cos, sin = mt.cos(angles), mt.sin(angles)
    if gain != 1:
        cos, sin = gain * cos, gain * sin

    order = [pairs, halves] if interleaved else [halves, pairs]
    first, second = mt.unstack(mt.replace_dimensions(x, dim, order), halves)
    turned = [first * cos - second * sin, second * cos + first * sin]
    stacked = mt.stack([mt.cast(half, x.dtype) for half in turned], halves.name, axis=-2)
    return mt.transpose(mt.replace_dimensions(stacked, [halves, pairs], dim), x.shape)


def relative_position_bucket(
    relative_position: Tensor,
    bidirectional: bool = True,
    num_buckets: int = 32,
    max_distance: int = 128,
) -> Tensor:
    """T5's bucket for a key's position minus a query's.

    Half of the buckets hold one short distance each. The others grow logarithmically up to
    `max_distance`, and the last also holds all that is farther. If `bidirectional`, keys after the
    query have buckets of their own. Otherwise they fall in bucket 0.

    >>> offsets = mt.constant([-500, -20, -1, 0, 1], "i:5")
    >>> print(mt.evaluate(mt.layers.relative_position_bucket(offsets)))
    [15 10  1  0 17]
    """
    per_side = num_buckets // 2 if bidirectional else num_buckets
    exact = per_side // 2  # Each distance below this has a bucket to itself.
    if not 0 < exact < max_distance:
        raise mt.UserError(
            f"relative positions need at least {4 if bidirectional else 2} buckets and a maximum "
            f"distance above {exact}, not {num_buckets} and {max_distance}"
        )

    def bucket(offset: jax.Array) -> jax.Array:
        distance = jnp.abs(offset) if bidirectional else jnp.maximum(-offset, 0)
        # From 0 at a distance of `exact` to 1 at `max_distance`.
        fraction = jnp.log(jnp.maximum(distance, exact) / exact) / math.log(max_distance / exact)
        # The margin keeps rounding from moving a distance that lies just on a boundary.
        far_bucket = exact + (fraction * (per_side - exact) + 1e-5).astype(jnp.int32)
        # Keys after the query use the upper half of the buckets.
        first_bucket = per_side * (offset > 0) if bidirectional else 0
        is_near = distance < exact
        return first_bucket + jnp.where(is_near, distance, jnp.minimum(far_bucket, per_side - 1))

    return elementwise(bucket, relative_position)
