"""A mixture of experts (Lepikhin et al., 2020; Fedus et al., 2021; Gale et al., 2022).

Each expert has `capacity` slots for each row of the batch. A sort of the router's choices gives the
tokens their slots. One gather takes them there, and another brings the results back:

    x                [batch, length, d_model]
    choices, gates   [batch, length, _choice]
    slots            [batch, _experts, _capacity, d_model], renamed [expert_batch, experts, ...]
    results          [batch, length, _choice, d_model], which the gates weigh

With a capacity factor, a token that finds its expert's slots taken is dropped. With none, the
experts of a device share their slots, and any tokens that are left go in further rounds.
`language/operations/experts/` explains both.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshtrain import language as mt
from meshtrain.language import Dimension, Shape, Tensor, UserError
from meshtrain.language.graph import BATCH, Operation, current_graph, emit
from meshtrain.language.operations.experts.pooling import PooledExperts
from meshtrain.language.operations.experts.slots import (
    EXPERTS,
    Assignment,
    LaterRounds,
    Queues,
    assign_slots,
    move_vectors,
)
from meshtrain.language.operations.shaping import rename_dimensions, renamed_shape
from meshtrain.language.shapes import DimensionLike

# Tokens are split by `batch` and weights by `experts`, perhaps on one axis. No tensor may have
# both, so each side of the exchange has its own names, and the renaming is the all-to-all.
_TO_EXPERTS = {BATCH: "expert_batch", "_experts": EXPERTS, "_capacity": "capacity"}
_FROM_EXPERTS = {new: old for old, new in _TO_EXPERTS.items()}

# Shared slots, as a multiple of an even share. A device with more tokens needs a second round.
_HEADROOM = 1.25
_CAPACITY_STEP = 8  # They come in multiples of this, so that a layout can split `capacity`.


class Routing(NamedTuple):
    """A router's verdict on each token."""

    gates: Tensor  # [batch, length, _choice]: the weight of each expert that it chose.
    choices: Tensor  # [batch, length, _choice]: those experts.
    probabilities: Tensor  # [batch, length, _experts], for the load-balancing loss.

    def normalized(self) -> "Routing":
        """With each token's gates scaled to a sum of 1."""
        total = mt.maximum(mt.reduce_sum(self.gates, "_choice"), 1e-20)
        return self._replace(gates=self.gates / total)


def router_logits(x: Tensor, experts: int) -> Tensor:
    """Float32 `[..., _experts]`, from the last dimension of `x` and the variable `router`."""
    router = mt.get_variable("router", [x.shape[-1], Dimension("_experts", experts)])
    return mt.einsum([x, router], reduced_dims=x.shape[-1], dtype="float32")


def softmax_routing(logits: Tensor, top_k: int) -> Routing:
    probabilities = mt.softmax(logits, "_experts")
    return Routing(*mt.top_k(probabilities, "_experts", Dimension("_choice", top_k)), probabilities)


def mixture_of_experts(
    x: Tensor,
    groups: Sequence[tuple[int, Callable[[Tensor], Tensor]]],
    length: DimensionLike,
    real: Tensor,
    top_k: int = 2,
    capacity_factor: float | None = 1.25,
    balance_weight: float = 0.0,
    log_drops: bool = True,
    normalize_gates: bool | None = None,
    routing: Routing | None = None,
) -> Tensor:
    """Sends each token to `top_k` experts, and adds up their outputs, weighed by the router.

    Args:
        x: `[batch, length, channels]`. The router reads its last dimension.
        groups: For each group of like experts, their number and the function that applies them all
            to a tensor `[expert_batch, experts, capacity, channels]`.
        length: The sequence dimension of `x`.
        real: `[batch, length]`. False for padding, which goes to no expert.
        capacity_factor: How many tokens an expert takes from each row, earliest first, as a
            multiple of an even share. It drops the others. With None no token is dropped, and the
            function must treat each slot by itself.
        balance_weight: The weight of the load-balancing loss, `expert_balance`.
        log_drops: Adds the summary `dropped_tokens`, the share of choices that found no room.
        normalize_gates: Scales a token's weights to a sum of 1. By default, if `top_k` is above 1.
        routing: From a router of your own, whose gates are used as they are.

    >>> def experts(x):
    ...     return mt.layers.dense(x, "d_model:4", expert_dims="experts")
    >>> x, real = mt.ones("batch:2,length:8,d_model:4"), mt.ones("batch:2,length:8", bool)
    >>> mt.layers.mixture_of_experts(x, [(3, experts)], "length", real).shape
    [batch=2, length=8, d_model=4]
    """
    length, channels = x.shape[length], x.shape[-1]
    experts = Dimension("_experts", sum(size for size, _ in groups))
    if not 1 <= top_k <= experts.size:
        raise UserError(f"top_k = {top_k} must be from 1 to the number of experts, {experts.size}")

    if routing is None:
        routing = softmax_routing(router_logits(x, experts.size), top_k)
        if normalize_gates or (normalize_gates is None and top_k > 1):
            routing = routing.normalized()
    gates, choices = mt.where(real, routing.gates, 0), mt.where(real, routing.choices, -1)
    if balance_weight:
        chosen = mt.reduce_any(mt.one_hot(choices, experts, bool), "_choice")
        _add_balance_loss(routing.probabilities, chosen, real, length, balance_weight / top_k)

    # A row's tokens queue in order, so a device needs whole rows, however the length is split.
    rows = x.shape - length - channels
    routed = _Routed(
        *(
            mt.anonymize(mt.transpose(y, [*rows, length, *(y.shape - rows - length)]), length)
            for y in (x, choices, gates)
        )
    )
    even_share = top_k * length.size / experts.size
    outputs, first_expert = [], 0
    for size, function in groups:
        group = routed._replace(choices=routed.choices - first_expert)
        first_expert += size
        if capacity_factor is None:
            outputs.append(_without_dropping(group, size, function, even_share))
        else:
            capacity = min(length.size, math.ceil(capacity_factor * even_share))
            outputs.append(_with_capacity(group, size, function, capacity, log_drops))
    if capacity_factor is None and log_drops:
        mt.summary("dropped_tokens", mt.zeros_like(real), real)
    total = sum(outputs[1:], outputs[0])
    return mt.transpose(mt.rename_dimension(total, routed.length, length), x.shape)


class _Routed(NamedTuple):
    """Tokens and the router's verdict on them."""

    x: Tensor  # [*rows, _length, channels]
    choices: Tensor  # [*rows, _length, _choice], counted from the group's first expert.
    gates: Tensor  # [*rows, _length, _choice]

    @property
    def length(self) -> Dimension:
        return self.x.shape[-2]

    def through(self, slots: Assignment, apply_experts: Callable[[Tensor], Tensor]) -> Tensor:
        """Takes the tokens that have slots to the experts, and adds up their weighed results."""
        rows, top_k = slots.rounds.shape, self.choices.shape["_choice"].size
        inputs = move_vectors(self.x, slots.choice // top_k, slots.slot, rows)
        inputs = rename_dimensions(inputs, _TO_EXPERTS)
        outputs = mt.broadcast(apply_experts(inputs), inputs.shape)
        outputs = rename_dimensions(outputs, _FROM_EXPERTS)
        results = move_vectors(outputs, slots.slot, slots.choice, rows)
        return mt.einsum([mt.cast(self.gates, self.x.dtype), results], self.x.shape)


def _with_capacity(
    routed: _Routed,
    experts: int,
    function: Callable[[Tensor], Tensor],
    capacity: int,
    log_drops: bool,
) -> Tensor:
    """One group's weighted outputs, if each expert has `capacity` slots to itself."""
    queues = Queues(experts, capacity, pools=experts)
    slots = assign_slots(routed.choices, queues, round_index=mt.constant(0))
    if log_drops:
        is_in_group = (routed.choices >= 0) & (routed.choices < experts)
        mt.summary("dropped_tokens", slots.slot >= experts * capacity, is_in_group)
    return routed.through(slots, function)


def _without_dropping(
    routed: _Routed, experts: int, function: Callable[[Tensor], Tensor], even_share: float
) -> Tensor:
    """One group's weighted outputs, for every token that chose one of its experts."""
    graph, x = current_graph(routed.x), routed.x
    length = routed.length.size
    capacity = min(length, _CAPACITY_STEP * math.ceil(_HEADROOM * even_share / _CAPACITY_STEP))
    rows = renamed_shape(x, {BATCH: _TO_EXPERTS[BATCH]}).dims[:-2]
    input_shape = Shape([*rows, (EXPERTS, experts), ("capacity", capacity), x.shape[-1]])

    restore_names = graph.remember_names()
    pooled = PooledExperts(function, input_shape, x.dtype)
    if not pooled.can_pool:  # Then each expert needs slots of its own, for a whole row.
        restore_names()
        return _with_capacity(routed, experts, function, length, log_drops=False)

    queues = Queues(experts, capacity, pools=1)

    def one_round(index: Tensor) -> tuple[Tensor, Assignment]:
        slots = assign_slots(routed.choices, queues, index)
        owners = rename_dimensions(slots.owner, _TO_EXPERTS)
        return routed.through(slots, lambda x: pooled(x, owners, even_share / capacity)), slots

    output, slots = one_round(mt.constant(0))
    if capacity == length:
        return output
    rounds = mt.reduce_max(slots.rounds)
    with graph.subgraph() as body:
        body.parameters += emit(Operation(kind="parameter"), [(rounds.shape, rounds.dtype)], body)
        body.results.append(one_round(*body.parameters)[0])
    first_round = slots.slot.operation
    later = LaterRounds(inputs=(rounds, *body.captures), body=body, first_round=first_round)
    return output + emit(later, [(output.shape, output.dtype)])[0]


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
