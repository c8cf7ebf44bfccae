"""The settings that turn a Transformer's feed-forward layers into mixtures of experts.

A router sends each token to its `top_k` experts. Each expert has `capacity` slots for
each row, and all the experts of a group run as one feed-forward network with stacked weights:

    tokens             [batch, length, d_model]
    experts' inputs    [expert_batch, experts, capacity, d_model]
    experts' kernels   [experts, d_model, d_ff] and [experts, d_ff, d_model]
    result             [batch, length, d_model], weighted by the router

`layers.mixture_of_experts` does the routing.
"""

import dataclasses
import functools
from collections.abc import Sequence

import gin
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Tensor, UserError
from meshtrain.models.interface import Depth, adjustable
from meshtrain.models.transformer.experts.routers import Router
from meshtrain.models.transformer.experts.shared import Network, SharedExperts
from meshtrain.models.transformer.layer import StackInputs


@gin.register
@dataclasses.dataclass(frozen=True)
class ExpertGroup:
    """Consecutive experts that are alike.

    Args:
        experts: A share of all the experts if below 1, and otherwise a count. The last group takes
            those that are left.
        depth: The number of feed-forward layers, each of which adds to the ones before.
        width: Their hidden size, as a multiple of `Experts.d_ff`.
    """

    experts: PositiveFloat = 1
    depth: Depth = 1
    width: PositiveFloat = 1

    def apply(self, network: Network, d_ff: int, name: str, x: Tensor) -> Tensor:
        """The sum of the layers' outputs. It and `x` have the dimension `experts`.

        Each later layer reads `x` plus the sum so far. The result leaves `x` out, since the
        Transformer's own residual connection adds it.
        """
        d_ff = round(self.width * d_ff)
        with mt.variable_scope(f"{name}/layer_0"):
            total = network(x, d_ff, "experts")
        for layer in range(1, self.depth):
            with mt.variable_scope(f"{name}/layer_{layer}"):
                output = network(x + total, d_ff, "experts")
            total += output
        return total


@gin.register
@dataclasses.dataclass(frozen=True)
class Experts:
    """A mixture of experts for each feed-forward layer, as `Transformer.experts`.

    Args:
        num_experts: The number of experts in each layer.
        top_k: The number of experts that each token goes to.
        groups: Runs of consecutive experts, which may differ in depth and width.
        capacity_factor: An expert's room in training, as a multiple of an even share of a row.
            With None, no token is dropped.
        eval_capacity_factor: The same outside training. By default no token is dropped,
            so that no example's result depends on its padding.
        balance_weight: The weight of the loss that evens out the experts' loads.
        normalize_gates: Scales a token's weights to a sum of 1. By default, if `top_k` is above 1.
        d_ff: The hidden size of an expert. By default it is `D_FF`.
        router: The part that chooses each token's experts, and weighs them.
        shared: A dense network beside the experts.
    """

    num_experts: PositiveInt
    top_k: PositiveInt = 2
    groups: Sequence[ExpertGroup] = (ExpertGroup(),)
    capacity_factor: PositiveFloat | None = adjustable(1.25)
    eval_capacity_factor: PositiveFloat | None = adjustable(None)
    balance_weight: NonNegativeFloat = adjustable(0.01)
    normalize_gates: bool | None = None
    d_ff: PositiveInt | None = None
    router: Router = Router()
    shared: SharedExperts | None = None

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise UserError(f"Experts.top_k = {self.top_k} needs at least that many experts")
        if not self.groups or any(count < 1 or count != int(count) for count in self.counts):
            raise UserError(
                f"Experts.groups would take {self.counts} of the {self.num_experts} experts; "
                "each needs a whole number, and at least one"
            )

    @property
    def counts(self) -> list[float]:
        """The number of experts in each group."""
        counts = []
        for group in self.groups[:-1]:
            is_share = group.experts < 1
            counts.append(round(group.experts * self.num_experts) if is_share else group.experts)
        return [*counts, self.num_experts - sum(counts)]

    @property
    def normalizes(self) -> bool:
        return self.top_k > 1 if self.normalize_gates is None else self.normalize_gates

    def __call__(self, x: Tensor, network: Network, d_ff: int, inputs: StackInputs) -> Tensor:
        """The experts' weighted outputs for `x`. Both are `[batch, length, d_model]`."""
        routed = functools.partial(self._routed, network, self.d_ff or d_ff, inputs)
        return self.shared(x, routed, network, d_ff, inputs.config) if self.shared else routed(x, x)

    def _routed(
        self, network: Network, d_ff: int, inputs: StackInputs, x: Tensor, for_router: Tensor
    ) -> Tensor:
        groups = [
            (int(count), functools.partial(group.apply, network, d_ff, f"group_{index}"))
            for index, (count, group) in enumerate(zip(self.counts, self.groups, strict=True))
        ]
        tokens, training = inputs.tokens, inputs.training
        capacity_factor = self.capacity_factor if training else self.eval_capacity_factor
        return layers.mixture_of_experts(
            x,
            groups,
            tokens.length,
            tokens.real,
            self.top_k,
            # What a prompt lost would depend on its padding, and a step has room for its token.
            None if inputs.prefills or tokens.length.size == 1 else capacity_factor,
            balance_weight=self.balance_weight if training else 0.0,
            routing=self.router(for_router, self.num_experts, self.top_k, self.normalizes, inputs),
        )
