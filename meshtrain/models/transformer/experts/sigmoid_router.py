"""DeepSeek-V3's router, which evens out the experts' loads with no loss (Wang et al., 2024).

Each expert has a bias that counts when experts are chosen, and not in their gates. After each step,
the bias of an expert with more than an even share of the batch falls, and any other's rises.
"""

import dataclasses
import math

import gin
import jax
import jax.numpy as jnp
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.language.side_outputs import steer
from meshtrain.layers.experts import Routing
from meshtrain.models.interface import adjustable
from meshtrain.models.transformer.experts.routers import Router
from meshtrain.models.transformer.layer import StackInputs


@gin.register
@dataclasses.dataclass(frozen=True)
class SigmoidRouter(Router):
    """Scores each expert by a sigmoid of its own, and chooses within the best groups.

    Args:
        num_groups: The number of groups of consecutive experts.
        top_groups: The number that a token may choose from. A group's score is its two best's sum.
        scale: Multiplies the gates.
        bias_rate: How far a step moves each balancing bias.
    """

    num_groups: PositiveInt = 1
    top_groups: PositiveInt = 1
    scale: PositiveFloat = 1.0
    bias_rate: NonNegativeFloat = adjustable(1e-3)

    def __call__(
        self, x: Tensor, experts: int, top_k: int, normalizes: bool, inputs: StackInputs
    ) -> Routing:
        scores = mt.sigmoid(self.logits(x, experts))  # [batch, length, _experts]
        dim, zeros = scores.shape[-1], jax.nn.initializers.zeros
        bias = mt.get_variable("choice_bias", dim, "float32", zeros, trainable=False, input_dims=())
        biased = self._within_the_best_groups(mt.stop_gradient(scores) + bias, top_k)
        _, choices = mt.top_k(biased, dim, Dimension("_choice", top_k))

        is_chosen = mt.one_hot(choices, dim)  # [batch, length, _choice, _experts]
        if inputs.training and self.bias_rate:
            loads = mt.reduce_sum(is_chosen * inputs.tokens.real, output_shape=["batch", dim])
            steer(bias, loads, self._next_bias)
        gates = mt.reduce_sum(is_chosen * scores, dim)
        routing = Routing(gates, choices, scores / mt.reduce_sum(scores, dim))
        routing = routing.normalized() if normalizes else routing
        return routing._replace(gates=routing.gates * self.scale)

    def _next_bias(self, bias: jax.Array, loads: jax.Array) -> jax.Array:
        return bias + self.bias_rate * jnp.sign(loads.mean(-1, keepdims=True) - loads)

    def _within_the_best_groups(self, scores: Tensor, top_k: int) -> Tensor:
        """The scores, with those of the other groups out of reach."""
        experts = scores.shape["_experts"]
        size, left_over = divmod(experts.size, self.num_groups)
        if left_over or not top_k <= self.top_groups * size <= experts.size:
            raise UserError(
                f"SigmoidRouter cannot choose {top_k} of {experts.size} experts from "
                f"{self.top_groups} of {self.num_groups} equal groups"
            )
        if self.top_groups == self.num_groups:
            return scores
        group, member = Dimension("_group", self.num_groups), Dimension("_member", size)
        by_group = mt.replace_dimensions(scores, experts, [group, member])
        best_two, _ = mt.top_k(by_group, member, Dimension("_best", min(2, size)))
        top = Dimension("_top", self.top_groups)
        _, best_groups = mt.top_k(mt.reduce_sum(best_two, "_best"), group, top)
        is_open = mt.reduce_any(mt.one_hot(best_groups, group, bool), top)
        within = mt.where(is_open, by_group, -math.inf)
        return mt.replace_dimensions(within, [group, member], experts)
