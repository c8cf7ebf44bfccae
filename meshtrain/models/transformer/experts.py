"""The settings that turn a Transformer's feed-forward layers into mixtures of experts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal

import gin
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain import layers
from meshtrain.language import Tensor, UserError
from meshtrain.models.interface import Depth, Tokens, adjustable

# From an input, a multiple of the base hidden size and the experts' dimension, to an output.
FeedForward = Callable[[Tensor, float, str], Tensor]


@gin.register
@dataclasses.dataclass(frozen=True)
class ExpertGroup:
    """Consecutive experts that are alike.

    Args:
        experts: A share of all the experts if below 1, and otherwise a count. The last group takes
            those that are left.
        depth: The number of feed-forward layers, each of which adds to the ones before.
        width: Their hidden size, as a multiple of `D_FF`.
    """

    experts: PositiveFloat = 1
    depth: Depth = 1
    width: PositiveFloat = 1

    def apply(self, feed_forward: FeedForward, name: str, x: Tensor) -> Tensor:
        added = None
        for layer in range(self.depth):
            with mt.variable_scope(f"{name}/layer_{layer}"):
                y = feed_forward(x if added is None else x + added, self.width, "experts")
            added = y if added is None else added + y
        assert added is not None
        return added


@gin.register
@dataclasses.dataclass(frozen=True)
class Experts:
    num_experts: PositiveInt
    top_k: Literal[1, 2] = 2
    groups: Sequence[ExpertGroup] = (ExpertGroup(),)
    capacity_factor: PositiveFloat = adjustable(1.25)
    # By default there is room for every token, so that no example's result depends on its padding.
    eval_capacity_factor: PositiveFloat | None = adjustable(None)
    balance_weight: NonNegativeFloat = adjustable(0.01)

    def __post_init__(self) -> None:
        if self.top_k > self.num_experts:
            raise UserError(f"Experts.top_k = {self.top_k} needs at least that many experts")
        if not self.groups or any(count < 1 or count % 1 for count in self.counts):
            raise UserError(
                f"Experts.groups would take {self.counts} of the {self.num_experts} experts; "
                "each needs a whole number, and at least one"
            )

    @property
    def counts(self) -> list[float]:
        given = [group.experts for group in self.groups[:-1]]
        counts = [n if n >= 1 else round(n * self.num_experts) for n in given]
        return [*counts, self.num_experts - sum(counts)]

    def __call__(
        self, x: Tensor, tokens: Tokens, feed_forward: FeedForward, training: bool
    ) -> Tensor:
        groups = [
            (int(count), functools.partial(group.apply, feed_forward, f"group_{index}"))
            for index, (count, group) in enumerate(zip(self.counts, self.groups, strict=True))
        ]
        factor = self.capacity_factor if training else self.eval_capacity_factor or self.num_experts
        return layers.mixture_of_experts(
            x,
            groups,
            tokens.length,
            tokens.real,
            self.top_k,
            factor,
            balance_weight=self.balance_weight if training else 0.0,
            log_drops=tokens.length.size > 1,  # A decoding step drops nothing, and cannot log.
        )
