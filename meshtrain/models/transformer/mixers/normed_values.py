"""Gemma 4's attention, whose layers may have heads of their own size."""

import dataclasses
from typing import Any

import gin
from pydantic import PositiveInt

from meshtrain import language as mt
from meshtrain.language import Tensor
from meshtrain.layers.norms import unit_rms
from meshtrain.models.transformer.config import TransformerConfig
from meshtrain.models.transformer.layer import Layer, StackInputs
from meshtrain.models.transformer.mixers.attention import Attention, normalized, project


@gin.register
@dataclasses.dataclass(frozen=True)
class NormedValueAttention(Attention):
    """Divides each head's value by its root mean square.

    Args:
        d_kv: The size of a head, in place of the Transformer's.
        num_kv_heads: The number of key and value heads, likewise.
        values_from_keys: The values come from the keys' projection, and have none of their own.
    """

    d_kv: PositiveInt | None = None
    num_kv_heads: PositiveInt | None = None
    values_from_keys: bool = False

    def keys_and_values(self, x: Tensor, config: TransformerConfig) -> tuple[Tensor, Tensor]:
        if self.values_from_keys:
            v = project(x, config, config.kv_heads, "key")
            k = normalized(v, config, "key_norm")
        else:
            k, v = super().keys_and_values(x, config)
        return k, mt.cast(unit_rms(mt.cast(v, "float32"), "d_kv", config.norm_epsilon), v.dtype)

    def mix(self, x: Tensor, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Any]:
        return super().mix(x, layer, self._with_own_sizes(inputs))

    def step(self, x: Tensor, cache: Any, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Any]:
        return super().step(x, cache, layer, self._with_own_sizes(inputs))

    def _with_own_sizes(self, inputs: StackInputs) -> StackInputs:
        config = inputs.config
        d_kv, kv_heads = self.d_kv or config.d_kv, self.num_kv_heads or config.num_kv_heads
        config = dataclasses.replace(config, d_kv=d_kv, num_kv_heads=kv_heads)
        return dataclasses.replace(inputs, config=config)
