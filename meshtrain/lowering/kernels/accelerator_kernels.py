"""JAX's fused attention kernels, splash for TPUs and cuDNN for GPUs, on one device's arrays."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.language import Shape
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.language.tensor import align

TPU_LANES = 128
_SPLASH_BLOCK = 512
_CUDNN_LARGEST_HEAD = 128


class _Frame:
    """Joins any named dimensions into the rows and the heads that a kernel takes."""

    def __init__(self, plain: PlainAttention) -> None:
        self.plain, self.shapes = plain, plain.grouped_shapes
        q, k, v = (self.shapes[name] for name in "qkv")
        outer = q - [plain.length, plain.key_dim]
        segments = [self.shapes[name] for name in self.shapes if name.endswith("_segments")]
        self.rows = Shape([dim for dim in outer if any(dim in shape for shape in segments)])
        self.key_heads = Shape([dim for dim in outer - self.rows if dim in k or dim in v])
        self.heads = self.key_heads + (outer - self.rows - self.key_heads)
        self.value_dims = v - outer - plain.memory_length

    def arguments(self, given: dict[str, jax.Array]) -> list[jax.Array]:
        """Queries, keys and values as `[rows, heads, length, depth]`, then any segment ids."""
        length, memory, depth = self.plain.length, self.plain.memory_length, self.plain.key_dim
        groups: dict[str, tuple[Any, ...]] = {
            "q": (self.rows, self.heads, length, depth),
            "k": (self.rows, self.key_heads, memory, depth),
            "v": (self.rows, self.key_heads, memory, self.value_dims),
            "query_segments": (self.rows, length),
            "key_segments": (self.rows, memory),
        }
        arrays = []
        for name in filter(given.__contains__, groups):
            parts, shape = [Shape(part) for part in groups[name]], self.shapes[name]
            target = functools.reduce(operator.add, parts)
            aligned = align(given[name].reshape(shape.sizes), shape, target)
            arrays.append(jnp.broadcast_to(aligned, target.sizes).reshape([p.size for p in parts]))
        return arrays

    def output(self, array: jax.Array) -> jax.Array:
        shape = self.rows + self.heads + self.plain.length + self.value_dims
        output = self.plain.output_shape
        return align(array.reshape(shape.sizes), shape, self.plain.grouped(output)).reshape(
            output.sizes
        )


def _extra_operands(plain: PlainAttention) -> Iterator[str]:
    labels = {"bias": "a bias", "kept": "dropout of its weights", "offset": "a cache"}
    return (label for name, label in labels.items() if name in plain.shapes)


def splash_obstacles(local: PlainAttention) -> list[str]:
    lengths = (local.length, local.memory_length)
    odd = [f"{dim}, not a multiple of {TPU_LANES}" for dim in lengths if dim.size % TPU_LANES]
    return [*_extra_operands(local), *odd]


def splash_kernel(local: PlainAttention, length_ways: int, interpret: bool) -> Any:
    """A pytree whose leaves describe the mask, block by block, for all the shards of `length`."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    sizes = local.length.size * length_ways, local.memory_length.size
    if local.window is not None:
        reach = local.window - 1
        mask: Any = splash.LocalMask(sizes, (reach, 0 if local.causal else reach), offset=0)
    else:
        mask = splash.CausalMask(sizes) if local.causal else splash.FullMask(sizes)
    q, kv = (math.gcd(dim.size, _SPLASH_BLOCK) for dim in (local.length, local.memory_length))
    return splash.make_splash_mha(
        splash.MultiHeadMask([mask] * _Frame(local).heads.size),
        block_sizes=splash.BlockSizes(q, kv, kv, q, kv, kv, q, kv),
        head_shards=1,
        q_seq_shards=length_ways,
        interpret=interpret,
    )


def splash_attention(kernel: Any, local: PlainAttention, given: dict[str, jax.Array]) -> jax.Array:
    from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds

    frame = _Frame(local)
    q, k, v, *segments = frame.arguments(given)
    ids = SegmentIds(*segments) if segments else None
    return frame.output(jax.vmap(kernel)(q * local.scale, k, v, ids))


def cudnn_obstacles(local: PlainAttention, dtype: Any) -> list[str]:
    depth, obstacles = local.key_dim, list(_extra_operands(local))
    if dtype not in (jnp.bfloat16, jnp.float16):
        obstacles.append(str(dtype))
    if depth.size % 8 or depth.size > _CUDNN_LARGEST_HEAD:
        obstacles.append(f"{depth}, not a multiple of 8 up to {_CUDNN_LARGEST_HEAD}")
    if _Frame(local).value_dims.size != depth.size:
        obstacles.append("values of another size than the keys")
    return obstacles + [
        f"{d}, which is odd" for d in (local.length, local.memory_length) if d.size % 2
    ]


def cudnn_attention(
    local: PlainAttention, given: dict[str, jax.Array], implementation: Any = "cudnn"
) -> jax.Array:
    """cuDNN skips the blocks that a plain causal mask hides. Any other mask goes in as an array."""
    frame = _Frame(local)
    q, k, v, *segments = frame.arguments(given)
    is_causal = local.causal and "offset" not in given
    masks = local.distance_masks(given.get("offset", 0))[is_causal:]
    if segments:
        masks.append(segments[0][:, None, :, None] == segments[1][:, None, None, :])
    attended = jax.nn.dot_product_attention(
        q.swapaxes(1, 2),
        k.swapaxes(1, 2),
        v.swapaxes(1, 2),
        mask=functools.reduce(operator.and_, masks) if masks else None,
        scale=local.scale,
        is_causal=is_causal,
        implementation=implementation,
    )
    return frame.output(attended.swapaxes(1, 2))


def cudnn_attention_in_a_stage(local: PlainAttention, given: dict[str, jax.Array]) -> jax.Array:
    """`cudnn_attention` under a pipeline's `vmap`, of whose stages each device has one.

    JAX's batching rule for cuDNN fails on a mask that the heads share. So the kernel is called for
    each stage in turn, and never sees the `vmap`.
    """
    attend = functools.partial(cudnn_attention, local)
    mapped = jax.custom_batching.custom_vmap(attend)

    @mapped.def_vmap
    def each_stage(_: int, is_batched: Any, arrays: dict[str, jax.Array]) -> tuple[jax.Array, bool]:
        by_stage = {name: x for name, x in arrays.items() if is_batched[0][name]}
        return jax.lax.map(lambda own: attend(arrays | own), by_stage), True

    return mapped(given)
