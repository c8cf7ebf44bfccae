"""Attention that sharpens as the text grows, as in Llama 4 and Ministral 3."""

import dataclasses
from typing import Any

import gin
from pydantic import NonNegativeFloat, PositiveInt

from meshtrain import language as mt
from meshtrain.language import Tensor
from meshtrain.models.transformer.layer import StackInputs
from meshtrain.models.transformer.mixers.attention import Attention


@gin.register
@dataclasses.dataclass(frozen=True)
class SharpenedAttention(Attention):
    """Multiplies each query by `1 + beta * log(1 + position // original_length)`.

    Args:
        beta: How fast the queries grow.
        original_length: The sequence length that the model was first trained on.
    """

    beta: NonNegativeFloat = 0.1
    original_length: PositiveInt = 16384

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_segments: Tensor,
        inputs: StackInputs,
        **options: Any,
    ) -> Tensor:
        gain = 1 + self.beta * mt.log(1.0 + inputs.tokens.positions // self.original_length)
        return super().attend(q * mt.cast(gain, q.dtype), k, v, key_segments, inputs, **options)
