"""Multi-head latent attention (DeepSeek-AI, 2024).

A token's keys and values are all made from one short vector, its latent. A key also has a rotary
part, which the heads share:

    latent    [batch, length, kv_rank]          norm(x . down)
    k         [batch, length, heads, d_kv]      some columns of latent . up, then the rotary part
    v         [batch, length, heads, d_value]   the other columns

The cache holds only the latent and the rotary part. A decoding step never makes k or v. It takes
each query through `up` backwards, attends to the latents, and takes the result through `up`.

A latent's dimension is named `d_model`, so a storage rule for that splits these kernels too.
"""

import dataclasses
import math
from typing import Any

import gin
from pydantic import NonNegativeFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.shapes import ShapeLike
from meshtrain.layers.linear import dense_matrix
from meshtrain.models.transformer.config import BIASED_LAYERS, TransformerConfig
from meshtrain.models.transformer.layer import Layer, StackInputs
from meshtrain.models.transformer.mixers import kv_cache
from meshtrain.models.transformer.mixers.attention import Attention, as_keys, rotated
from meshtrain.models.transformer.rotary import YarnRotary

_NORM_EPSILON = 1e-6  # DeepSeek's, whatever its other norms have.
_UP = "_key_and_value"


@gin.register
@dataclasses.dataclass(frozen=True)
class LatentAttention(Attention):
    """Attention with a small cache. `D_KV` is the size of a key, with its rotary part.

    Args:
        kv_rank: The size of the latent.
        query_rank: If given, the queries too come through a vector of this size.
        d_rotary: The size of a key's rotary part.
        d_value: The size of a value. By default it is that of the rest of a key.
        yarn_mscale: With `YarnRotary`, the logits grow by `(1 + 0.1 * this * ln(factor)) ** 2`.
    """

    kv_rank: PositiveInt = 512
    query_rank: PositiveInt | None = None
    d_rotary: PositiveInt = 64
    d_value: PositiveInt | None = None
    yarn_mscale: NonNegativeFloat = 0.0

    def mix(self, x: Tensor, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Any]:
        config = inputs.config
        q = mt.concat(self._query_parts(x, layer, inputs), "d_kv")
        latent, rotary = self._latent(x, layer, inputs)
        k, v = self._split(_dense(latent, self._up_dims(config), "key_and_value", config), config)
        k = mt.concat([k, mt.broadcast(rotary, k.shape.resize("d_kv", self.d_rotary))], "d_kv")
        attended = self.attend_to_row(q, as_keys(k, inputs), as_keys(v, inputs), layer, inputs)
        return self._output(attended, config), (latent, rotary)

    def cache(self, entries: Any, layer: Layer, inputs: StackInputs) -> Any:
        return kv_cache.in_slots(as_keys(_joined(*entries), inputs), layer.window, inputs)

    def step(self, x: Tensor, cache: Any, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Any]:
        config, rank = inputs.config, Dimension("d_model", self.kv_rank)
        cache = kv_cache.written(cache, _joined(*self._latent(x, layer, inputs)), inputs)
        to_k, to_v = self._split(dense_matrix("key_and_value", rank, self._up_dims(config)), config)
        q, rotary = self._query_parts(x, layer, inputs)
        q = _joined(mt.einsum([q, to_k], reduced_dims="d_kv"), rotary)
        # The whole cache serves as the values, since a slice of it would be a copy.
        attended = self.attend_to_cache(q, cache, mt.anonymize(cache, "d_kv"), inputs)
        latent = mt.rename_dimension(mt.slice(attended, 0, rank.size, "_d_kv"), "_d_kv", rank)
        return self._output(mt.einsum([latent, to_v], reduced_dims=rank), config), cache

    def cross_attention(self, x: Tensor, cache: Any, inputs: StackInputs) -> tuple[Tensor, Any]:
        raise UserError("LatentAttention is self-attention; put it in Transformer.mixers")

    def _query_parts(self, x: Tensor, layer: Layer, inputs: StackInputs) -> list[Tensor]:
        """The part with no positions, and the rotary part."""
        config = inputs.config
        if self.query_rank:
            x = _narrowed(x, self.query_rank, "query_latent", config)
        q = _dense(x, [config.heads, config.head_dim], "query", config)
        if isinstance(layer.rotary, YarnRotary):
            q *= (1 + 0.1 * self.yarn_mscale * math.log(max(layer.rotary.factor, 1))) ** 2
        plain, rotary = mt.split(q, "d_kv", [self._plain_size(config), self.d_rotary])
        return [plain, rotated(rotary, layer, inputs)]

    def _latent(self, x: Tensor, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Tensor]:
        """With the keys' rotary part."""
        config = inputs.config
        rotary = _dense(
            x, Dimension("d_kv", self.d_rotary), "rotary_key", config, may_have_bias=True
        )
        return _narrowed(x, self.kv_rank, "latent", config), rotated(rotary, layer, inputs)

    def _plain_size(self, config: TransformerConfig) -> int:
        if config.qk_norm or config.kv_heads.size != config.heads.size:
            raise UserError("LatentAttention has no use for Transformer.qk_norm or NUM_KV_HEADS")
        if self.d_rotary >= config.head_dim.size:
            raise UserError(
                f"LatentAttention.d_rotary = {self.d_rotary} is a part of a key, so it must be "
                f"below D_KV = {config.head_dim.size}"
            )
        return config.head_dim.size - self.d_rotary

    def _up_dims(self, config: TransformerConfig) -> list[Dimension]:
        plain = self._plain_size(config)
        return [config.heads, Dimension(_UP, plain + (self.d_value or plain))]

    def _split(self, x: Tensor, config: TransformerConfig) -> tuple[Tensor, Tensor]:
        """The keys' columns of `x`, and the values'."""
        plain = self._plain_size(config)
        k, v = mt.split(x, _UP, [plain, self.d_value or plain])
        return mt.rename_dimension(k, _UP, "d_kv"), mt.rename_dimension(v, _UP, "_d_value")

    def _output(self, attended: Tensor, config: TransformerConfig) -> Tensor:
        return self.output(mt.rename_dimension(attended, "_d_value", "d_kv"), config)


def _dense(
    x: Tensor, dims: ShapeLike, name: str, config: TransformerConfig, may_have_bias: bool = False
) -> Tensor:
    use_bias = may_have_bias and "qkv" in BIASED_LAYERS[config.biases]
    return layers.dense(
        x, dims, "d_model", use_bias=use_bias, kernel_initializer=config.initializer(), name=name
    )


def _narrowed(x: Tensor, size: int, name: str, config: TransformerConfig) -> Tensor:
    x = _dense(x, Dimension("d_model", size), name, config, may_have_bias=True)
    return layers.rms_norm(x, "d_model", _NORM_EPSILON, f"{name}_norm")


def _joined(latent: Tensor, rotary: Tensor) -> Tensor:
    return mt.concat([mt.rename_dimension(latent, "d_model", "d_kv"), rotary], "d_kv")
