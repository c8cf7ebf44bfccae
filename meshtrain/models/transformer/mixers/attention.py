"""The attention sublayers of a Transformer."""

import dataclasses
from typing import Any

import gin

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor
from meshtrain.models.transformer.config import BIASED_LAYERS, TransformerConfig
from meshtrain.models.transformer.layer import Layer, Mixer, StackInputs
from meshtrain.models.transformer.mixers import kv_cache
from meshtrain.models.transformer.mixers.kv_cache import CACHE_LENGTH


@gin.register
@dataclasses.dataclass(frozen=True)
class Attention(Mixer):
    """Multi-head attention, with grouped queries. It is the default of `Transformer.attention`.

    A variant overrides `queries`, `keys`, `values`, `attend` or `output`:

        class NormedValues(Attention):
            def values(self, x, config):
                return config.normalize(super().values(x, config), "value_norm", "d_kv")

    Rotary positions and the KV cache are applied to what the first three return. So a variant
    keeps cached decoding, as long as they treat each token on its own. Self-attention and
    cross-attention call the same methods, each in a variable scope of its own.
    """

    def queries(self, x: Tensor, config: TransformerConfig) -> Tensor:
        """From `[batch, length, d_model]` to `[batch, length, heads, d_kv]`."""
        # Where logits are not scaled, smaller queries give them the same size at the start.
        gain = 1.0 if config.scale_attention else config.head_dim.size**-0.5
        return normalized(project(x, config, config.heads, "query", gain), config, "query_norm")

    def keys(self, x: Tensor, config: TransformerConfig) -> Tensor:
        """From `[batch, length, d_model]` to `[batch, length, kv_heads, d_kv]`."""
        return normalized(project(x, config, config.kv_heads, "key"), config, "key_norm")

    def values(self, x: Tensor, config: TransformerConfig) -> Tensor:
        """From `[batch, length, d_model]` to `[batch, length, kv_heads, d_kv]`."""
        return project(x, config, config.kv_heads, "value")

    def keys_and_values(self, x: Tensor, config: TransformerConfig) -> tuple[Tensor, Tensor]:
        """Both, for a variant that makes one from the other."""
        return self.keys(x, config), self.values(x, config)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_segments: Tensor,
        inputs: StackInputs,
        **options: Any,
    ) -> Tensor:
        """Each query's weighted sum of its example's values: `[batch, length, heads, d_kv]`.

        `options` are further arguments of `mt.attention`, such as `causal` and `window`.
        """
        config = inputs.config
        if "filled" not in options:  # That hides the same keys, and lets a kernel skip them.
            options["segments"] = inputs.tokens.segments, key_segments
        return mt.attention(
            q,
            k,
            v,
            length=inputs.tokens.length,
            memory_length=key_segments.shape[-1],
            key_dim="d_kv",
            grouped_heads=("heads", "kv_heads") if "kv_heads" in k.shape else None,
            scale=config.attention_scale,
            soft_cap=config.attention_soft_cap,
            dropout_rate=config.attention_dropout_rate if inputs.training else 0.0,
            **options,
        )

    def output(self, attended: Tensor, config: TransformerConfig) -> Tensor:
        """From `[batch, length, heads, d_kv]` to `[batch, length, d_model]`."""
        return layers.dense(
            attended,
            config.model_dim,
            ["heads", "d_kv"],
            use_bias="output" in BIASED_LAYERS[config.biases],
            kernel_initializer=config.initializer(),
            name="output",
        )

    def gated(self, attended: Tensor, x: Tensor, config: TransformerConfig) -> Tensor:
        """What `output` is given. `x` is the sublayer's input."""
        return attended

    def mix(self, x: Tensor, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Any]:
        config = inputs.config
        q = rotated(self.queries(x, config), layer, inputs)
        if layer.reuses_keys:
            k, v = inputs.lent[layer.window]
        else:
            k, v = self.keys_and_values(x, config)
            k, v = (as_keys(y, inputs) for y in (rotated(k, layer, inputs), v))
        attended = self.attend_to_row(q, k, v, layer, inputs)
        return self.output(self.gated(attended, x, config), config), (k, v)

    def cache(self, entries: Any, layer: Layer, inputs: StackInputs) -> Any:
        return tuple(kv_cache.in_slots(x, layer.window, inputs) for x in entries)

    def step(self, x: Tensor, cache: Any, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Any]:
        config = inputs.config
        q = rotated(self.queries(x, config), layer, inputs)
        if layer.reuses_keys:
            k, v = inputs.lent[layer.window]
        else:
            k, v = self.keys_and_values(x, config)
            k = kv_cache.written(cache[0], rotated(k, layer, inputs), inputs)
            v = kv_cache.written(cache[1], v, inputs)
        attended = self.attend_to_cache(q, k, v, inputs)
        return self.output(self.gated(attended, x, config), config), (k, v)

    def cross_attention(self, x: Tensor, cache: Any, inputs: StackInputs) -> tuple[Tensor, Any]:
        """The sublayer's output and its cache, which is made of any `inputs.memory`."""
        config = inputs.config
        if memory := inputs.memory:
            cache = *self.keys_and_values(memory.hidden, config), memory.segments
        k, v, segments = cache
        attended = self.attend(self.queries(x, config), k, v, segments, inputs)
        return self.output(self.gated(attended, x, config), config), cache

    def attend_to_row(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Layer, inputs: StackInputs
    ) -> Tensor:
        """`attend`, with the masks of a pass over whole rows."""
        options = {"causal": inputs.causal, "window": layer.window, "bias": inputs.position_bias}
        return self.attend(q, k, v, as_keys(inputs.tokens.segments, inputs), inputs, **options)

    def attend_to_cache(self, q: Tensor, k: Tensor, v: Tensor, inputs: StackInputs) -> Tensor:
        """`attend`, with the masks of a decoding step. The cache holds the step's own token."""
        slots, bias = k.shape[CACHE_LENGTH], inputs.position_bias
        filled = mt.minimum(inputs.last_position + 1, slots.size)
        if bias is not None:
            farthest = bias.shape["_distance"].size - 1
            distances = mt.minimum(kv_cache.distances(slots, inputs), farthest)
            bias = mt.gather(bias, distances, "_distance")
        segments = mt.cast(filled > mt.range(slots), "int32")
        return self.attend(q, k, v, segments, inputs, bias=bias, filled=filled)


def rotated(x: Tensor, layer: Layer, inputs: StackInputs) -> Tensor:
    """Queries or keys with the layer's rotary positions, if it has any."""
    if layer.rotary is None:
        return x
    return layer.rotary(x, inputs.tokens.positions, inputs.config.rotary_base)


def as_keys(x: Tensor, inputs: StackInputs) -> Tensor:
    """`x`, with the keys' name for its length."""
    return mt.rename_dimension(x, inputs.tokens.length, inputs.key_length)


def normalized(x: Tensor, config: TransformerConfig, name: str) -> Tensor:
    """Queries or keys after the Transformer's `qk_norm`."""
    if not config.qk_norm:
        return x
    heads = [x.shape[-2].name] if config.qk_norm == "all_heads" else []
    return config.normalize(x, name, [*heads, "d_kv"])


def project(
    x: Tensor, config: TransformerConfig, heads: Dimension, name: str, gain: float = 1.0
) -> Tensor:
    """The dense layer that makes queries, keys or values."""
    return layers.dense(
        x,
        [heads, config.head_dim],
        "d_model",
        use_bias="qkv" in BIASED_LAYERS[config.biases],
        kernel_initializer=config.initializer(gain),
        name=name,
    )
