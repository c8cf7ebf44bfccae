"""Attention as one operation, so that a lowering sees its masks and can choose a kernel."""

import dataclasses
import functools
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from meshtrain.language.arrays import align, contract
from meshtrain.language.errors import UserError, caller_line
from meshtrain.language.graph import Tensor, apply
from meshtrain.language.operations.randomness import dropout
from meshtrain.language.operations.sources import ones
from meshtrain.language.shapes import Dimension, DimensionLike, Shape

# Finite, so that a query that may see nothing gives an average and not NaN.
MASKED_LOGIT = -1e30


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
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    filled: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q . k + bias) . v` over `memory_length`, with the softmax in float32.

    Other dimensions, such as the batch and the heads, are matched by name. The output has the
    shape of `q`, with the depth of `v` last and without `key_dim`.

    Args:
        length: The sequence dimension of `q`.
        memory_length: The sequence dimension of `k` and `v`, which needs another name.
        key_dim: The dimension of `q` and `k` that their product sums over.
        grouped_heads: For grouped-query attention, the heads of `q` and the fewer heads of `k` and
            `v`. Consecutive query heads share one key head.
        scale: By default, one over the square root of the size of `key_dim`.
        bias: Added to the logits.
        causal: A query sees no later key.
        window: A query sees only keys that are fewer than this many places away.
        segments: Ids along `length` and `memory_length`. A query sees only keys with its own id.
        offset: A scalar: the index in `memory_length` of the first query.
        dropout_rate: The share of the attention weights that is dropped.
        soft_cap: Turns the scaled products into `soft_cap * tanh(products / soft_cap)`.
        sinks: For each head, one more logit of the softmax, which has no value.
        filled: For each row of a KV cache, how many of its first keys are seen. The others are not
            read. Such a call has no gradient.

    >>> q, kv = mt.ones("heads:4,length:8,d:16"), mt.ones("heads:4,memory:32,d:16")
    >>> mt.attention(q, kv, kv, length="length", memory_length="memory", key_dim="d").shape
    [heads=4, length=8, d=16]
    """
    key_dim = q.shape[key_dim]
    memory_length = k.shape[memory_length]
    query_dims = q.shape - key_dim
    value_dims = v.shape - (k.shape - key_dim)
    output_shape = query_dims + value_dims

    operands = {"q": q, "k": k, "v": v, "sinks": sinks}
    operands |= {"bias": bias, "offset": offset, "filled": filled}
    if segments is not None:
        _check_segments(segments, q.shape[length], memory_length)
        operands["query_segments"], operands["key_segments"] = segments
    if dropout_rate:
        with q.graph:
            # The factor for each attention weight: 0, or 1 / (1 - dropout_rate).
            operands["kept"] = dropout(ones(query_dims + memory_length), True, rate=dropout_rate)
    inputs = {name: x for name, x in operands.items() if x is not None}

    heads = None
    if grouped_heads:
        query_heads = q.shape[grouped_heads[0]]
        key_heads = k.shape[grouped_heads[1]]
        if query_heads.size % key_heads.size:
            raise UserError(f"{query_heads} must be a multiple of {key_heads}")
        heads = query_heads, key_heads
    function = PlainAttention(
        shapes={name: x.shape for name, x in inputs.items()},
        output_shape=output_shape,
        length=q.shape[length],
        memory_length=memory_length,
        key_dim=key_dim,
        grouped_heads=heads,
        scale=key_dim.size**-0.5 if scale is None else scale,
        causal=causal,
        window=window,
        soft_cap=soft_cap,
    )

    # The FLOPs count only the keys that a query may see, since a kernel can skip the others.
    keys_per_query: float = memory_length.size
    if causal and offset is None:
        keys_per_query /= 2
    if window:
        keys_per_query = min(keys_per_query, window if causal else 2 * window)
    flops = 2 * query_dims.size * keys_per_query * (key_dim.size + value_dims.size)
    return apply("attention", function, list(inputs.values()), [output_shape], flops=flops)[0]


@dataclasses.dataclass(frozen=True, eq=False)
class PlainAttention:
    """The JAX function of an attention operation, which holds all the logits at once.

    Its fields are the arguments of `attention`, from which a lowering can build a faster kernel.
    """

    # The shape of each input, in order. "q", "k" and "v" are always there. "sinks", "bias",
    # "offset", "filled", "query_segments", "key_segments" and "kept" (the dropout factors) may be.
    shapes: dict[str, Shape]
    output_shape: Shape
    length: Dimension
    memory_length: Dimension
    key_dim: Dimension
    grouped_heads: tuple[Dimension, Dimension] | None
    scale: float
    causal: bool
    window: int | None
    soft_cap: float | None = None

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return self.attend(dict(zip(self.shapes, arrays, strict=True)))

    def attend(self, arrays: dict[str, jax.Array]) -> jax.Array:
        """Computes attention from the inputs' arrays, which are named as in `shapes`."""
        logits = self.logits(arrays)
        weights = jax.nn.softmax(logits)
        if "sinks" in arrays:
            log_sums = jax.nn.logsumexp(logits, -1, keepdims=True)
            weights *= jax.nn.sigmoid(log_sums - self.like_logits(arrays, "sinks"))
        if "kept" in arrays:
            weights *= self.like_logits(arrays, "kept")
        output = self.weighted_values(weights, arrays["v"], self.grouped(self.output_shape))
        return output.reshape(self.output_shape.sizes)

    @property
    def logits_shape(self) -> Shape:
        """`[..., length, memory_length]`, with the heads `grouped`."""
        outer = self.grouped(self.shapes["q"]) - [self.key_dim, self.length]
        return outer + [self.length, self.memory_length]

    def logits(self, arrays: dict[str, jax.Array]) -> jax.Array:
        """The masked logits, in float32."""
        shapes = [self.grouped(self.shapes[name]) for name in "qk"]
        q, k = arrays["q"].reshape(shapes[0].sizes), arrays["k"]
        logits = contract([q * self.scale, k], shapes, self.logits_shape, "float32")
        if self.soft_cap:
            logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
        operand = functools.partial(self.like_logits, arrays)
        if "bias" in arrays:
            logits += operand("bias")

        masks = self.distance_masks(arrays.get("offset", 0))  # A kernel may add an offset.
        if "key_segments" in arrays:
            masks.append(operand("query_segments") == operand("key_segments"))
        if "filled" in arrays:
            masks.append(jnp.arange(self.memory_length.size) < operand("filled"))
        if not masks:
            return logits
        return jnp.where(functools.reduce(operator.and_, masks), logits, MASKED_LOGIT)

    def weighted_values(
        self, weights: jax.Array, v: jax.Array, shape: Shape, dtype: str | None = None
    ) -> jax.Array:
        """The sum of the values by `weights`, which are shaped as the logits are."""
        shapes = [self.logits_shape, self.shapes["v"]]
        return contract([weights.astype(v.dtype), v], shapes, shape, dtype)

    def like_logits(self, arrays: dict[str, jax.Array], name: str) -> jax.Array:
        """An operand, ready to broadcast against the logits."""
        shape = self.grouped(self.shapes[name])
        return align(arrays[name].reshape(shape.sizes), shape, self.logits_shape)

    def distance_masks(self, offset: jax.Array | int) -> list[jax.Array]:
        """The causal mask and then the window's, of those that apply. True is a visible key."""
        query_positions = jnp.arange(self.length.size)[:, None] + offset
        distance = query_positions - jnp.arange(self.memory_length.size)  # [length, memory_length]
        masks = []
        if self.causal:
            masks.append(distance >= 0)
        if self.window is not None:
            masks.append(jnp.abs(distance) < self.window)
        return masks

    def resized(self, sizes: Mapping[str, int]) -> "PlainAttention":
        """The same function for a shard or a block, in which these dimensions are smaller."""

        def resize(dim: Dimension) -> Dimension:
            return Dimension(dim.name, sizes.get(dim.name, dim.size))

        grouped_heads = None
        if self.grouped_heads:
            query_heads, key_heads = self.grouped_heads
            grouped_heads = resize(query_heads), resize(key_heads)
        return dataclasses.replace(
            self,
            shapes={name: Shape(map(resize, shape)) for name, shape in self.shapes.items()},
            output_shape=Shape(map(resize, self.output_shape)),
            length=resize(self.length),
            memory_length=resize(self.memory_length),
            grouped_heads=grouped_heads,
        )

    @property
    def grouped_shapes(self) -> dict[str, Shape]:
        """The inputs' shapes, with their query heads split as by `grouped`."""
        return {name: self.grouped(shape) for name, shape in self.shapes.items()}

    def grouped(self, shape: Shape) -> Shape:
        """`shape` with the query heads split into key heads and the group that shares each."""
        if not self.grouped_heads or self.grouped_heads[0] not in shape:
            return shape
        query_heads, key_heads = self.grouped_heads
        group = Dimension("_group", query_heads.size // key_heads.size)
        if group.size > 1:
            return shape.replace(query_heads, key_heads, group)
        return shape.replace(query_heads, key_heads)


def _check_segments(segments: object, length: Dimension, memory_length: Dimension) -> None:
    if isinstance(segments, tuple | list) and len(segments) == 2:
        pairs = zip(segments, (length, memory_length), strict=True)
        if all(isinstance(x, Tensor) and dim in x.shape for x, dim in pairs):
            return
    raise UserError(
        f"attention takes `segments` as two tensors: ids along {length.name}, and ids along "
        f"{memory_length.name} ({caller_line()}). For self-attention, give (ids, "
        f'mt.rename_dimension(ids, "{length.name}", "{memory_length.name}")).'
    )
