"""The masked LM of configs/bert.gin as one would write it in plain JAX, sharing no code with it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

Params = dict[str, Any]


def initial_params(layers: int, d_model: int, heads: int, d_ff: int, vocab: int) -> Params:
    keys = iter(jax.random.split(jax.random.key(0), 16))

    def dense(inputs: int, outputs: int, *stack: int) -> Params:
        kernel = jax.random.normal(next(keys), (*stack, inputs, outputs)) / math.sqrt(inputs)
        return {"kernel": kernel, "bias": jnp.zeros((*stack, outputs))}

    def norm(*stack: int) -> Params:
        return {"scale": jnp.ones((*stack, d_model)), "bias": jnp.zeros((*stack, d_model))}

    block = {name: dense(d_model, d_model, layers) for name in ("q", "k", "v", "o")}
    block |= {"up": dense(d_model, d_ff, layers), "down": dense(d_ff, d_model, layers)}
    block |= {"attention_norm": norm(layers), "mlp_norm": norm(layers)}
    return {
        "embedding": jax.random.normal(next(keys), (vocab, d_model)) / math.sqrt(d_model),
        "embedding_norm": norm(),
        "blocks": block,
        "transform": dense(d_model, d_model),
        "transform_norm": norm(),
        "bias": jnp.zeros(vocab),
    }


def dense(p: Params, x: jax.Array) -> jax.Array:
    return x @ p["kernel"] + p["bias"]


def layer_norm(p: Params, x: jax.Array) -> jax.Array:
    x -= x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-12) * p["scale"] + p["bias"]


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 10_000 ** (-jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def loss(params: Params, batch: Params, key: jax.Array, heads: int, unroll: bool) -> jax.Array:
    ids, segments, positions = (batch[f"targets{s}"] for s in ("", "_segments", "_positions"))
    rows, length = ids.shape
    slots = math.ceil(0.15 * length + 3 * math.sqrt(0.15 * 0.85 * length))
    choice_key, fate_key, random_key = jax.random.split(key, 3)
    chosen = (segments > 0) & (jax.random.uniform(choice_key, ids.shape) < 0.15)
    places = jnp.argsort(~chosen, stable=True)[:, :slots]
    fate = jax.random.uniform(fate_key, ids.shape)
    random_ids = jax.random.randint(random_key, ids.shape, 0, len(params["bias"]))
    corrupted = jnp.where(chosen & (fate < 0.9), jnp.where(fate < 0.8, 4, random_ids), ids)
    visible = (segments[:, :, None] == segments[:, None, :])[:, None]

    def block(x: jax.Array, p: Params) -> tuple[jax.Array, None]:
        q, k, v = (dense(p[name], x).reshape(rows, length, heads, -1) for name in "qkv")
        q, k = rotate(q, positions) / math.sqrt(q.shape[-1]), rotate(k, positions)
        logits = jnp.where(visible, jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e30)
        attended = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), v).reshape(x.shape)
        x = layer_norm(p["attention_norm"], x + dense(p["o"], attended))
        hidden = jax.nn.gelu(dense(p["up"], x), approximate=False)
        return layer_norm(p["mlp_norm"], x + dense(p["down"], hidden)), None

    x = layer_norm(params["embedding_norm"], params["embedding"][corrupted])
    x, _ = jax.lax.scan(block, x, params["blocks"], unroll=unroll)
    x = jnp.take_along_axis(x, places[..., None], 1)
    x = layer_norm(params["transform_norm"], jax.nn.gelu(dense(params["transform"], x), False))
    logits = x @ params["embedding"].T + params["bias"]
    labels, weights = (jnp.take_along_axis(y, places, 1) for y in (ids, chosen))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return (losses * weights).sum() / weights.sum()


def trainer(params: Params, heads: int, unroll: bool) -> tuple[Callable[..., Any], Any]:
    """A jitted `(state, batch) -> (state, loss)` and its first state."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, b2=0.98))

    def step(state: Any, batch: Params) -> tuple[Any, jax.Array]:
        count, params, slots = state
        key = jax.random.fold_in(jax.random.key(0), count)
        value, gradients = jax.value_and_grad(loss)(params, batch, key, heads, unroll)
        updates, slots = optimizer.update(gradients, slots, params)
        return (count + 1, optax.apply_updates(params, updates), slots), value

    return jax.jit(step, donate_argnums=0), (jnp.int32(0), params, optimizer.init(params))
