"""Lets CPUs pass for H100s, and gives them cuDNN's two calls as its documentation describes them.

It shares no code with the kernel. A result that cuDNN would leave unwritten is NaN.
"""

import functools

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

import meshtrain as mt


def pretend(monkeypatch, platform="gpu", device_kind="NVIDIA H100 80GB HBM3"):
    """Every mesh that is made from now on says that it is of this kind."""
    make = mt.Mesh.__init__

    def as_another(mesh, *arguments, **keywords):
        make(mesh, *arguments, **keywords)
        mesh.platform, mesh.device_kind = platform, device_kind
        mesh.compute_capability = 9.0 if platform == "gpu" else 0

    monkeypatch.setattr(mt.Mesh, "__init__", as_another)


def _sequences(x, lengths, offsets):
    """For each token of all the rows, its sequence or else -1, and its place in that."""
    rows, length, heads, depth = x.shape
    token = jnp.arange(rows * length)
    if offsets.ndim < 2:
        row, place = token // length, token % length
        return jnp.where(place < lengths[row], row, -1) if lengths.size else row, place
    assert offsets.shape == (rows, lengths.shape[1] + 1) > (rows, 2)
    entry = token[:, None] * heads * depth - offsets.ravel()[: lengths.size]
    is_inside = (entry >= 0) & (entry < lengths.ravel() * heads * depth)
    sequence = jnp.where(is_inside.sum(1) == 1, is_inside.argmax(1), -1)
    return sequence, entry[token, sequence] // (heads * depth)


def _logits(q, k, masks, *, scale, mask_type, sliding_window_length, variadic_args, **_):
    """`[heads, all queries, all keys]`, and the sequences of the queries and of the keys."""
    bias, q_lengths, k_lengths, q_offsets, k_offsets = masks
    assert ("PADDING" in mask_type.name) == bool(q_lengths.size)
    queries, keys = _sequences(q, q_lengths, q_offsets), _sequences(k, k_lengths, k_offsets)
    visible = (queries[0][:, None] == keys[0]) & (keys[0] >= 0)
    distance = queries[1][:, None] - keys[1]
    if "CAUSAL" in mask_type.name:
        visible &= (distance >= 0) & (distance < (sliding_window_length or distance.size))
    else:
        assert not sliding_window_length
    logits = scale * jnp.einsum("qhd,khd->hqk", _flat(q, q), _flat(k, q))
    if variadic_args[0]:
        bias = jnp.broadcast_to(bias[:, 0], (len(q), q.shape[1], k.shape[1]))
        logits += jnp.tile(jax.lax.collapse(bias, 0, 2), len(q))
    return jnp.where(visible, logits, -jnp.inf), queries, keys


def _flat(x, q):
    """`[all tokens, query heads, depth]`, in float32."""
    return jnp.repeat(jax.lax.collapse(x, 0, 2), q.shape[2] // x.shape[2], 1).astype(jnp.float32)


def _written(flat, like, sequence):
    summed = flat.reshape(len(flat), like.shape[2], -1, like.shape[3]).sum(2)
    written = jnp.where(sequence[:, None, None] >= 0, summed, jnp.nan)
    return written.reshape(like.shape).astype(like.dtype)


def _forward(q, k, v, *operands, **parameters):
    logits, (sequence, place), (key_sequence, _) = _logits(q, k, operands[:5], **parameters)
    v = jnp.where(key_sequence.reshape(*v.shape[:2], 1, 1) >= 0, v, 0)
    output = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(logits), _flat(v, q))
    count = operands[1].size if operands[3].ndim == 2 else len(q)
    statistics = jnp.full((count, q.shape[2], q.shape[1]), jnp.nan)
    statistics = statistics.at[jnp.where(sequence < 0, count, sequence), :, place]
    statistics = statistics.set(jax.nn.logsumexp(logits, -1).T, mode="drop")
    return [_written(output, q, sequence), statistics][: 1 + parameters["is_training"]]


def _backward(q, k, v, *operands, **parameters):
    statistics, output, d_output = operands[7:]
    logits, (sequence, place), (key_sequence, _) = _logits(q, k, operands[:5], **parameters)
    is_visible = logits > -jnp.inf
    weights = jnp.where(
        is_visible, jnp.exp(logits - statistics[sequence, :, place].T[..., None]), 0
    )
    d_output, output = _flat(d_output, q), _flat(output, q)
    d_weights = jnp.einsum("qhd,khd->hqk", d_output, _flat(v, q))
    d_logits = weights * (d_weights - (d_output * output).sum(-1).T[..., None])
    d_logits = jnp.where(is_visible, d_logits, 0) * parameters["scale"]
    return (
        _written(jnp.einsum("hqk,khd->qhd", d_logits, _flat(k, q)), q, sequence),
        _written(jnp.einsum("hqk,qhd->khd", d_logits, _flat(q, q)), k, key_sequence),
        _written(jnp.einsum("hqk,qhd->khd", weights, d_output), v, key_sequence),
    )


_lower = functools.partial(mlir.lower_fun, multiple_results=True)
mlir.register_lowering(cudnn._dot_product_attention_fwd_p, _lower(_forward), platform="cpu")
mlir.register_lowering(cudnn._dot_product_attention_bwd_p, _lower(_backward), platform="cpu")
