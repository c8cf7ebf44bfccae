"""The gated delta rule (Yang et al., 2025), in time and memory that are linear in the length.

Each head has a state, a matrix from keys to values. A token lets the state decay, and then moves
the value that the state has for its key some way towards its own:

    S      <- decay * S                                    S: [_d_key, _d_value]
    S      <- S + outer(k, strength * (v - k @ S))
    output  = q @ S

`delta_step` is just that. `delta_rule` takes a chunk of tokens at a time, by matrix products. With
S the state before the chunk, the changes `c[i] = strength[i] * (v[i] - k[i] @ S[i])` obey

    c[i] + strength[i] * sum over j < i of decay[i, j] * (k[i] . k[j]) * c[j]
         = strength[i] * (v[i] - from_start[i] * k[i] @ S)

`decay[i, j]` is what is left at token i of what token j wrote, and `from_start[i]` what is left of
S. Both are 0 across the start of a document, which is all that packing needs. The triangular system
does not depend on S, so all chunks solve theirs at once, and only a few products are left in turn.
"""

import math

import jax
import jax.numpy as jnp

from meshtrain import language as mt
from meshtrain.language import Dimension, Shape, Tensor

KEY, VALUE = "_d_key", "_d_value"
_CHUNK = 64


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """One token's output and the next state. The shapes are `delta_rule`'s, with no length."""
    state *= mt.exp(log_decay)
    state += k * (strength * (v - mt.reduce_sum(state * k, KEY)))
    return mt.cast(mt.reduce_sum(state * q, KEY), v.dtype), state


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs, shaped as `v`, and the last state: float32 `[batch, heads, _d_key, _d_value]`.

    Args:
        q, k: `[batch, length, heads, _d_key]`.
        v: `[batch, length, heads, _d_value]`.
        log_decay, strength: Float32 `[batch, length, heads]`. Where both are 0, the state stays.
        starts: `[batch, length]`, true where the state is 0 again.
    """
    length, dtype = starts.shape[-1], v.dtype
    i = Dimension("_i", min(_CHUNK, length.size))
    chunks = Dimension("_chunks", math.ceil(length.size / i.size))
    padded = Dimension(length.name, chunks.size * i.size)
    rows = log_decay.shape - length  # [batch, heads]

    def in_chunks(x: Tensor) -> Tensor:
        """`[_chunks, batch, heads, _i, ...]`, of which x may lack the heads."""
        x = mt.pad(x, [0, padded.size - length.size], length)
        x = mt.replace_dimensions(x, padded, [chunks, i])
        outer = Shape([dim for dim in chunks + rows + i if dim in x.shape])
        return mt.transpose(x, outer | x.shape)

    def product(a: Tensor, b: Tensor, reduced: str) -> Tensor:
        return mt.einsum([mt.cast(x, dtype) for x in (a, b)], reduced_dims=reduced, dtype="float32")

    q, k, v, log_decay, strength = map(in_chunks, (q, k, v, log_decay, strength))
    log_left = mt.cumsum(log_decay, i)
    document = mt.cumsum(in_chunks(mt.cast(starts, "int32")), i)  # 0 goes on from the chunk before.
    is_seen = mt.equal(document, _j(document)) & (mt.range(i) >= _j(mt.range(i)))
    decay = mt.exp(mt.where(is_seen, log_left - _j(log_left), -math.inf))  # [..., _i, _j]
    from_start = mt.where(mt.equal(document, 0), mt.exp(log_left), 0)

    solution = _inverse(product(k, _j(k), KEY) * decay * strength) * _j(strength)
    by_chunk = {
        # A chunk's changes are `of_values - of_state @ S`.
        "of_values": product(solution, _j(v), "_j"),
        "of_state": mt.cast(product(solution * _j(from_start), _j(k), "_j"), dtype),
        "queries": mt.cast(q * from_start, dtype),
        "weights": mt.cast(product(q, _j(k), KEY) * decay, dtype),
        "keys": mt.cast(_j(k) * _last(decay), dtype),
        "left": _last(from_start),
    }

    def one_chunk(state: Tensor, x: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        changes = _j(x["of_values"] - product(x["of_state"], state, KEY))
        output = product(x["queries"], state, KEY) + product(x["weights"], changes, "_j")
        return state * x["left"] + product(x["keys"], changes, "_j"), mt.cast(output, dtype)

    empty = mt.zeros(rows + [k.shape[KEY], v.shape[VALUE]])
    state, outputs = mt.scan(one_chunk, empty, chunks, by_chunk)
    outputs = mt.transpose(outputs, [rows[0], chunks, i, rows[1], VALUE])
    outputs = mt.replace_dimensions(outputs, [chunks, i], padded)
    return mt.slice(outputs, 0, length.size, padded), state


def _j(x: Tensor) -> Tensor:
    """`x` of the earlier token of a pair."""
    return mt.rename_dimension(x, "_i", "_j")


def _last(x: Tensor) -> Tensor:
    """`x` at a chunk's last token."""
    return mt.reshape(mt.slice(x, x.shape["_i"].size - 1, 1, "_i"), x.shape - "_i")


def _inverse(x: Tensor) -> Tensor:
    """The inverse of the identity plus what lies below the diagonal of `[..., _i, _j]`."""
    x = mt.transpose(x, [*(x.shape - ["_i", "_j"]), "_i", "_j"])
    flops = 4 * x.shape.size * x.shape[-1].size * math.log2(x.shape[-1].size)
    return mt.jax_operation(_unit_lower_inverse, [x], x.shape, flops=flops)


@jax.custom_vjp
def _unit_lower_inverse(x: jax.Array) -> jax.Array:
    """Doubles the blocks on the diagonal that are inverted. A power series would cancel badly.

    [[A, 0], [C, B]] has the inverse [[A', 0], [-B' C A', B']].
    """
    size = x.shape[-1]
    row, column = jnp.arange(size)[:, None], jnp.arange(size)

    def below(block: int) -> jax.Array:
        """The C of each pair of blocks of this size."""
        return jnp.where((row > column) & ((row ^ column) // block == 1), x, 0)

    inverse = jnp.eye(size) - below(1)
    for level in range(1, math.ceil(math.log2(size))):
        inverse -= _exactly(_exactly(inverse, below(2**level)), inverse)
    return inverse


def _exactly(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


_unit_lower_inverse.defvjp(
    lambda x: (_unit_lower_inverse(x),) * 2,
    lambda inverse, gradient: (
        -jnp.tril(_exactly(_exactly(inverse.mT, gradient), inverse.mT), -1),
    ),
)
