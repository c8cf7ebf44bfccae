"""What a part is told: the description of its layer, and the inputs that all layers share."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.models.interface import Tokens
from meshtrain.models.transformer.config import TransformerConfig
from meshtrain.models.transformer.rotary import Rotary


class Layer(NamedTuple):
    """All that sets one layer apart from the others."""

    mixer: "Mixer"
    window: int | None  # A query sees only keys that are fewer places away. None is no limit.
    rotary: Rotary | None  # None if the layer has no rotary positions.
    d_ff: int
    has_experts: bool
    reuses_keys: bool  # It attends to an earlier layer's keys and values, and has none itself.


class Memory(NamedTuple):
    """An encoder's output, which cross-attention reads."""

    hidden: Tensor  # [batch, memory_length, d_model]
    segments: Tensor  # [batch, memory_length]


@dataclasses.dataclass(frozen=True)
class StackInputs:
    """What every layer reads in one forward pass, besides the hidden states.

    Attributes:
        memory: In the decoder of an encoder-decoder, but not in a decoding step.
        prefills: Whether the pass is to fill a cache.
        position_bias: For relative positions, `[key length, length, heads]`. In a decoding step it
            is `[_distance, heads]`, whose last entry is for all that is farther.
        lent: By window, the keys and values of the last layer that has its own.
    """

    config: TransformerConfig
    tokens: Tokens
    training: bool
    causal: bool
    memory: Memory | None
    prefills: bool
    position_bias: Tensor | None = None
    lent: Mapping[int | None, Any] = dataclasses.field(default_factory=dict)

    @property
    def key_length(self) -> Dimension:
        """The dimension of self-attention's keys, which needs another name than the queries'."""
        return Dimension(f"memory_{self.tokens.length.name}", self.tokens.length.size)

    @property
    def last_position(self) -> Tensor:
        """`[batch]`: that of a prompt's last token, or of a decoding step's only one."""
        return mt.reduce_max(self.tokens.positions, self.tokens.length)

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


class Mixer(abc.ABC):
    """The base class of the sublayer in which tokens meet, for `Transformer.mixers`.

    Training needs only `mix`. Decoding also needs `cache` and `step`. A cache is any pytree of
    tensors that have `batch`, and only its mixer opens it. Its sizes may grow with the prompt's
    length. A step then gets it with zeros after them, up to the longest text that it may reach.
    """

    @abc.abstractmethod
    def mix(self, x: Tensor, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Any]:
        """The output for whole rows, `[batch, length, d_model]` as `x` is, and what `cache` needs.

        A token may read only tokens that have its own id in `inputs.tokens.segments`.
        """

    def cache(self, entries: Any, layer: Layer, inputs: StackInputs) -> Any:
        """The cache after rows that each hold one prompt, and then padding."""
        return entries

    def step(self, x: Tensor, cache: Any, layer: Layer, inputs: StackInputs) -> tuple[Tensor, Any]:
        """The output for each row's next token, and the next cache. The length is 1."""
        raise UserError(f"{type(self).__name__} has no step method, so the model cannot decode")
