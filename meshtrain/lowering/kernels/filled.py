"""Attention over a KV cache in plain JAX, which reads no block beyond the fullest row."""

import jax
import jax.numpy as jnp

from meshtrain.language.arrays import align
from meshtrain.language.operations.fused_attention import MASKED_LOGIT, PlainAttention
from meshtrain.lowering.kernels.kernel import Operands

BLOCK_SIZE = 64


def attend_to_filled(attention: PlainAttention, operands: Operands) -> jax.Array:
    """The same as `attention.attend(operands)`, by an online softmax over blocks of keys."""
    memory = attention.memory_length
    if memory.size == BLOCK_SIZE or memory.size % BLOCK_SIZE:
        return attention.attend(operands)
    block = attention.resized({memory.name: BLOCK_SIZE})
    queries, output_shape = block.logits_shape - memory, block.grouped(block.output_shape)
    by_query = queries + (output_shape - queries)  # The output, in the order of the logits.

    def add_block(index: jax.Array, so_far: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, maxima, sums = so_far  # [*by_query], and twice [*queries, 1]
        start = index * BLOCK_SIZE
        arrays = operands | {"filled": operands["filled"] - start}
        for name, shape in attention.shapes.items():
            if memory in shape:
                axis = shape.axis(memory)
                arrays[name] = jax.lax.dynamic_slice_in_dim(arrays[name], start, BLOCK_SIZE, axis)
        logits = block.logits(arrays)
        new_maxima = jnp.maximum(maxima, logits.max(-1, keepdims=True))
        weights, decay = jnp.exp(logits - new_maxima), jnp.exp(maxima - new_maxima)
        values = block.weighted_values(weights, arrays["v"], by_query, "float32")
        output = output * decay + values.reshape(output.shape)
        return output, new_maxima, sums * decay + weights.sum(-1, keepdims=True)

    zeros = jnp.zeros((*queries.sizes, 1))
    start = jnp.zeros((*queries.sizes, by_query.size // queries.size)), zeros + MASKED_LOGIT, zeros
    blocks = jnp.clip(-(-operands["filled"].max() // BLOCK_SIZE), 1, memory.size // BLOCK_SIZE)
    output, maxima, sums = jax.lax.fori_loop(0, blocks, add_block, start)
    if "sinks" in operands:
        sums += jnp.exp(block.like_logits(operands, "sinks") - maxima)
    output = (output / sums).astype(operands["v"].dtype).reshape(by_query.sizes)
    return align(output, by_query, output_shape).reshape(attention.output_shape.sizes)
