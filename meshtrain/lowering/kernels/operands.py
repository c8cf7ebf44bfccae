"""Attention's named arrays, rearranged as the fused kernels take them."""

import functools
import math
import operator
from collections.abc import Container
from typing import NamedTuple

import jax
import jax.numpy as jnp

from meshtrain.language import Shape
from meshtrain.language.arrays import align
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.language.shapes import ShapeLike
from meshtrain.lowering.kernels.kernel import Operands

TPU_LANES = 128  # A TPU stores an array in tiles whose rows have this many entries.

_EXTRA_OPERANDS = {
    "bias": "a bias",
    "kept": "dropout of its weights",
    "offset": "an offset",
    "filled": "a cache",
}


def whole_lanes(size: int) -> int:
    """Rounds a size up to whole rows of a TPU's tile."""
    return math.ceil(size / TPU_LANES) * TPU_LANES


def extra_operands(attention: PlainAttention, but_for: Container[str] = ()) -> list[str]:
    """Describes its operands that most fused kernels lack, as obstacles."""
    names = [name for name in _EXTRA_OPERANDS if name in attention.shapes and name not in but_for]
    obstacles = [_EXTRA_OPERANDS[name] for name in names]
    if attention.grouped(attention.shapes.get("sinks", Shape())) - Flattener(attention).heads:
        obstacles.append("sinks that differ within a head")
    return obstacles


class FlatOperands(NamedTuple):
    q: jax.Array  # [rows, heads, length, key_dim]
    k: jax.Array  # [rows, key_heads, memory_length, key_dim]
    v: jax.Array  # [rows, key_heads, memory_length, value_dims]
    segments: tuple[jax.Array, jax.Array] | None  # [rows, length] and [rows, memory_length]


class Flattener:
    """Joins an attention's dimensions, however many, into the four axes that a kernel takes.

    Attributes:
        rows: The dimensions along which segment ids vary, such as the batch. With no ids, they are
            those before the length that the keys and values have too.
        key_heads: The other dimensions that queries share with keys or values.
        heads: `key_heads`, and then the dimensions that only the queries have.
        value_dims: The dimensions of one value.
    """

    def __init__(self, attention: PlainAttention) -> None:
        self._attention = attention
        self._shapes = attention.grouped_shapes
        q, k, v = self._shapes["q"], self._shapes["k"], self._shapes["v"]
        segments = [shape for name, shape in self._shapes.items() if name.endswith("_segments")]
        outer = q - [attention.length, attention.key_dim]

        self.rows = Shape([dim for dim in outer if any(dim in shape for shape in segments)])
        if not segments:
            leading = q.dims[: q.axis(attention.length)]
            self.rows = Shape([dim for dim in outer if dim in leading and dim in k and dim in v])
        self.key_heads = Shape([dim for dim in outer - self.rows if dim in k or dim in v])
        self.heads = self.key_heads + (outer - self.rows - self.key_heads)
        self.value_dims = v - outer - attention.memory_length

    def joined(self, operands: Operands, name: str, *axes: ShapeLike) -> jax.Array:
        """An operand with one axis for each group of dimensions in `axes`."""
        groups = [Shape(dims) for dims in axes]
        source, target = self._shapes[name], functools.reduce(operator.add, groups)
        aligned = align(operands[name].reshape(source.sizes), source, target)
        return jnp.broadcast_to(aligned, target.sizes).reshape([dims.size for dims in groups])

    def sinks(self, operands: Operands) -> jax.Array | None:
        """Float32 `[heads]`, if there are any."""
        if "sinks" not in operands:
            return None
        return self.joined(operands, "sinks", self.heads).astype(jnp.float32)

    def flatten(self, operands: Operands) -> FlatOperands:
        joined = functools.partial(self.joined, operands)
        length, memory = self._attention.length, self._attention.memory_length
        q = joined("q", self.rows, self.heads, length, self._attention.key_dim)
        k = joined("k", self.rows, self.key_heads, memory, self._attention.key_dim)
        v = joined("v", self.rows, self.key_heads, memory, self.value_dims)
        if "query_segments" not in operands:
            return FlatOperands(q, k, v, None)
        query_segments = joined("query_segments", self.rows, length)
        key_segments = joined("key_segments", self.rows, memory)
        return FlatOperands(q, k, v, (query_segments, key_segments))

    def unflatten(self, output: jax.Array) -> jax.Array:
        """A kernel's `[rows, heads, length, value_dims]`, in the operation's output shape."""
        source = self.rows + self.heads + self._attention.length + self.value_dims
        target = self._attention.output_shape
        aligned = align(output.reshape(source.sizes), source, self._attention.grouped(target))
        return aligned.reshape(target.sizes)
