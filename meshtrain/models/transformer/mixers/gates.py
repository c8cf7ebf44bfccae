"""Attention with a gate on its output (Qiu et al., 2025), as in Qwen3.5."""

import dataclasses

import gin

from meshtrain import language as mt
from meshtrain.language import Tensor
from meshtrain.models.transformer.config import TransformerConfig
from meshtrain.models.transformer.mixers.attention import Attention, project


@gin.register
@dataclasses.dataclass(frozen=True)
class GatedAttention(Attention):
    """Multiplies each head's result by a sigmoid of the token's own input. It has no fields."""

    def gated(self, attended: Tensor, x: Tensor, config: TransformerConfig) -> Tensor:
        return attended * mt.sigmoid(project(x, config, config.heads, "gate"))
