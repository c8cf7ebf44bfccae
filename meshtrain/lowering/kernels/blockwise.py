"""Attention a block of queries at a time, in memory that is linear in the sequence length.

A loop applies plain attention to each block, and the backward pass computes each block's logits
again. With a window, a block reads only the span of keys near it, so time is linear too. For blocks
of 2 queries and a causal window of 3, the span is 4 keys:

    key        0 1 2 3 4 5 6 7
    block 0    x x x x              queries 0 and 1; a span never starts before key 0
    block 1    x x x x              queries 2 and 3
    block 2        x x x x          queries 4 and 5
    block 3            x x x x      queries 6 and 7
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshtrain.language import Dimension
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.lowering.kernels.filled import attend_to_filled
from meshtrain.lowering.kernels.heavy import Footprint, InnerArray
from meshtrain.lowering.kernels.kernel import ATTENTION_RESIDUALS, AttentionCall, Kernel, Operands
from meshtrain.lowering.kernels.plain import unfused_slowdown
from meshtrain.lowering.sharding.sharder import Sharder

_BLOCK_SIZE = 256


class Blockwise(Kernel):
    """Does any call on any device."""

    name = "blockwise"

    def suits(self, call: AttentionCall) -> bool:
        """Up to two blocks, the logits are small and not worth computing twice."""
        return call.reads_a_cache or call.local.length.size > 2 * _BLOCK_SIZE

    def lower(self, call: AttentionCall, sharder: Sharder) -> Callable[..., Any]:
        attend = attend_to_filled if call.reads_a_cache else attend_in_blocks
        return call.on_each_device(sharder, functools.partial(attend, call.local))

    def footprint(self, call: AttentionCall) -> Footprint:
        """It saves no logits, and is taken to hold two blocks of them at a time."""
        length = call.whole.length
        shape = call.logits_shape.resize(length, min(length.size, 2 * _BLOCK_SIZE))
        logits = InnerArray("logits", shape, call.operation.outputs[0].dtype.itemsize)
        return Footprint(call.inputs_and_output, scratch=(logits,), slowdown=unfused_slowdown(call))


def attend_in_blocks(
    attention: PlainAttention,
    operands: Operands,
    block_size: int = _BLOCK_SIZE,
    in_spans: bool = True,
) -> jax.Array:
    """The same as `attention.attend(operands)`, for so many queries at a time.

    Args:
        in_spans: Whether each block gets a copy of the keys in its window, or reads all the keys.
    """
    length, memory = attention.length, attention.memory_length
    block = Dimension(length.name, min(block_size, length.size))
    num_blocks = math.ceil(length.size / block.size)

    in_spans &= "filled" not in operands
    # A query sees at most `reach` keys before it and, unless it is causal, as many after it.
    reach = attention.window - 1 if attention.window and in_spans else memory.size
    sides = 1 if attention.causal else 2
    span = Dimension(memory.name, min(memory.size, block.size + sides * reach))
    query_starts = operands.get("offset", 0) + block.size * jnp.arange(num_blocks)  # [blocks]
    key_starts = jnp.clip(query_starts - reach, 0, memory.size - span.size)  # [blocks]

    # Cut before the loop: a slice inside it would add up a whole gradient for every block.
    shared = dict(operands)  # What every block reads whole.
    per_block = {"offset": query_starts - key_starts}  # Each is [blocks, ...].
    for name, shape in attention.shapes.items():
        if length in shape:
            per_block[name] = _in_blocks(shared.pop(name), shape.axis(length), num_blocks, block)
        if memory in shape and span != memory:
            if name in per_block:  # A bias, for one, has both queries and keys.
                array, blocks_axis = per_block[name], 0
            else:
                array, blocks_axis = shared.pop(name), None
            take_spans = jax.vmap(jax.lax.dynamic_slice_in_dim, (blocks_axis, 0, None, None))
            per_block[name] = take_spans(array, key_starts, span.size, shape.axis(memory))

    one_block = attention.resized({block.name: block.size, span.name: span.size})

    def attend(block_operands: Operands) -> jax.Array:
        return one_block.attend(shared | block_operands)

    # [blocks, ..., block, ...] -> [..., blocks * block, ...] -> [..., length, ...]
    outputs = jax.lax.map(jax.checkpoint(attend, prevent_cse=False), per_block)
    axis = attention.output_shape.axis(length)
    joined = jax.lax.collapse(jnp.moveaxis(outputs, 0, axis), axis, axis + 2)
    output = jax.lax.slice_in_dim(joined, 0, length.size, axis=axis)
    return checkpoint_name(output, ATTENTION_RESIDUALS)


def _in_blocks(array: jax.Array, axis: int, num_blocks: int, block: Dimension) -> jax.Array:
    """`[..., length, ...]` as `[blocks, ..., block, ...]`, with zeros to fill the last block."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, num_blocks * block.size - array.shape[axis])
    sizes = (*array.shape[:axis], num_blocks, block.size, *array.shape[axis + 1 :])
    return jnp.moveaxis(jnp.pad(array, padding).reshape(sizes), axis, 0)
