"""The feed-forward network of a Transformer's layer, or of each of its experts."""

import dataclasses
from collections.abc import Callable

import gin
from pydantic import PositiveFloat

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.models.transformer.config import ACTIVATIONS, TransformerConfig


@gin.register
@dataclasses.dataclass(frozen=True)
class FeedForward:
    """One hidden layer, gated if the Transformer is. It is the default of `Transformer.mlp`.

    A variant overrides `__call__`:

        class SquaredRelu(FeedForward):
            def __call__(self, x, d_ff, dense, config):
                hidden = mt.square(mt.relu(dense(x, d_ff, "up")))
                return dense(hidden, config.model_dim, "down", d_ff)
    """

    def __call__(
        self, x: Tensor, d_ff: Dimension, dense: Callable[..., Tensor], config: TransformerConfig
    ) -> Tensor:
        """From `[..., d_model]` to `[..., d_model]`.

        Args:
            d_ff: The hidden dimension. A group of experts may have a size of its own.
            dense: `dense(x, new_dims, name, reduced_dims="d_model")`. In a mixture of experts it
                gives each expert its own weights, so the network need not know of experts.
        """
        activation = ACTIVATIONS[config.activation]
        if config.gated:
            hidden = activation(dense(x, d_ff, "gate")) * dense(x, d_ff, "linear")
        else:
            hidden = activation(dense(x, d_ff, "up"))
        return dense(hidden, config.model_dim, "down", d_ff)


@gin.register
@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU(FeedForward):
    """gpt-oss's network: `gate * sigmoid(alpha * gate) * (linear + 1)`, with both bounded.

    Args:
        alpha: The steepness of the sigmoid.
        limit: The most that the gate may be, and the most that `linear` may be in size.
    """

    alpha: PositiveFloat = 1.702
    limit: PositiveFloat = 7.0

    def __call__(
        self, x: Tensor, d_ff: Dimension, dense: Callable[..., Tensor], config: TransformerConfig
    ) -> Tensor:
        gate = mt.minimum(dense(x, d_ff, "gate"), self.limit)
        linear = mt.clip_by_value(dense(x, d_ff, "linear"), -self.limit, self.limit)
        hidden = gate * mt.sigmoid(self.alpha * gate) * (linear + 1)
        return dense(hidden, config.model_dim, "down", d_ff)
