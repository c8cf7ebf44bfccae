"""Splash attention: JAX's Pallas kernel for TPUs, which skips the blocks that a mask hides.

Two choices decide its speed. Larger blocks keep the matrix units busier, but need more of the
chip's vector memory (VMEM) than the compiler lets one operation have by default. And one fused
kernel for the backward pass computes the logits once where two would compute them twice, but it
writes a whole gradient of the queries for each block of keys, to be summed afterwards.

For causal attention on a v6e, in bfloat16 with heads of 128:

    length    block    scoped VMEM    backward pass
    2,048     512      the default    fused, with 4 partial gradients
    8,192     2,048    96 MiB         fused, with 4
    32,768    2,048    96 MiB         two kernels, since 16 would take too much memory
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gin
import jax

from meshtrain.language import Dimension
from meshtrain.language.errors import UserError
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.lowering.kernels.heavy import Footprint, InnerArray
from meshtrain.lowering.kernels.kernel import ATTENTION_RESIDUALS, AttentionCall, Kernel, Operands
from meshtrain.lowering.kernels.operands import TPU_LANES, Flattener, extra_operands, whole_lanes
from meshtrain.lowering.sharding.layout import Axes
from meshtrain.lowering.sharding.sharder import Sharder

_SAFE_BLOCK = 512  # It fits every TPU's default limit on scoped VMEM.
_MOST_PARTIAL_GRADIENTS = 8
# A block that the mask's edge crosses is computed whole. With 4 along the keys that a query sees,
# that adds a quarter to the work.
_FEWEST_BLOCKS_IN_REACH = 4


class _Recipe(NamedTuple):
    """What is published as working on a chip with the fused backward kernel."""

    block: int
    scoped_vmem_kib: int
    head_bytes: int  # Of one head of one token.

    def vmem_kib(self, block: int, head_bytes: int) -> float:
        """An upper bound on what a smaller block needs, with heads that may be wider."""
        return self.scoped_vmem_kib * block / self.block * max(1, head_bytes / self.head_bytes)


# MaxText trains Llama 3.1 8B so on both chips: see its benchmarks/maxtext_v5e_model_configs.py and
# maxtext_trillium_model_configs.py. The keys are JAX's `device_kind`, which has two spellings.
_RECIPES = dict.fromkeys(
    ["TPU v5 lite", "TPU v5e", "TPU v6 lite", "TPU v6e"],
    _Recipe(block=2048, scoped_vmem_kib=96 * 1024, head_bytes=256),
)


class _Tiling(NamedTuple):
    queries: int  # In a block.
    keys: int
    fused_backward: bool


@gin.register
@dataclasses.dataclass(frozen=True)
class Splash(Kernel):
    """The kernel for TPUs. If it is named on other devices, Pallas interprets it.

    `ATTENTION_KERNEL = @Splash()` lets these two be set. By default both are chosen from the chip,
    the lengths and the width of a head.

    Args:
        block: The most queries, and the most keys, in a block.
        fused_backward: Whether the backward pass is one kernel and not two.
    """

    block: int | None = None
    fused_backward: bool | None = None

    name = "splash"
    platform = "tpu"
    errors = "splash|mosaic|vmem"
    length_multiple = TPU_LANES

    def __post_init__(self) -> None:
        if self.block is not None and (self.block <= 0 or self.block % TPU_LANES != 0):
            raise UserError(
                f"Splash.block must be a positive multiple of {TPU_LANES}, not {self.block}"
            )

    def obstacles(self, call: AttentionCall) -> list[str]:
        obstacles = extra_operands(call.local)
        for dim in (call.local.length, call.local.memory_length):
            if dim.size % TPU_LANES != 0:
                obstacles.append(f"{dim}, not a multiple of {TPU_LANES}")
        return obstacles

    def lower(self, call: AttentionCall, sharder: Sharder) -> Callable[..., Any]:
        """Splash takes no offset. Each device is given the part of the mask for its own queries."""
        call = call.balanced(TPU_LANES)
        local, masked_kernel = call.local, self.masked_kernel(call)
        mask_sharding = sharder.sharding({"heads": (), "length": _mask_axes(call)})
        mask_specs = masked_kernel.manual_sharding_spec(mask_sharding)

        def on_shard(*arguments: Any) -> jax.Array:
            *arrays, local_kernel = arguments
            return _attend(local_kernel, local, dict(zip(local.shapes, arrays, strict=True)))

        function = call.shard_map(sharder, on_shard, [mask_specs])
        return lambda *arrays: function(*arrays, masked_kernel)

    def footprint(self, call: AttentionCall) -> Footprint:
        """It holds no logits. It wants each head's entries together, in whole rows of a tile."""
        whole, tiling = call.whole, self._tiling(call)
        padded_key_dim = whole_lanes(whole.key_dim.size)
        scratch = []
        if tiling.fused_backward:
            key_blocks = Dimension("_key_blocks", whole.memory_length.size // tiling.keys)
            shape = whole.shapes["q"].resize(whole.key_dim, padded_key_dim) + key_blocks
            scratch.append(InnerArray("partial gradients", shape, _itemsize(call)))
        recipe = _RECIPES.get(call.target.device_kind)
        has_large_blocks = max(tiling.queries, tiling.keys) > _SAFE_BLOCK
        return Footprint(
            residuals=call.inputs_and_output,
            saved=(InnerArray("statistics", whole.shapes["q"] - whole.key_dim, itemsize=4),),
            scratch=tuple(scratch),
            padded_sizes={whole.key_dim: padded_key_dim},
            swaps=call.swaps,
            scoped_vmem_kib=recipe.scoped_vmem_kib if recipe and has_large_blocks else 0,
        )

    def masked_kernel(self, call: AttentionCall) -> Any:
        """A callable pytree. Its leaves describe the mask, block by block, for all the queries."""
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        queries, keys, fused_backward = self._tiling(call)
        block_sizes = splash.BlockSizes(
            # The forward pass.
            block_q=queries,
            block_kv=keys,
            # The gradients of the keys and values and, if fused, of the queries.
            block_q_dkv=queries,
            block_kv_dkv=keys,
            use_fused_bwd_kernel=fused_backward,
            # Otherwise, the gradient of the queries.
            block_q_dq=None if fused_backward else queries,
            block_kv_dq=None if fused_backward else keys,
        )
        return splash.make_splash_mha(
            splash.MultiHeadMask([_mask(call)] * Flattener(call.local).heads.size),
            block_sizes=block_sizes,
            head_shards=1,
            q_seq_shards=call.layout.ways(_mask_axes(call)),
            attn_logits_soft_cap=call.whole.soft_cap,
            residual_checkpoint_name=ATTENTION_RESIDUALS,
            interpret=call.target.platform != "tpu",
        )

    def _tiling(self, call: AttentionCall) -> _Tiling:
        """The user's choices, or else ours. Only the block of queries depends on the layout."""
        block, memory_length = self.block or _largest_block(call), call.whole.memory_length.size
        queries, keys = _dividing(call.chunk.length.size, block), _dividing(memory_length, block)
        if self.fused_backward is not None:
            return _Tiling(queries, keys, self.fused_backward)
        fused_backward = (
            call.target.device_kind in _RECIPES
            and memory_length // keys <= _MOST_PARTIAL_GRADIENTS
            # It writes zeros for each block that it skips, and a narrow window skips nearly all.
            and 2 * _reach(call.whole) >= memory_length
        )
        return _Tiling(queries, keys, fused_backward)


@dataclasses.dataclass(frozen=True)
class SmallSplash(Splash):
    """Splash as every TPU should take it, for a compiler that refuses the chip's recipe."""

    block: int | None = _SAFE_BLOCK
    fused_backward: bool | None = False

    name = "splash_512"

    def suits(self, call: AttentionCall) -> bool:
        return self._tiling(call) != Splash()._tiling(call)


def _largest_block(call: AttentionCall) -> int:
    """The block of the chip's recipe, halved until it fits in VMEM and suits the mask."""
    recipe, whole = _RECIPES.get(call.target.device_kind), call.whole
    if recipe is None:
        return _SAFE_BLOCK
    head_size = max(whole.key_dim.size, Flattener(whole).value_dims.size)
    head_bytes = whole_lanes(head_size) * _itemsize(call)
    vmem_kib = min(call.target.scoped_vmem_kib, recipe.scoped_vmem_kib)
    fewest_blocks = _FEWEST_BLOCKS_IN_REACH if _hides_by_distance(whole) else 1

    block = recipe.block
    while block > _SAFE_BLOCK and (
        recipe.vmem_kib(block, head_bytes) > vmem_kib or block * fewest_blocks > _reach(whole)
    ):
        block //= 2
    return block


def _dividing(length: int, block: int) -> int:
    """The largest multiple of `TPU_LANES`, up to `block`, that divides `length` if any does."""
    sizes = range(block, 0, -TPU_LANES)
    return next((size for size in sizes if length % size == 0), TPU_LANES)


def _reach(attention: PlainAttention) -> int:
    """The most keys that a query sees on one side."""
    memory_length = attention.memory_length.size
    return min(attention.window or memory_length, memory_length)


def _itemsize(call: AttentionCall) -> int:
    return call.operation.inputs[0].dtype.itemsize


def _hides_by_distance(attention: PlainAttention) -> bool:
    return attention.causal or attention.window is not None


def _mask_axes(call: AttentionCall) -> Axes:
    """The mesh axes along which devices have different masks."""
    return call.length_axes if _hides_by_distance(call.whole) else ()


def _mask(call: AttentionCall) -> Any:
    """One head's mask, with the rows of each device along `_mask_axes` in turn."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    whole = call.whole
    if not _hides_by_distance(whole):
        return splash.FullMask((call.local.length.size, whole.memory_length.size))
    shape = (whole.length.size, whole.memory_length.size)
    mask: Any
    if whole.window is None:
        mask = splash.CausalMask(shape)
    else:
        keys_before = whole.window - 1
        mask = splash.LocalMask(shape, (keys_before, 0 if whole.causal else keys_before), offset=0)
    mask.q_sequence = call.query_positions.ravel()  # The mask is computed from these.
    return mask


def _attend(masked_kernel: Any, local: PlainAttention, operands: Operands) -> jax.Array:
    from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds

    flattener = Flattener(local)
    q, k, v, segments = flattener.flatten(operands)
    segment_ids = SegmentIds(*segments) if segments else None
    # The kernel takes one row, `[heads, length, key_dim]`, and does not scale the logits.
    attend = functools.partial(masked_kernel, sinks=flattener.sinks(operands))
    return flattener.unflatten(jax.vmap(attend)(q * local.scale, k, v, segment_ids))
