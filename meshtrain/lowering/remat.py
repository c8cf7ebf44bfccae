"""Rematerialisation policies: what each pass of a loop keeps for the backward pass.

Whatever else the backward pass reads is computed again, from what was kept and from the loop's
state, which is always kept. The interpreter and the planner both ask `kept_tensors`.
"""

from collections.abc import Callable, Sequence

from meshtrain.language.graph import Operation, Tensor
from meshtrain.language.operations.control import Loop
from meshtrain.lowering.rules import lowering_rule

# Gives the tensors that are kept of one operation in a loop's body.
Policy = Callable[[Operation], Sequence[Tensor]]


def _products_with_weights(operation: Operation) -> Sequence[Tensor]:
    has_weights = any(lowering_rule(x.operation).reads_variable for x in operation.inputs)
    return operation.outputs if lowering_rule(operation).projects and has_weights else ()


def _queries_keys_and_values(operation: Operation) -> Sequence[Tensor]:
    return operation.inputs[:3] if lowering_rule(operation).attends else ()


def _nothing(operation: Operation) -> Sequence[Tensor]:
    return ()


# From the most kept to the least. With no policy, all that the backward pass reads is kept.
REMAT_POLICIES: dict[str, Policy | None] = {
    "none": None,
    "projections": _products_with_weights,
    "qkv": _queries_keys_and_values,
    "full": _nothing,
}


def kept_tensors(loop: Loop, remat: str) -> frozenset[Tensor] | None:
    """What the policy `remat` keeps beside the loop's state, or None if it recomputes nothing."""
    policy = REMAT_POLICIES[remat]
    if policy is None:
        return None
    return frozenset(x for operation in loop.body.operations for x in policy(operation))
