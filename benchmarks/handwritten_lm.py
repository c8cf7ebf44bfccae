"""The benchmark LM as one would write it in plain JAX: unrolled, and with no packing to mask."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def trainer(case: Any) -> Any:
    """A function that takes a step."""
    mesh = jax.make_mesh(case.mesh, ("data", "model"), (AxisType.Auto,) * 2)
    on_cpu, keys = case.platform == "cpu", iter(jax.random.split(jax.random.key(0), 1000))
    dtype, d = jnp.float32 if on_cpu else jnp.bfloat16, case.d_model

    def on(*axes: str | None) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*axes))

    def matrix(rows: int, cols: int, *axes: str | None) -> jax.Array:
        return jax.device_put(0.02 * jax.random.normal(next(keys), (rows, cols)), on(*axes))

    def block() -> dict[str, jax.Array]:
        weights = {name: matrix(d, d, None, "model") for name in "qkv"}
        weights |= {"o": matrix(d, d, "model"), "up": matrix(d, case.d_ff, None, "model")}
        return weights | {"down": matrix(case.d_ff, d, "model"), "norms": jnp.ones((2, d))}

    def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale).astype(dtype)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        if case.platform == "gpu":
            return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        logits = jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k)
        weights = jax.nn.softmax(jnp.where(jnp.tri(case.length, dtype=bool), logits, -1e30))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    def loss(params: Any, ids: jax.Array) -> jax.Array:
        params = optax.tree.cast(params, dtype)
        x = params["embedding"][ids] + params["positions"]
        for p in params["blocks"]:
            x = jax.lax.with_sharding_constraint(x, on("data"))
            h = norm(x, p["norms"][0])
            q, k, v = ((h @ p[name]).reshape(*ids.shape, case.heads, -1) for name in "qkv")
            x += attend(q, k, v).reshape(x.shape) @ p["o"]
            x += jax.nn.relu(norm(x, p["norms"][1]) @ p["up"]) @ p["down"]
        logits = (norm(x, params["norm"]) @ params["embedding"].T).astype(jnp.float32)
        chosen = (logits * jax.nn.one_hot(jnp.roll(ids, -1, 1), case.vocab)).sum(-1)
        return (jax.nn.logsumexp(logits, -1) - chosen)[:, :-1].mean()

    def step(state: Any, ids: jax.Array) -> tuple[Any, jax.Array]:
        params, slots = state
        value, gradients = jax.value_and_grad(loss)(params, ids)
        updates, slots = optimizer.update(gradients, slots, params)
        return (optax.apply_updates(params, updates), slots), value

    params = {
        "embedding": matrix(case.vocab, d, "model"),
        "positions": matrix(case.length, d),
        "blocks": [block() for _ in range(case.layers)],
        "norm": jnp.ones(d),
    }
    assert optax.tree.size(params) == case.parameters
    optimizer = optax.adafactor(1e-2)
    ids = jax.random.randint(next(keys), (case.batch, case.length), 0, case.vocab)
    state = params, optimizer.init(params)
    jitted, ids = jax.jit(step, donate_argnums=0), jax.device_put(ids, on("data"))

    def take_step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(jitted(state, ids))

    return take_step
