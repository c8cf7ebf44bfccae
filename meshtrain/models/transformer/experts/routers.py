"""Routers, which choose each token's experts and weigh them."""

import dataclasses

import gin
import jax

from meshtrain import language as mt
from meshtrain.language import Tensor
from meshtrain.layers.experts import Routing, router_logits, softmax_routing
from meshtrain.models.transformer.layer import StackInputs


@gin.register
@dataclasses.dataclass(frozen=True)
class Router:
    """Chooses the experts that a softmax finds likeliest. It is the default of `Experts.router`.

    Args:
        bias: Adds a learned bias to the logits, as gpt-oss does.
    """

    bias: bool = False

    def __call__(
        self, x: Tensor, experts: int, top_k: int, normalizes: bool, inputs: StackInputs
    ) -> Routing:
        """Routes `[batch, length, d_model]`. If it `normalizes`, a token's gates add up to 1."""
        routing = softmax_routing(self.logits(x, experts), top_k)
        return routing.normalized() if normalizes else routing

    def logits(self, x: Tensor, experts: int) -> Tensor:
        """Float32 `[batch, length, _experts]`."""
        logits, zeros = router_logits(x, experts), jax.nn.initializers.zeros
        if self.bias:
            logits += mt.get_variable("router_bias", logits.shape[-1], None, zeros, input_dims=())
        return logits


@gin.register
@dataclasses.dataclass(frozen=True)
class NormedRouter(Router):
    """Gemma 4's router. It has a norm of its own, and a learned scale for each expert's gate."""

    def __call__(
        self, x: Tensor, experts: int, top_k: int, normalizes: bool, inputs: StackInputs
    ) -> Routing:
        x = inputs.config.normalize(x, "router_norm") * inputs.config.d_model**-0.5
        routing = super().__call__(x, experts, top_k, normalizes, inputs)
        dim, ones = routing.probabilities.shape[-1], jax.nn.initializers.ones
        scales = mt.cast(mt.get_variable("gate_scales", dim, None, ones, input_dims=()), "float32")
        return routing._replace(gates=routing.gates * mt.gather(scales, routing.choices, dim))
