"""Attention with a learned sink, as in gpt-oss."""

import dataclasses
from typing import Any

import gin
import jax

from meshtrain import language as mt
from meshtrain.language import Tensor
from meshtrain.models.transformer.mixers.attention import Attention


@gin.register
@dataclasses.dataclass(frozen=True)
class SinkAttention(Attention):
    """Each head's softmax has one more logit, so that a query may attend to nothing."""

    def attend(self, q: Tensor, *arguments: Any, **options: Any) -> Tensor:
        zeros = jax.nn.initializers.zeros
        sinks = mt.get_variable("sinks", q.shape["heads"], initializer=zeros, input_dims=())
        return super().attend(q, *arguments, sinks=sinks, **options)
