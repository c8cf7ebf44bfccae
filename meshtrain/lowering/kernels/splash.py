"""Splash attention: JAX's Pallas kernel for TPUs, which skips the blocks that a mask hides."""

import math
from collections.abc import Callable
from typing import Any

import jax

from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.lowering.kernels.heavy import Footprint
from meshtrain.lowering.kernels.kernel import AttentionCall, Kernel, Operands
from meshtrain.lowering.kernels.operands import TPU_LANES, Flattener, extra_operands, whole_lanes
from meshtrain.lowering.sharding.sharder import Sharder

_LARGEST_BLOCK = 512


class Splash(Kernel):
    """The kernel for TPUs. If it is named on other devices, Pallas interprets it."""

    name = "splash"
    platform = "tpu"
    length_multiple = TPU_LANES

    def obstacles(self, call: AttentionCall) -> list[str]:
        obstacles = extra_operands(call.local)
        for dim in (call.local.length, call.local.memory_length):
            if dim.size % TPU_LANES != 0:
                obstacles.append(f"{dim}, not a multiple of {TPU_LANES}")
        return obstacles

    def lower(self, call: AttentionCall, sharder: Sharder) -> Callable[..., Any]:
        """Splash takes no offset. Each device is given the part of the mask for its own queries."""
        local = call.local
        # With nothing hidden by distance, every device has the same mask.
        mask_axes = call.length_axes if local.causal or local.window else ()
        masked_kernel = _masked_kernel(
            local, call.layout.ways(mask_axes), interpret=call.platform != "tpu"
        )
        mask_sharding = sharder.sharding({"heads": (), "length": mask_axes})
        mask_specs = masked_kernel.manual_sharding_spec(mask_sharding)

        def on_shard(*arguments: Any) -> jax.Array:
            *arrays, local_kernel = arguments
            return _attend(local_kernel, local, dict(zip(local.shapes, arrays, strict=True)))

        function = call.shard_map(sharder, on_shard, [mask_specs])
        return lambda *arrays: function(*arrays, masked_kernel)

    def footprint(self, call: AttentionCall) -> Footprint:
        """It holds no logits. It wants each head's entries together, in whole rows of a tile."""
        key_dim = call.whole.key_dim
        return Footprint(
            residuals=call.inputs_and_output, padded_sizes={key_dim: whole_lanes(key_dim.size)}
        )


def _masked_kernel(local: PlainAttention, query_shards: int, interpret: bool) -> Any:
    """A callable pytree. Its leaves describe the mask, block by block, for all the queries."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    mask_shape = (local.length.size * query_shards, local.memory_length.size)
    mask: Any
    if local.window is not None:
        keys_before = local.window - 1
        keys_after = 0 if local.causal else keys_before
        mask = splash.LocalMask(mask_shape, (keys_before, keys_after), offset=0)
    elif local.causal:
        mask = splash.CausalMask(mask_shape)
    else:
        mask = splash.FullMask(mask_shape)

    query_block = math.gcd(local.length.size, _LARGEST_BLOCK)
    key_block = math.gcd(local.memory_length.size, _LARGEST_BLOCK)
    block_sizes = splash.BlockSizes(
        # The forward pass.
        block_q=query_block,
        block_kv=key_block,
        block_kv_compute=key_block,
        # The gradients of the keys and values.
        block_q_dkv=query_block,
        block_kv_dkv=key_block,
        block_kv_dkv_compute=key_block,
        # The gradient of the queries.
        block_q_dq=query_block,
        block_kv_dq=key_block,
    )
    return splash.make_splash_mha(
        splash.MultiHeadMask([mask] * Flattener(local).heads.size),
        block_sizes=block_sizes,
        head_shards=1,
        q_seq_shards=query_shards,
        interpret=interpret,
    )


def _attend(masked_kernel: Any, local: PlainAttention, operands: Operands) -> jax.Array:
    from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds

    flattener = Flattener(local)
    q, k, v, segments = flattener.flatten(operands)
    segment_ids = SegmentIds(*segments) if segments else None
    # The kernel takes one row, `[heads, length, key_dim]`, and does not scale the logits.
    return flattener.unflatten(jax.vmap(masked_kernel)(q * local.scale, k, v, segment_ids))
