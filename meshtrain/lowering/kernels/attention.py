"""Chooses the kernel of an attention operation, and runs it on each device's share."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Operation
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.lowering.kernels import accelerator_kernels as kernels
from meshtrain.lowering.kernels.blockwise import BLOCK_SIZE, blockwise_attention
from meshtrain.lowering.sharding.layout import Axes, Layout
from meshtrain.lowering.sharding.sharder import Sharder

KernelName = Literal["auto", "plain", "blockwise", "splash", "cudnn"]

FUSED_KERNELS = {"tpu": "splash", "gpu": "cudnn"}


class Choice(NamedTuple):
    name: str
    reason: str = ""  # Why it is not the target's own kernel.

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})" if self.reason else self.name


def kernel_axes(plain: PlainAttention, layout: Layout) -> dict[str, Axes]:
    """How a kernel's arrays are split. Each device has whole keys for its queries."""
    outer = plain.shapes["q"] - plain.key_dim
    axes = layout.split(outer)
    if plain.grouped_heads and plain.grouped_heads[1].size > 1:
        heads, key_heads = plain.grouped_heads
        # Query heads must lie with the key heads that they share.
        divides = key_heads.size % layout.ways(axes[heads.name]) == 0
        axes[heads.name] = axes[key_heads.name] = axes[heads.name] if divides else ()
    return axes


def local_attention(plain: PlainAttention, layout: Layout) -> PlainAttention:
    ways = {name: layout.ways(axes) for name, axes in kernel_axes(plain, layout).items()}
    every = plain.shapes["q"] | plain.shapes["k"]
    return plain.resized({name: size // ways.get(name, 1) for name, size in every})


def choose(operation: Operation, layout: Layout, platform: str, wanted: KernelName) -> Choice:
    """The target's fused kernel if it can do all that the operation asks; else a general one."""
    assert isinstance(operation.function, PlainAttention)
    local = local_attention(operation.function, layout)
    name = FUSED_KERNELS.get(platform, "") if wanted == "auto" else wanted
    obstacles = []
    if name == "splash":
        obstacles = kernels.splash_obstacles(local)
    elif name == "cudnn":
        obstacles = kernels.cudnn_obstacles(local, operation.inputs[0].dtype)
        if platform != "gpu":
            obstacles.append(f"a {platform.upper()}")
    if name and not obstacles:
        return Choice(name)
    reason = f"{name} does not work with {' or '.join(obstacles)}" if name else ""
    if wanted != "auto" and "offset" not in local.shapes:
        raise UserError(f"ATTENTION_KERNEL: {reason} ({operation.source}); use 'auto'")
    # Up to two blocks, the logits are small and not worth computing twice.
    return Choice("blockwise" if local.length.size > 2 * BLOCK_SIZE else "plain", reason)


def _is_in_a_pipeline(operation: Operation, layout: Layout) -> bool:
    stacks = [block.stack for block in operation.block.lineage if block.stack]
    return any(layout.ways_of(stack.name) > 1 for stack in stacks)


def fused_attention(
    operation: Operation, sharder: Sharder, wanted: KernelName
) -> Callable[..., Any] | None:
    """The operation's function for this target, or None if the plain form will do."""
    plain, layout, platform = operation.function, sharder.layout, sharder.mesh.platform
    assert isinstance(plain, PlainAttention)
    name = choose(operation, layout, platform, wanted).name
    if name == "plain":
        return None
    axes, local = kernel_axes(plain, layout), local_attention(plain, layout)
    length_axes = axes[plain.length.name]
    *inputs, output = (
        {dim: axes.get(dim, ()) for dim in shape.names}
        for shape in (*plain.shapes.values(), plain.output_shape)
    )

    def on_shard(*arrays: Any) -> jax.Array:
        given = dict(zip(plain.shapes, arrays, strict=False))
        if name == "splash":
            return kernels.splash_attention(arrays[-1], local, given)
        if length_axes:
            start = jax.lax.axis_index(length_axes) * local.length.size
            given["offset"] = given.get("offset", 0) + start
        if name == "blockwise":
            return blockwise_attention(local, given)
        if _is_in_a_pipeline(operation, layout):
            return kernels.cudnn_attention_in_a_stage(local, given)
        return kernels.cudnn_attention(local, given)

    if name != "splash":
        return sharder.per_shard(on_shard, inputs, [output], checked=False)
    # With nothing hidden by distance, every shard has the same mask.
    mask_axes = length_axes if plain.causal or plain.window else ()
    kernel = kernels.splash_kernel(local, layout.ways(mask_axes), interpret=platform != "tpu")
    masks = kernel.manual_sharding_spec(sharder.sharding({"heads": (), "length": mask_axes}))
    function = sharder.per_shard(on_shard, [*inputs, masks], [output], checked=False)
    return lambda *arrays: function(*arrays, kernel)
