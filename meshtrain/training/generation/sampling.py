"""Chooses each row's next token.

The argmax of the logits plus Gumbel noise is a sample from their softmax. The noise depends only on
the row's key, so a sample does not depend on its slot, its neighbours or the mesh.

Top-p needs no sort. If the tokens that are likelier than the winner have less than `top_p` between
them, the winner is in the nucleus. Otherwise it is struck out with all that are no likelier, and
the same noise picks again. Each pick about halves the probability that is left. Most rows need one.
"""

from typing import Any

import jax
import jax.numpy as jnp


def next_tokens(
    logits: jax.Array,
    counters: jax.Array,
    temperature: jax.Array,
    top_p: jax.Array,
    top_k: int | None,
) -> jax.Array:
    """From `[rows, vocab]` to `[rows]`. At a temperature of 0 it is the likeliest token.

    Args:
        counters: `[rows, n]`, the integers from which each row's noise derives.
    """

    def noise(row_counters: jax.Array) -> jax.Array:
        key = jax.random.key(0, impl="threefry2x32")
        for counter in row_counters:
            key = jax.random.fold_in(key, counter)
        return jax.random.gumbel(key, logits.shape[1:])

    def sampled() -> jax.Array:
        scaled = logits / temperature
        if top_k and top_k < logits.shape[1]:
            scaled = jnp.where(scaled >= jax.lax.top_k(scaled, top_k)[0][:, -1:], scaled, -jnp.inf)
        noisy = scaled + jax.vmap(noise)(counters)
        return jax.lax.cond(top_p < 1, _in_nucleus, _anywhere, scaled, noisy, top_p)

    return jax.lax.cond(temperature > 0, sampled, lambda: logits.argmax(1))


def _anywhere(logits: jax.Array, noisy: jax.Array, top_p: jax.Array) -> jax.Array:
    return noisy.argmax(1)


def _in_nucleus(logits: jax.Array, noisy: jax.Array, top_p: jax.Array) -> jax.Array:
    probabilities = jax.nn.softmax(logits)

    def pick(state: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        _, floor, _ = state  # [rows, 1]: a logit at or below this is struck out.
        tokens = jnp.where(logits > floor, noisy, -jnp.inf).argmax(1)
        own = jnp.take_along_axis(logits, tokens[:, None], 1)
        is_out = jnp.where(logits > own, probabilities, 0).sum(1, keepdims=True) >= top_p
        return tokens, jnp.where(is_out, own, floor), is_out.any()

    start = jnp.zeros(len(logits), jnp.int32), jnp.full((len(logits), 1), -jnp.inf), jnp.bool(True)
    return jax.lax.while_loop(lambda state: state[2], pick, start)[0]
