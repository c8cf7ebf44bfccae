"""A Transformer's attention with QK-norm. qk_norm.gin trains it."""

import dataclasses

import gin

import meshtrain as mt
from meshtrain.models import Attention


@gin.register
@dataclasses.dataclass(frozen=True)
class QKNormAttention(Attention):
    """Normalises each head's query and key, which keeps the attention logits small."""

    epsilon: float = 1e-6

    def queries(self, x, config):
        q = super().queries(x, config)  # [batch, length, heads, d_kv]
        return mt.layers.rms_norm(q, "d_kv", self.epsilon, name="query_norm")

    def keys(self, x, config):
        k = super().keys(x, config)  # [batch, length, kv_heads, d_kv]
        return mt.layers.rms_norm(k, "d_kv", self.epsilon, name="key_norm")
