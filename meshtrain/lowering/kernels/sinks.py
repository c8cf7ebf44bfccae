"""Attention sinks, for a kernel that has none but gives the log of each softmax's sum.

A sink is one more logit in the softmax, with no value. So it takes a share of each query's weights:

    share  = sigmoid(sink - log_sum)
    output = (1 - share) * the kernel's output

The kernel's own backward pass is then right, if it is given that output, and the log of the sum
with the sink in it.
"""

import jax
import jax.numpy as jnp


def with_sinks(output: jax.Array, log_sums: jax.Array, sinks: jax.Array) -> jax.Array:
    """`output` is `[rows, length, heads, depth]`. The others have a depth of 1."""
    return (output * jax.nn.sigmoid(log_sums - sinks)).astype(output.dtype)


def sinks_gradient(
    output: jax.Array, log_sums: jax.Array, sinks: jax.Array, d_output: jax.Array
) -> jax.Array:
    """Each query's term of it. `output` is that of `with_sinks`, and `log_sums` the kernel's."""
    products = (output.astype(jnp.float32) * d_output).sum(-1, keepdims=True)
    return -jax.nn.sigmoid(sinks - log_sums) * products
