"""A mixture of experts (Lepikhin et al., 2020; Fedus et al., 2021)."""

import math
from collections.abc import Callable, Sequence

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.language.graph import BATCH
from meshtrain.language.operations.shaping import rename_dimensions
from meshtrain.language.shapes import DimensionLike

# Tokens are split by `batch` and weights by `experts`, perhaps on one axis. No tensor may have
# both, so each side of the exchange has its own names, and the renaming is the all-to-all.
_TO_EXPERTS = {BATCH: "expert_batch", "_experts": "experts"}
_FROM_EXPERTS = {new: old for old, new in _TO_EXPERTS.items()}


def mixture_of_experts(
    x: Tensor,
    groups: Sequence[tuple[int, Callable[[Tensor], Tensor]]],
    length: DimensionLike,
    real: Tensor,
    top_k: int = 2,
    capacity_factor: float = 1.25,
    balance_weight: float = 0.0,
    log_drops: bool = True,
) -> Tensor:
    """Sends each token to `top_k` experts, and adds up their outputs, weighed by the router.

    An expert takes a fixed number of tokens from each row, earliest first, and gives the others
    nothing. The summary `dropped_tokens` is the share of choices that found no room.

    Args:
        x: Its last dimension is the one that the router reads.
        groups: For each run of like experts, their number and the function that applies them all
            to a tensor that has the dimension `experts`.
        real: False for padding, which takes no room.
    """
    length, channels = x.shape[length], x.shape[-1]
    experts = Dimension("_experts", sum(count for count, _ in groups))
    even_share = top_k * length.size / experts.size
    capacity = Dimension("capacity", min(length.size, math.ceil(capacity_factor * even_share)))

    router = mt.get_variable("router", [channels, experts])
    logits = mt.einsum([x, router], reduced_dims=channels, dtype="float32")
    probabilities = mt.softmax(logits, experts)
    _, choices = mt.top_k(probabilities, experts, Dimension("_choice", top_k))
    chosen = mt.reduce_any(mt.one_hot(choices, experts, bool), "_choice") & real
    gates = mt.where(chosen, probabilities, 0)
    if top_k > 1:
        gates /= mt.maximum(mt.reduce_sum(gates, experts), 1e-9)
    place = mt.cumsum(mt.cast(chosen, "int32"), length, exclusive=True)
    dispatch = mt.cast(mt.one_hot(place, capacity, bool) & chosen, x.dtype)
    if log_drops:
        mt.summary("dropped_tokens", place >= capacity.size, chosen)
    if balance_weight:
        _add_balance_loss(probabilities, chosen, real, length, balance_weight / top_k)

    inputs = mt.einsum([dispatch, x], reduced_dims=length)
    outputs = [
        rename_dimensions(apply(rename_dimensions(part, _TO_EXPERTS)), _FROM_EXPERTS)
        for part, (_, apply) in zip(
            mt.split(inputs, experts, [n for n, _ in groups]), groups, strict=True
        )
    ]
    return mt.einsum([dispatch * mt.cast(gates, x.dtype), mt.concat(outputs, experts)], x.shape)


def _add_balance_loss(
    probabilities: Tensor, chosen: Tensor, real: Tensor, length: Dimension, weight: float
) -> None:
    """For each row, the experts' loads times their mean probabilities. It is least when even."""
    experts = probabilities.shape["_experts"]
    tokens = mt.reduce_sum(mt.cast(real, "float32"), length)
    load = mt.reduce_sum(mt.cast(chosen, "float32"), length)
    mass = mt.reduce_sum(mt.where(real, probabilities, 0), length)
    imbalance = (
        experts.size * mt.reduce_sum(load * mass, experts) / mt.square(mt.maximum(tokens, 1))
    )
    mt.add_loss("expert_balance", weight * imbalance, tokens)
