"""FlashAttention-2 (Dao, 2023) as three Pallas kernels, which visit only the visible blocks.

Each program owns one block of one head, and loops over the blocks that `visibility.py` lists:

    kernel            owns      loops over   gives
    _forward          queries   keys         the output, and the log of each softmax's sum
    _query_gradient   queries   keys         dq, and the sum of output * d_output
    _key_gradients    keys      queries      dk and dv

No two programs write to one place, so a step gives the same bits every time. The price is that both
backward kernels compute the logits. Logits are in base 2, since `exp2` is one instruction.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from meshtrain.lowering.kernels.kernel import ATTENTION_RESIDUALS
from meshtrain.lowering.kernels.scheduling import ATTENTION_BACKWARD, takes
from meshtrain.lowering.kernels.sinks import sinks_gradient, with_sinks
from meshtrain.lowering.kernels.triton.visibility import Reach, Tokens, block_spans, is_visible

Ref = Any  # A kernel's view of an array in the GPU's memory.

# The running maximum starts finite, so that a query which sees no key gives 0 and not NaN.
_LEAST_LOGIT = -1e30


class Tiling(NamedTuple):
    """The size of one kernel's block of logits, and how Triton runs it."""

    queries: int
    keys: int
    warps: int
    stages: int  # How many blocks are on their way to shared memory at once.


class Tilings(NamedTuple):
    forward: Tiling
    query_gradient: Tiling
    key_gradients: Tiling


@dataclasses.dataclass(frozen=True)
class Options:
    """All that is fixed when the kernels are compiled."""

    scale: float
    reach: Reach
    tilings: Tilings
    interpret: bool
    soft_cap: float | None
    flops: float  # Of the forward pass. It and the next are for `takes`.
    compute_capability: float

    @property
    def scale_to_base_2(self) -> float:
        return self.scale * math.log2(math.e)

    def capped(self, products: jax.Array) -> tuple[jax.Array, jax.Array | float]:
        """Unscaled products of queries and keys under any soft cap, and the cap's slope at each."""
        if self.soft_cap is None:
            return products, 1.0
        share_of_cap = jnp.tanh(products * (self.scale / self.soft_cap))
        return share_of_cap * (self.soft_cap / self.scale), 1 - share_of_cap * share_of_cap


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def flash_attention(
    options: Options,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    queries: Tokens,
    keys: Tokens,
    sinks: jax.Array | None,
) -> jax.Array:
    """Attention, as `[rows, length, heads, value depth]`.

    Lengths are whole blocks, and depths are powers of 2 from 16.

    Args:
        q: `[rows, length, heads, depth]`.
        k: `[rows, memory_length, key heads, depth]`. Consecutive heads share a key head.
        v: `[rows, memory_length, key heads, value depth]`.
        queries: The position and the segment of each query, as int32 `[rows, length]`.
        keys: The same of each key.
        sinks: `[heads]`.
    """
    output, _ = _with_residuals(options, q, k, v, queries, keys, sinks)
    return output


def _with_residuals(options: Options, *operands: Any) -> tuple[jax.Array, Any]:
    q, k, v, queries, keys, sinks = operands
    rows, length, heads, _ = q.shape
    output: Any = jax.ShapeDtypeStruct((rows, length, heads, v.shape[-1]), q.dtype)
    log_sums: Any = jax.ShapeDtypeStruct((rows, heads, length), jnp.float32)
    tiling = options.tilings.forward
    output, log_sums = _launch(
        _forward, options, tiling, queries, keys, [q], [k, v], [output, log_sums]
    )
    if sinks is not None:
        output = with_sinks(output, _in_base_e(log_sums), sinks[:, None])
    output, log_sums = (checkpoint_name(x, ATTENTION_RESIDUALS) for x in (output, log_sums))
    return output, (*operands, output, log_sums)


def _backward(options: Options, residuals: Any, d_output: jax.Array) -> tuple[Any, ...]:
    q, k, v, queries, keys, sinks, output, log_sums = residuals
    d_sinks = None
    if sinks is not None:
        by_query = sinks_gradient(output, _in_base_e(log_sums), sinks[:, None], d_output)
        d_sinks = by_query.sum((0, 1, 3))
        log_sums = jnp.logaddexp2(log_sums, sinks[:, None] * math.log2(math.e))
    _, query_tiling, key_tiling = options.tilings
    of_queries = [q, output, d_output, log_sums]
    dq, deltas = _launch(
        _query_gradient, options, query_tiling, queries, keys, of_queries, [k, v], [q, log_sums]
    )
    of_queries = [q, d_output, log_sums, deltas]
    dk, dv = _launch(
        _key_gradients, options, key_tiling, queries, keys, of_queries, [k, v], [k, v], False
    )
    return dq, dk, dv, None, None, d_sinks


def _in_base_e(log_sums: jax.Array) -> jax.Array:
    """From `[rows, heads, length]` to `[rows, length, heads, 1]`."""
    return log_sums.swapaxes(1, 2)[..., None] * math.log(2)


flash_attention.defvjp(_with_residuals, _backward)


# The kernels. A name that ends in `_ref` is whole along the length, and is read a block at a time.


def _forward(
    options: Options, loop: "_Loop", of_queries: list[Ref], of_keys: list[Ref], outputs: list[Ref]
) -> None:
    (q,) = (ref[...] for ref in of_queries)
    k_ref, v_ref = of_keys
    output_ref, log_sums_ref = outputs

    def add_block(block: pl.Slice, hide: Callable[..., jax.Array], carry: Any) -> Any:
        """The online softmax: what was summed is rescaled whenever the maximum grows."""
        output, maxima, sums = carry  # [queries, value depth], [queries], [queries]
        products, _ = options.capped(_dot(q, k_ref[block, :].T))  # [queries, keys]
        products = hide(products)
        new_maxima = jnp.maximum(maxima, products.max(1) * options.scale_to_base_2)
        weights = jnp.exp2(products * options.scale_to_base_2 - new_maxima[:, None])
        decay = jnp.exp2(maxima - new_maxima)
        output = output * decay[:, None] + _dot(weights.astype(q.dtype), v_ref[block, :])
        return output, new_maxima, sums * decay + weights.sum(1)

    zeros = jnp.zeros(len(q), jnp.float32)
    start = jnp.zeros(output_ref.shape, jnp.float32), zeros + _LEAST_LOGIT, zeros
    output, maxima, sums = loop(add_block, start)
    sums = jnp.where(sums == 0, 1, sums)
    output_ref[...] = (output * (1 / sums)[:, None]).astype(output_ref.dtype)
    log_sums_ref[...] = maxima + jnp.log2(sums)


def _query_gradient(
    options: Options, loop: "_Loop", of_queries: list[Ref], of_keys: list[Ref], outputs: list[Ref]
) -> None:
    q, output, d_output, log_sums = (ref[...] for ref in of_queries)
    k_ref, v_ref = of_keys
    dq_ref, deltas_ref = outputs
    deltas = (output.astype(jnp.float32) * d_output.astype(jnp.float32)).sum(1)  # [queries]

    def add_block(block: pl.Slice, hide: Callable[..., jax.Array], dq: jax.Array) -> jax.Array:
        k, v = k_ref[block, :], v_ref[block, :]
        products, slopes = options.capped(_dot(q, k.T))  # [queries, keys]
        weights = jnp.exp2(hide(products) * options.scale_to_base_2 - log_sums[:, None])
        d_logits = slopes * weights * (_dot(d_output, v.T) - deltas[:, None])
        return dq + _dot(d_logits.astype(k.dtype), k)

    dq = loop(add_block, jnp.zeros(q.shape, jnp.float32))
    dq_ref[...] = (dq * options.scale).astype(dq_ref.dtype)
    deltas_ref[...] = deltas


def _key_gradients(
    options: Options, loop: "_Loop", of_queries: list[Ref], of_keys: list[Ref], outputs: list[Ref]
) -> None:
    q_ref, d_output_ref, log_sums_ref, deltas_ref = of_queries  # Of all the heads.
    k, v = (ref[...] for ref in of_keys)
    dk_ref, dv_ref = outputs
    group = q_ref.shape[1] // pl.num_programs(1)
    first_head = pl.program_id(1) * group

    def add_head(head: jax.Array, carry: Any) -> Any:
        def add_block(block: pl.Slice, hide: Callable[..., jax.Array], carry: Any) -> Any:
            dk, dv = carry
            q, d_output = q_ref[block, head, :], d_output_ref[block, head, :]
            log_sums, deltas = log_sums_ref[head, block], deltas_ref[head, block]
            products, slopes = options.capped(_dot(k, q.T))  # [keys, queries]
            weights = jnp.exp2(hide(products) * options.scale_to_base_2 - log_sums[None, :])
            dv += _dot(weights.astype(v.dtype), d_output)
            d_logits = slopes * weights * (_dot(v, d_output.T) - deltas[None, :])
            return dk + _dot(d_logits.astype(q.dtype), q), dv

        return loop(add_block, carry)

    zeros = jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32)
    dk, dv = jax.lax.fori_loop(0, group, lambda i, carry: add_head(first_head + i, carry), zeros)
    dk_ref[...] = (dk * options.scale).astype(dk_ref.dtype)
    dv_ref[...] = dv.astype(dv_ref.dtype)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


# What the kernels share.


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A program's loop over the blocks of the other side: the keys, if it owns queries."""

    span: Ref  # [4]
    own: Tokens  # Refs of [block].
    others: Tokens  # Refs of [length].
    block_size: int
    is_visible: Callable[[Tokens, Tokens], jax.Array]  # Of its own tokens and the others.

    def __call__(self, add_block: Callable[..., Any], carry: Any) -> Any:
        """Folds `add_block(block, hide, carry)` over the span. `hide` masks a block of logits."""
        start, whole_start, whole_stop, stop = (self.span[i] for i in range(4))
        own = Tokens(*(ref[...][:, None] for ref in self.own))

        def add_whole(index: jax.Array, carry: Any) -> Any:
            return add_block(self._block(index), lambda logits: logits, carry)

        def add_partial(count: jax.Array, carry: Any) -> Any:
            block = self._block(jnp.where(count < whole_start, count, count + num_whole))
            others = Tokens(*(ref[block][None, :] for ref in self.others))
            visible = self.is_visible(own, others)
            return add_block(block, lambda logits: jnp.where(visible, logits, -jnp.inf), carry)

        num_whole = whole_stop - whole_start
        carry = jax.lax.fori_loop(whole_start, whole_stop, add_whole, carry)
        return jax.lax.fori_loop(start, stop - num_whole, add_partial, carry)

    def _block(self, index: jax.Array) -> pl.Slice:
        return pl.Slice(index * self.block_size, self.block_size)


def _launch(
    kernel: Callable[..., None],
    options: Options,
    tiling: Tiling,
    queries: Tokens,
    keys: Tokens,
    of_queries: list[jax.Array],
    of_keys: list[jax.Array],
    outputs_like: list[Any],
    by_query: bool = True,
) -> list[jax.Array]:
    """Runs a kernel on a grid of (blocks, heads, rows), of the queries or else of the keys.

    An array is `[rows, length, heads, depth]`, or a statistic of `[rows, heads, length]`.
    """
    own, others = (queries, keys) if by_query else (keys, queries)
    own_size, other_size = tiling[:2] if by_query else (tiling.keys, tiling.queries)
    rows, length, heads, _ = (of_queries if by_query else of_keys)[0].shape
    num_blocks = length // own_size

    def spec(shape: tuple[int | None, ...], index: Callable[..., Any]) -> pl.BlockSpec:
        # Under a causal mask the last queries have the most work, so they go first.
        if by_query:
            return pl.BlockSpec(shape, lambda i, head, row: index(num_blocks - 1 - i, head, row))
        return pl.BlockSpec(shape, index)

    def own_block(x: Any) -> pl.BlockSpec:
        if x.ndim == 3:
            return spec((None, None, own_size), lambda i, head, row: (row, head, i))
        return spec((None, own_size, None, x.shape[3]), lambda i, head, row: (row, i, head, 0))

    def shared_key_head(x: jax.Array) -> pl.BlockSpec:
        _, memory_length, key_heads, depth = x.shape
        group = heads // key_heads
        shape = (None, memory_length, None, depth)
        return spec(shape, lambda i, head, row: (row, 0, jax.lax.div(head, group), 0))

    def whole_row(x: jax.Array) -> Any:
        return spec((None, *x.shape[1:]), lambda i, head, row: (row,) + (0,) * (x.ndim - 1))

    def mask(own: Tokens, others: Tokens) -> jax.Array:
        queries, keys = (own, others) if by_query else (others, own)
        return is_visible(queries, keys, options.reach)

    def program(span: Ref, own: Tokens, others: Tokens, *arrays: list[Ref]) -> None:
        kernel(options, _Loop(span, own, others, other_size, mask), *arrays)

    own_tokens: Any = spec((None, own_size), lambda i, head, row: (row, i))
    call = pl.pallas_call(
        program,
        out_shape=[[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs_like]],
        grid=(num_blocks, heads, rows),
        in_specs=[
            spec((None, None, 4), lambda i, head, row: (row, i, 0)),
            Tokens(own_tokens, own_tokens),
            Tokens(*map(whole_row, others)),
            [own_block(x) if by_query else whole_row(x) for x in of_queries],
            [shared_key_head(x) if by_query else own_block(x) for x in of_keys],
        ],
        out_specs=[[own_block(x) for x in outputs_like]],
        compiler_params=pltriton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
        interpret=options.interpret,
        name=f"attention{kernel.__name__}",
    )
    spans = block_spans(queries, keys, options.reach, tiling[:2], by_query)
    passes = 1 if kernel is _forward else ATTENTION_BACKWARD / 2
    with takes(passes * options.flops, options.compute_capability, attends=True):
        return call(spans, own, others, of_queries, of_keys)[0]
