"""Attention a block of queries at a time, in memory that is linear in length."""

import jax
import jax.numpy as jnp

from meshtrain.language import Dimension
from meshtrain.language.operations.fused_attention import PlainAttention

BLOCK_SIZE = 256


def blockwise_attention(whole: PlainAttention, given: dict[str, jax.Array]) -> jax.Array:
    """The plain form, applied to each block. With a window, a block reads only the keys near it."""
    length, memory = whole.length, whole.memory_length
    block = Dimension(length.name, min(BLOCK_SIZE, length.size))
    count = -(-length.size // block.size)
    reach = memory.size if whole.window is None else whole.window - 1
    span = Dimension(memory.name, min(memory.size, block.size + reach * (1 if whole.causal else 2)))
    starts = given.get("offset", 0) + block.size * jnp.arange(count)
    key_starts = jnp.clip(starts - reach, 0, memory.size - span.size)

    # Cut before the loop: a slice inside it would add up a whole gradient for every block.
    shared, cut = dict(given), {"offset": starts - key_starts}
    for name, shape in whole.shapes.items():
        if length in shape:
            cut[name] = _in_blocks(shared.pop(name), shape.axis(length), count, block.size)
        if memory in shape and span != memory:
            take = jax.vmap(
                jax.lax.dynamic_slice_in_dim, (0 if name in cut else None, 0, None, None)
            )
            source = cut[name] if name in cut else shared.pop(name)
            cut[name] = take(source, key_starts, span.size, shape.axis(memory))

    part = whole.resized({block.name: block.size, span.name: span.size})
    blocks = jax.lax.map(
        jax.checkpoint(lambda own: part.attend(shared | own), prevent_cse=False), cut
    )
    axis = whole.output_shape.axis(length)
    joined = jax.lax.collapse(jnp.moveaxis(blocks, 0, axis), axis, axis + 2)
    return jax.lax.slice_in_dim(joined, 0, length.size, axis=axis)


def _in_blocks(array: jax.Array, axis: int, count: int, size: int) -> jax.Array:
    widths = [(0, (count * size - n) * (i == axis)) for i, n in enumerate(array.shape)]
    sizes = (*array.shape[:axis], count, size, *array.shape[axis + 1 :])
    return jnp.moveaxis(jnp.pad(array, widths).reshape(sizes), axis, 0)
