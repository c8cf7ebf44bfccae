"""The flash kernels as a `Kernel`: what they can do, their tilings, and the padding they need."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.lowering.kernels.heavy import Footprint
from meshtrain.lowering.kernels.kernel import AttentionCall, Kernel, Operands
from meshtrain.lowering.kernels.operands import Flattener, extra_operands
from meshtrain.lowering.kernels.triton import backend_obstacles
from meshtrain.lowering.kernels.triton.visibility import Reach, Tokens
from meshtrain.lowering.sharding.sharder import Sharder

_LARGEST_HEAD = 256
_SMALLEST_HEAD = 16  # That a tensor core multiplies.
_FILLER_SEGMENT = -(2**31)  # Of the tokens that fill the last block. No real query sees them.

# By the most bytes in one head of one token: a `Tiling` for each of the three kernels. They fit the
# 99 KiB of shared memory that an L4 or an RTX card has.
_TILINGS = {
    128: ((128, 64, 4, 3), (128, 64, 4, 3), (64, 128, 4, 3)),
    256: ((128, 32, 8, 3), (128, 32, 8, 3), (32, 128, 8, 2)),
    512: ((64, 16, 4, 2), (64, 16, 4, 2), (16, 64, 8, 2)),
    1024: ((32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1)),
}
_SLOWDOWN = 1.65  # Published times of such kernels on an H100, over cuDNN's.


class Triton(Kernel):
    """For GPUs, where cuDNN has no kernel. If it is named on other devices, it is interpreted."""

    name = "triton"
    platform = "gpu"
    errors = "triton|shared memory"

    def obstacles(self, call: AttentionCall) -> list[str]:
        local = call.local
        obstacles = extra_operands(local) + backend_obstacles(call.target)
        if max(local.key_dim.size, Flattener(local).value_dims.size) > _LARGEST_HEAD:
            obstacles.append(f"heads of more than {_LARGEST_HEAD} entries")
        if local.scale <= 0:
            obstacles.append("a scale that is not positive")
        return obstacles

    def lower(self, call: AttentionCall, sharder: Sharder) -> Callable[..., Any]:
        interpret = call.target.platform != self.platform
        call = call.balanced()
        return call.on_each_device(sharder, functools.partial(_attend, call, interpret))

    def footprint(self, call: AttentionCall) -> Footprint:
        """It holds no logits and no mask."""
        return Footprint(call.inputs_and_output, swaps=call.swaps, slowdown=_SLOWDOWN)


def _attend(call: AttentionCall, interpret: bool, operands: Operands) -> jax.Array:
    from meshtrain.lowering.kernels.triton.flash import Options, Tiling, Tilings, flash_attention

    local = call.chunk
    flattener = Flattener(local)
    q, k, v, segments = flattener.flatten(operands)
    (rows, _, length, _), (_, _, memory_length, value_depth) = q.shape, v.shape
    if segments is None:
        segments = jnp.ones((rows, length)), jnp.ones((rows, memory_length))

    widest = q.dtype.itemsize * _padded_depth(max(q.shape[-1], value_depth))
    sizes = next(sizes for most, sizes in _TILINGS.items() if widest <= most)
    tilings = Tilings(*(Tiling(*each) for each in sizes))
    block = max(max(tiling.queries, tiling.keys) for tiling in tilings)
    reach = Reach.of(local.causal, local.window)
    work = _SLOWDOWN * call.flops_of(local), call.target.compute_capability
    output = flash_attention(
        Options(local.scale, reach, tilings, interpret, local.soft_cap, *work),
        *(_padded(x.astype(q.dtype).swapaxes(1, 2), block) for x in (q, k, v)),
        _tokens(segments[0], operands.get("offset", 0), block),
        _tokens(segments[1], 0, block),
        flattener.sinks(operands),
    )
    return flattener.unflatten(output[:, :length, :, :value_depth].swapaxes(1, 2))


def _padded_depth(depth: int) -> int:
    """Triton's arrays have sizes that are powers of 2."""
    return max(_SMALLEST_HEAD, 2 ** math.ceil(math.log2(depth)))


def _padded(x: jax.Array, block: int) -> jax.Array:
    """`[rows, length, heads, depth]`, with zeros up to whole blocks and a depth that Triton has."""
    _, length, _, depth = x.shape
    return jnp.pad(x, [(0, 0), (0, -length % block), (0, 0), (0, _padded_depth(depth) - depth)])


def _tokens(segments: jax.Array, first_position: jax.Array | int, block: int) -> Tokens:
    """The tokens of `[rows, length]` segment ids, filled up to whole blocks."""
    filling = [(0, 0), (0, -segments.shape[1] % block)]
    segments = jnp.pad(segments.astype(jnp.int32), filling, constant_values=_FILLER_SEGMENT)
    positions = first_position + jax.lax.broadcasted_iota(jnp.int32, segments.shape, 1)
    return Tokens(positions, segments)
