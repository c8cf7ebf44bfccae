"""How a batch is cut into microbatches.

Microbatches take every n-th row. With 2 devices, 2 microbatches and 8 rows:

    device 0 has rows 0 1 2 3        microbatch 0 is rows 0 2 | 4 6
    device 1 has rows 4 5 6 7        microbatch 1 is rows 1 3 | 5 7

So each device already holds its share of each. Contiguous microbatches would need an all-to-all.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from meshtrain.lowering import Lowering
from meshtrain.training.step.interface import Arrays


class Microbatch(NamedTuple):
    """Some rows of the batch."""

    features: Arrays  # Each is [rows, ...].
    rows: jax.Array | None  # [rows]: their places in the whole batch, or None if this is all of it.


def abstract_batch(lowering: Lowering, microbatches: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes and shardings of a whole batch, for a graph that takes one microbatch."""
    batch = {}
    for name, placeholder in lowering.graph.placeholders.items():
        rows, *sizes = placeholder.shape.sizes
        batch[name] = lowering.abstract(placeholder).update(shape=(rows * microbatches, *sizes))
    return batch


def stacked_microbatches(batch: Arrays, count: int) -> Microbatch:
    """All the microbatches at once: each array is [count, rows, ...]."""

    def strided(x: jax.Array) -> jax.Array:
        return x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1)

    batch_size = len(next(iter(batch.values())))
    return jax.tree.map(strided, Microbatch(batch, jnp.arange(batch_size)))
