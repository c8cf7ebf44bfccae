"""cuDNN as a `Kernel`: what it can do, and its two ways to take a mask."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from meshtrain.language import Dimension, Shape
from meshtrain.language.graph import Operation, Tensor
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.lowering.kernels.blockwise import attend_in_blocks
from meshtrain.lowering.kernels.cudnn.packed import PackedPasses, Segments, bound
from meshtrain.lowering.kernels.cudnn.primitives import LARGEST_OFFSET, QKV, Mask, Passes
from meshtrain.lowering.kernels.heavy import Footprint, InnerArray
from meshtrain.lowering.kernels.kernel import ATTENTION_RESIDUALS, AttentionCall, Kernel, Operands
from meshtrain.lowering.kernels.operands import Flattener, extra_operands
from meshtrain.lowering.sharding.sharder import Sharder

_WITH_WIDE_HEADS = (9, 10)  # Hopper and the data centre's Blackwell.
_RARE_BLOCK = 32  # For ids that are not in runs. Every step reserves this path's memory.


class Cudnn(Kernel):
    """The fastest kernel for GPUs. It skips what a causal mask, a window and packing hide."""

    name = "cudnn"
    platform = "gpu"
    errors = "cudnn|fmha"

    def obstacles(self, call: AttentionCall) -> list[str]:
        local = call.local
        only_filled_hides = call.reads_a_cache and not _is_packed(local)
        obstacles = _obstacles_of_any_mask(call, ["filled"] if only_filled_hides else [])
        if local.window is not None and not local.causal:
            obstacles.append("a window on both sides")
        if call.length_axes and (local.causal or _is_packed(local)):
            obstacles.append("queries that are split between devices")
        elif not _is_self_attention(call):
            obstacles.append("a mask between two sequences")
        if _is_packed(local) and local.shapes["q"].size > LARGEST_OFFSET:
            obstacles.append("so many packed queries on one device")
        return obstacles

    def lower(self, call: AttentionCall, sharder: Sharder) -> Callable[..., Any]:
        local = call.local
        passes = _passes(call, local.causal, local.window)
        packed = PackedPasses(passes, functools.partial(_attend_by_any_ids, passes))

        def attend(operands: Operands) -> jax.Array:
            if _is_packed(local):
                return _attend(local, operands, packed, lambda segments: segments)
            filled = None
            if "filled" in operands:
                flattener = Flattener(local)
                filled = flattener.joined(operands, "filled", flattener.rows).astype(jnp.int32)
            return _attend(local, operands, passes, lambda _: Mask(filled=filled))

        return call.on_each_device(sharder, attend)

    def footprint(self, call: AttentionCall) -> Footprint:
        """It holds no logits and no mask, but a row of statistics for each document."""
        whole = call.whole
        documents = Dimension("_documents", bound(whole.length.size) if _is_packed(whole) else 1)
        statistics = InnerArray("statistics", whole.shapes["q"] - whole.key_dim + documents, 4)
        return Footprint(residuals=call.inputs_and_output, saved=(statistics,))


class MaskedCudnn(Cudnn):
    """cuDNN with any mask, as a dense array. Its memory is quadratic in the sequence length."""

    name = "cudnn_masked"

    def obstacles(self, call: AttentionCall) -> list[str]:
        lengths = call.local.length, call.local.memory_length
        return _obstacles_of_any_mask(call) + [f"{x}, which is odd" for x in lengths if x.size % 2]

    def lower(self, call: AttentionCall, sharder: Sharder) -> Callable[..., Any]:
        local, passes = call.local, _passes(call, causal=False, window=None)

        def attend(operands: Operands) -> jax.Array:
            def dense_mask(segments: Segments | None) -> Mask:
                masks = [x[None] for x in local.distance_masks(operands.get("offset", 0))]
                if segments:
                    query_ids, key_ids = segments
                    masks.append(query_ids[:, :, None] == key_ids[:, None, :])
                visible = functools.reduce(operator.and_, masks)[:, None] if masks else None
                return Mask(visible=visible)

            return _attend(local, operands, passes, dense_mask)

        return call.on_each_device(sharder, attend)

    def footprint(self, call: AttentionCall) -> Footprint:
        """The heads share the mask, which becomes a bias of the queries' type."""
        whole = call.whole
        shape = Flattener(whole).rows + [whole.length, whole.memory_length]
        return Footprint(
            residuals=call.inputs_and_output,
            saved=(InnerArray("statistics", whole.shapes["q"] - whole.key_dim, itemsize=4),),
            scratch=(InnerArray("mask", shape, call.operation.inputs[0].dtype.itemsize),),
            slowdown=2 if whole.causal else 1,  # It skips no block.
        )


def _passes(call: AttentionCall, causal: bool, window: int | None) -> Passes:
    flops = call.flops_of(call.local) * (2 if call.whole.causal and not causal else 1)
    return Passes(call.local.scale, causal, window, flops, call.target.compute_capability)


def _obstacles_of_any_mask(call: AttentionCall, operands: Sequence[str] = ()) -> list[str]:
    local, key_dim, capability = call.local, call.local.key_dim, call.target.compute_capability
    dtype = call.operation.inputs[0].dtype
    largest_head = 256 if int(capability) in _WITH_WIDE_HEADS else 128
    obstacles = extra_operands(local, but_for=operands)
    if local.soft_cap:
        obstacles.append("a soft cap")
    if dtype not in (jnp.bfloat16, jnp.float16):
        obstacles.append(str(dtype))
    if key_dim.size % 8 != 0 or key_dim.size > largest_head:
        obstacles.append(f"{key_dim}, not a multiple of 8 up to {largest_head}")
    if Flattener(local).value_dims.size != key_dim.size:
        obstacles.append("values of another size than the keys")
    if not call.target.is_a100_or_later:
        obstacles.append("any device but an NVIDIA GPU from the A100 on")
    return obstacles


def _is_packed(attention: PlainAttention) -> bool:
    return "query_segments" in attention.shapes


def _is_self_attention(call: AttentionCall) -> bool:
    """Whether the keys are the queries' own tokens, as far as the mask depends on that."""
    whole = call.whole
    if whole.causal:
        return whole.length.size == whole.memory_length.size
    if not _is_packed(whole):
        return True
    inputs = dict(zip(whole.shapes, call.operation.inputs, strict=True))
    return _before_renaming(inputs["query_segments"]) is _before_renaming(inputs["key_segments"])


def _before_renaming(x: Tensor) -> Operation:
    """The operation that made the values of `x`. `packed.py` checks the ids themselves."""
    while x.operation.kind == "reshape" and len(x.operation.inputs) == 1:
        (x,) = x.operation.inputs
    return x.operation


def _attend(
    local: PlainAttention,
    operands: Operands,
    passes: Passes | PackedPasses,
    mask_of: Callable[[Any], Any],
) -> jax.Array:
    """Attends over one device's operands. `mask_of` turns any segments into what `passes` take."""
    # A pipeline maps attention over its stages, of which a device has one.
    forward, backward = sequential_vmap(passes.forward), sequential_vmap(passes.backward)

    def with_residuals(qkv: QKV, mask: Any) -> tuple[jax.Array, Any]:
        output, statistics = (checkpoint_name(x, ATTENTION_RESIDUALS) for x in forward(qkv, mask))
        return output, (qkv, mask, output, statistics)

    attend = jax.custom_vjp(lambda qkv, mask: forward(qkv, mask)[0])
    attend.defvjp(with_residuals, lambda saved, d_output: (backward(*saved, d_output), None))

    flattener = Flattener(local)
    q, k, v, segments = flattener.flatten(operands)
    qkv = tuple(x.astype(q.dtype).swapaxes(1, 2) for x in (q, k, v))
    if (sinks := flattener.sinks(operands)) is not None:
        qkv += (jnp.broadcast_to(sinks[:, None], (*qkv[0].shape[:3], 1)),)
    return flattener.unflatten(attend(qkv, mask_of(segments)).swapaxes(1, 2))


def _attend_by_any_ids(passes: Passes, qkv: QKV, segments: Segments) -> jax.Array:
    """What `passes` stand for, in plain JAX."""
    names = {
        "q": ("rows", "length", "heads", "depth"),
        "k": ("rows", "memory", "key_heads", "depth"),
        "v": ("rows", "memory", "key_heads", "value_depth"),
        "query_segments": ("rows", "length"),
        "key_segments": ("rows", "memory"),
        "sinks": ("rows", "length", "heads"),
    }
    arrays = *qkv[:3], *segments, *(sinks[..., 0] for sinks in qkv[3:])
    operands = dict(zip(names, arrays, strict=False))
    shapes = {name: Shape(zip(names[name], x.shape, strict=True)) for name, x in operands.items()}
    q, k, v = shapes["q"], shapes["k"], shapes["v"]
    attention = PlainAttention(
        shapes=shapes,
        output_shape=q - "depth" + v["value_depth"],
        length=q["length"],
        memory_length=k["memory"],
        key_dim=q["depth"],
        grouped_heads=(q["heads"], k["key_heads"]),
        scale=passes.scale,
        causal=passes.causal,
        window=passes.window,
    )
    return attend_in_blocks(attention, operands, _RARE_BLOCK, in_spans=False)
