"""Rematerialisation policies: what each pass of a loop keeps for the backward pass."""

from collections.abc import Callable, Sequence

from meshtrain.language.graph import Operation
from meshtrain.language.operations.control import Loop
from meshtrain.language.tensor import Tensor


def _projections(operation: Operation) -> Sequence[Tensor]:
    is_product = operation.kind in ("contraction", "convolution")
    has_weights = any(x.operation.kind == "read" for x in operation.inputs)
    return operation.outputs if is_product and has_weights else ()


def _attention_inputs(operation: Operation) -> Sequence[Tensor]:
    return operation.inputs[:3] if operation.kind == "attention" else ()


# From the most kept to the least. None keeps all that the backward pass reads.
REMAT_POLICIES: dict[str, Callable[[Operation], Sequence[Tensor]] | None] = {
    "none": None,
    "projections": _projections,
    "qkv": _attention_inputs,
    "full": lambda _: (),
}


def kept_tensors(loop: Loop, policy: str) -> frozenset[Tensor] | None:
    """What is kept beside the loop's state, or None if nothing is computed again."""
    keeps = REMAT_POLICIES[policy]
    return keeps and frozenset(x for operation in loop.body.operations for x in keeps(operation))
