"""Attention as one operation, so that a lowering sees its masks and can choose a kernel."""

import dataclasses
import functools
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from meshtrain.language.errors import UserError
from meshtrain.language.operations.randomness import dropout
from meshtrain.language.operations.reductions import contract
from meshtrain.language.operations.sources import ones
from meshtrain.language.shapes import Dimension, DimensionLike, Shape, ShapeLike
from meshtrain.language.tensor import Tensor, align, apply

# Finite, so that a query that may see nothing gives an average and not NaN.
_MASKED_LOGIT = -1e30


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    length: DimensionLike,
    memory_length: DimensionLike,
    key_dim: DimensionLike,
    grouped_heads: tuple[DimensionLike, DimensionLike] | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    segments: tuple[Tensor, Tensor] | None = None,
    offset: Tensor | None = None,
    dropout_rate: float = 0.0,
) -> Tensor:
    """`softmax(scale * q . k + bias) . v` over `memory_length`, with the softmax in float32.

    Args:
        grouped_heads: The heads of `q` and the fewer heads of `k` and `v`. Consecutive query heads
            share one key head.
        scale: By default, one over the square root of the size of `key_dim`.
        causal: A query sees no later key.
        window: A query sees only keys that are fewer than this many places away.
        segments: Ids along `length` and `memory_length`. A query sees only keys with its own id.
        offset: A scalar: the index in `memory_length` of the first query.
    """
    depth, memory = q.shape[key_dim], k.shape[memory_length]
    value_dims = v.shape - (k.shape - depth)
    output_shape = q.shape - depth + value_dims
    operands = {"q": q, "k": k, "v": v, "bias": bias, "offset": offset}
    if segments:
        operands["query_segments"], operands["key_segments"] = segments
    if dropout_rate:
        with q.graph:
            operands["kept"] = dropout(ones(q.shape - depth + memory), True, rate=dropout_rate)
    inputs = {name: x for name, x in operands.items() if x is not None}

    heads = None
    if grouped_heads:
        heads = q.shape[grouped_heads[0]], k.shape[grouped_heads[1]]
        if heads[0].size % heads[1].size:
            raise UserError(f"{heads[0]} must be a multiple of {heads[1]}")
    function = PlainAttention(
        shapes={name: x.shape for name, x in inputs.items()},
        output_shape=output_shape,
        length=q.shape[length],
        memory_length=memory,
        key_dim=depth,
        grouped_heads=heads,
        scale=depth.size**-0.5 if scale is None else scale,
        causal=causal,
        window=window,
    )
    # Only the pairs that the masks of distance leave count, as only those must be computed.
    seen = memory.size / 2 if causal and offset is None else memory.size
    seen = min(seen, (window if causal else 2 * window) if window else seen)
    flops = 2 * (q.shape - depth).size * seen * (depth.size + value_dims.size)
    return apply("attention", function, list(inputs.values()), [output_shape], flops=flops)[0]


@dataclasses.dataclass(frozen=True, eq=False)
class PlainAttention:
    """The function of an attention operation. It holds all the logits at once."""

    shapes: dict[str, Shape]
    output_shape: Shape
    length: Dimension
    memory_length: Dimension
    key_dim: Dimension
    grouped_heads: tuple[Dimension, Dimension] | None
    scale: float
    causal: bool
    window: int | None

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return self.attend(dict(zip(self.shapes, arrays, strict=True)))

    def attend(self, given: dict[str, jax.Array]) -> jax.Array:
        shapes = self.grouped_shapes
        given = given | {name: given[name].reshape(shape.sizes) for name, shape in shapes.items()}
        outer = shapes["q"] - [self.key_dim, self.length]
        logits_shape = outer + [self.length, self.memory_length]

        def aligned(name: str) -> jax.Array:
            return align(given[name], shapes[name], logits_shape)

        queries = given["q"] * self.scale
        logits = contract(
            [queries, given["k"]], [shapes["q"], shapes["k"]], logits_shape, "float32"
        )
        if "bias" in given:
            logits += aligned("bias")
        masks = self.distance_masks(given.get("offset", 0))
        if "key_segments" in given:
            masks.append(aligned("query_segments") == aligned("key_segments"))
        if masks:
            logits = jnp.where(functools.reduce(operator.and_, masks), logits, _MASKED_LOGIT)
        weights = jax.nn.softmax(logits)
        if "kept" in given:
            weights *= aligned("kept")
        operands = [weights.astype(given["v"].dtype), given["v"]]
        output = contract(
            operands, [logits_shape, shapes["v"]], self.grouped(self.output_shape), None
        )
        return output.reshape(self.output_shape.sizes)

    def distance_masks(self, offset: jax.Array | int) -> list[jax.Array]:
        queries = jnp.arange(self.length.size)[:, None] + offset
        distance = queries - jnp.arange(self.memory_length.size)
        masks = [distance >= 0] if self.causal else []
        return masks if self.window is None else [*masks, jnp.abs(distance) < self.window]

    def resized(self, sizes: Mapping[str, int]) -> "PlainAttention":
        """The same function for a part of the arrays, in which these dimensions are smaller."""

        def resize(shape: ShapeLike) -> Shape:
            return Shape([(name, sizes.get(name, size)) for name, size in Shape(shape)])

        length, memory_length, *heads = resize(
            [self.length, self.memory_length, *(self.grouped_heads or ())]
        )
        return dataclasses.replace(
            self,
            shapes={name: resize(shape) for name, shape in self.shapes.items()},
            output_shape=resize(self.output_shape),
            length=length,
            memory_length=memory_length,
            grouped_heads=(heads[0], heads[1]) if heads else None,
        )

    @property
    def grouped_shapes(self) -> dict[str, Shape]:
        return {name: self.grouped(shape) for name, shape in self.shapes.items()}

    def grouped(self, shape: Shape) -> Shape:
        """`shape` with the query heads split into key heads and the group that shares each."""
        if not self.grouped_heads or self.grouped_heads[0] not in shape:
            return shape
        heads, key_heads = self.grouped_heads
        group = heads.size // key_heads.size
        return shape.replace(heads, key_heads, *([Dimension("_group", group)] if group > 1 else []))
