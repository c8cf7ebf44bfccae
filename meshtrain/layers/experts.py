"""A mixture of experts (Lepikhin et al., 2020; Fedus et al., 2021).

Each expert has `capacity` slots for each row of the batch. A one-hot tensor, `dispatch`, says which
token goes to which slot. One product with it collects the tokens, and another puts them back:

    x              [batch, length, d_model]
    dispatch       [batch, length, _experts, capacity]
    expert inputs  [batch, _experts, capacity, d_model], renamed [expert_batch, experts, ...]
"""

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

    An expert takes a fixed number of tokens from each row, earliest first, and drops the others.

    Args:
        x: `[batch, length, channels]`. The router reads its last dimension.
        groups: For each group of like experts, their number and the function that applies them all
            to a tensor that has the dimension `experts`.
        length: The sequence dimension of `x`.
        real: `[batch, length]`. False for padding, which goes to no expert.
        capacity_factor: An expert's capacity, as a multiple of an even share of the tokens.
        balance_weight: The weight of the load-balancing loss, `expert_balance`.
        log_drops: Adds the summary `dropped_tokens`, the share of choices that found no room.

    >>> def experts(x):
    ...     return mt.layers.dense(x, "d_model:4", expert_dims="experts")
    >>> x, real = mt.ones("batch:2,length:8,d_model:4"), mt.ones("batch:2,length:8", bool)
    >>> mt.layers.mixture_of_experts(x, [(3, experts)], "length", real).shape
    [batch=2, length=8, d_model=4]
    """
    length = x.shape[length]
    channels = x.shape[-1]
    group_sizes = [size for size, _ in groups]
    experts = Dimension("_experts", sum(group_sizes))
    even_share = top_k * length.size / experts.size
    capacity = Dimension("capacity", min(length.size, math.ceil(capacity_factor * even_share)))

    # Route. The probabilities, `chosen` and the gates are [batch, length, _experts].
    router = mt.get_variable("router", [channels, experts])
    logits = mt.einsum([x, router], reduced_dims=channels, dtype="float32")
    probabilities = mt.softmax(logits, experts)
    _, choices = mt.top_k(probabilities, experts, Dimension("_choice", top_k))
    chosen = mt.reduce_any(mt.one_hot(choices, experts, bool), "_choice") & real
    gates = mt.where(chosen, probabilities, 0)
    if top_k > 1:
        gates /= mt.maximum(mt.reduce_sum(gates, experts), 1e-9)

    # A token's slot is the number of earlier tokens that chose the same expert. A slot beyond the
    # capacity has a one-hot row of zeros, which drops the token.
    slot = mt.cumsum(mt.cast(chosen, "int32"), length, exclusive=True)
    dispatch = mt.cast(mt.one_hot(slot, capacity, bool) & chosen, x.dtype)
    if log_drops:
        mt.summary("dropped_tokens", slot >= capacity.size, chosen)
    if balance_weight:
        _add_balance_loss(probabilities, chosen, real, length, balance_weight / top_k)

    inputs = mt.einsum([dispatch, x], reduced_dims=length)
    group_inputs = mt.split(inputs, experts, group_sizes)
    group_outputs = []
    for group_input, (_, apply_experts) in zip(group_inputs, groups, strict=True):
        output = apply_experts(rename_dimensions(group_input, _TO_EXPERTS))
        group_outputs.append(rename_dimensions(output, _FROM_EXPERTS))
    combine = dispatch * mt.cast(gates, x.dtype)
    return mt.einsum([combine, mt.concat(group_outputs, experts)], x.shape)


def _add_balance_loss(
    probabilities: Tensor, chosen: Tensor, real: Tensor, length: Dimension, weight: float
) -> None:
    """Adds Switch Transformer's load-balancing loss, which is least when the load is even.

    For each row, it sums each expert's share of the tokens times its mean probability.
    """
    experts = probabilities.shape["_experts"]
    tokens = mt.reduce_sum(mt.cast(real, "float32"), length)  # [batch]
    load = mt.reduce_sum(mt.cast(chosen, "float32"), length)  # [batch, _experts]
    total_probability = mt.reduce_sum(mt.where(real, probabilities, 0), length)  # [batch, _experts]
    overlap = experts.size * mt.reduce_sum(load * total_probability, experts)
    imbalance = overlap / mt.square(mt.maximum(tokens, 1))
    mt.add_loss("expert_balance", weight * imbalance, tokens)
