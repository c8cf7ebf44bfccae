"""A dense network that every token goes through, beside the experts that it is routed to."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import gin
from pydantic import PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Tensor
from meshtrain.models.transformer.config import TransformerConfig

# The routed experts' output, from what they read and from what the router reads.
Routed = Callable[[Tensor, Tensor], Tensor]
# `Transformer.feed_forward(x, d_ff, expert_dims=())`.
Network = Callable[..., Tensor]


@gin.register
@dataclasses.dataclass(frozen=True)
class SharedExperts:
    """Adds a dense network's output to the routed experts', for `Experts.shared`.

    Args:
        d_ff: Its hidden size. By default it is the layer's `D_FF`.
        gated: Multiplies its output by a sigmoid of the token's input, as Qwen does.
    """

    d_ff: PositiveInt | None = None
    gated: bool = False

    reads_residual: ClassVar[bool] = False  # As for a `Sublayer`.

    def __call__(
        self, x: Tensor, routed: Routed, network: Network, d_ff: int, config: TransformerConfig
    ) -> Tensor:
        with mt.variable_scope("shared"):
            output = network(x, self.d_ff or d_ff)
            if self.gated:
                output *= mt.sigmoid(layers.dense(x, (), use_bias=False, name="output_gate"))
        return routed(x, x) + output


@gin.register
@dataclasses.dataclass(frozen=True)
class NormedSharedExperts(SharedExperts):
    """Gemma 4's form, in which the dense network and the experts each have a norm on both sides."""

    reads_residual: ClassVar[bool] = True

    def __call__(
        self, x: Tensor, routed: Routed, network: Network, d_ff: int, config: TransformerConfig
    ) -> Tensor:
        def normed_experts(*_: Tensor) -> Tensor:
            output = routed(config.normalize(x, "experts_norm"), x)
            return config.normalize(output, "experts_output_norm")

        def normed_network(y: Tensor, size: int) -> Tensor:
            return config.normalize(network(y, size), "output_norm")

        return super().__call__(config.normalize(x), normed_experts, normed_network, d_ff, config)
