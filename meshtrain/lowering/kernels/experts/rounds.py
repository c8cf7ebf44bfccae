"""The rounds in which tokens go to experts, once it is known which devices hold the experts."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.language.graph import Operation
from meshtrain.language.operations.experts.slots import EXPERTS, Queues
from meshtrain.lowering.kernels.heavy import Footprint, Target
from meshtrain.lowering.sharding.sharder import Sharder


class SlotsByDevice:
    """The `HeavyOperation` of `assign_slots`. Only experts on one device can share slots."""

    choice = None
    length_multiple = 1

    def __init__(self, operation: Operation, target: Target) -> None:
        assert isinstance(operation.function, Queues)
        self._queues = operation.function.split(target.layout.ways_of(EXPERTS))
        self._splits = (
            [target.layout.split(x.shape) for x in operation.inputs],
            [target.layout.split(y.shape) for y in operation.outputs],
        )

    def lower(self, sharder: Sharder) -> Callable[..., Any]:
        return sharder.per_shard(self._queues, *self._splits, checked=False)

    def footprint(self) -> Footprint:
        return Footprint()


def add_later_rounds(
    one_round: Callable[[jax.Array, Sequence[jax.Array]], jax.Array],
    rounds: jax.Array,
    operands: Sequence[jax.Array],
    result: jax.ShapeDtypeStruct,
) -> jax.Array:
    """The sum of `one_round(index, operands)`, for `index` from 1 to `rounds - 1`.

    JAX cannot differentiate a loop whose length depends on the data. So the backward pass is a
    second such loop, which computes each round again. Memory does not grow with the rounds.
    """

    def forward(rounds: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
        zeros = jnp.zeros(result.shape, result.dtype)
        return jax.lax.fori_loop(1, rounds, lambda i, total: total + one_round(i, operands), zeros)

    def backward(inputs: Any, gradient: jax.Array) -> tuple[None, list[jax.Array | None]]:
        rounds, operands = inputs

        def add_round(index: jax.Array, totals: Any) -> Any:
            _, pull_back = jax.vjp(lambda arrays: one_round(index, arrays), operands)
            pairs = zip(totals, *pull_back(gradient), strict=True)
            return [None if total is None else total + term for total, term in pairs]

        zeros = [
            jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.floating) else None for x in operands
        ]
        return None, jax.lax.fori_loop(1, rounds, add_round, zeros)

    function = jax.custom_vjp(forward)
    function.defvjp(lambda *inputs: (forward(*inputs), inputs), backward)
    return function(rounds, list(operands))
