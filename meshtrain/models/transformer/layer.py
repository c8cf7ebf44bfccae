"""What a part is told: the description of its layer, and the inputs that all layers share."""

import dataclasses
from typing import NamedTuple

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.models.interface import Tokens
from meshtrain.models.transformer.config import TransformerConfig
from meshtrain.models.transformer.kv_cache import Cache
from meshtrain.models.transformer.rotary import Rotary


class Layer(NamedTuple):
    """All that sets one layer of the repeating pattern apart from the others."""

    window: int | None  # A query sees only keys that are fewer places away. None is no limit.
    rotary: Rotary | None  # None if the positions are learned or relative.


class Memory(NamedTuple):
    """An encoder's output, which cross-attention reads."""

    hidden: Tensor  # [batch, memory_length, d_model]
    segments: Tensor  # [batch, memory_length]


@dataclasses.dataclass(frozen=True)
class StackInputs:
    """What every layer reads in one forward pass, besides the hidden states."""

    config: TransformerConfig
    tokens: Tokens
    training: bool
    causal: bool
    memory: Memory | None  # In the decoder of an encoder-decoder.
    cache: Cache | None  # In a decoding step.
    position_bias: Tensor | None = None  # For relative positions: [key length, length, heads].

    @property
    def key_length(self) -> Dimension:
        """The dimension of self-attention's keys, which needs another name than the queries'."""
        if self.cache:
            return self.cache.segments.shape[-1]
        return Dimension(f"memory_{self.tokens.length.name}", self.tokens.length.size)

    def dropout(self, x: Tensor) -> Tensor:
        """Applies the Transformer's `dropout_rate`, in training only."""
        return mt.dropout(x, self.training, rate=self.config.dropout_rate)

    def to_residual(self, x: Tensor) -> Tensor:
        """Renames `length` to `residual_length`, which is its name between the sublayers.

        No tensor has both that and `heads`, so the two may share a mesh axis. This is sequence
        parallelism: the renamings become its reduce-scatter and its all-gather.
        """
        return mt.rename_dimension(x, self.tokens.length, self._residual_length)

    def from_residual(self, x: Tensor) -> Tensor:
        """Renames `residual_length` back to `length`."""
        return mt.rename_dimension(x, self._residual_length, self.tokens.length)

    @property
    def _residual_length(self) -> str:
        return f"residual_{self.tokens.length.name}"
