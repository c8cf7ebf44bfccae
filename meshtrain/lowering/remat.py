"""Rematerialisation policies: what each pass of a loop keeps for the backward pass.

Whatever else the backward pass reads is computed again, from what was kept and from the loop's
state, which is always kept. The interpreter and the planner both ask `kept_tensors`.

`jax.checkpoint` knows values by name. The interpreter gives one to each kept tensor, except to the
output of attention. Its kernel names that, with the softmax statistics, in the form in which its
own backward pass reads them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from meshtrain.language.graph import Graph, Operation, Tensor, ancestors
from meshtrain.language.operations.control import Loop
from meshtrain.language.operations.eight_bits import SCALES
from meshtrain.lowering.kernels.kernel import ATTENTION_RESIDUALS
from meshtrain.lowering.offload import HOST_MEMORY, may_wait_on_host
from meshtrain.lowering.rules import lowering_rule, unpacks_weights

# Gives the tensors that are kept of one operation in a loop's body.
Selector = Callable[[Operation], Sequence[Tensor]]

_KEPT, _KEPT_ON_DEVICE = "kept", "kept_on_device"


def _products_with_weights(operation: Operation) -> Sequence[Tensor]:
    sources = [lowering_rule(x.operation) for x in operation.inputs]
    has_weights = any(rule.reads_variable or rule.unpacks for rule in sources)
    return operation.outputs if lowering_rule(operation).projects and has_weights else ()


def _queries_keys_and_values(operation: Operation) -> Sequence[Tensor]:
    return operation.inputs[:3] if lowering_rule(operation).attends else ()


def _attention_output(operation: Operation) -> Sequence[Tensor]:
    return operation.outputs if lowering_rule(operation).attends else ()


def _all_that_is_costly(operation: Operation) -> Sequence[Tensor]:
    return () if lowering_rule(operation).is_cheap else operation.outputs


# JAX saves only those named values that the backward pass reads. So the next two cost no memory:
# each is saved in place of the products that it is made from, and spares that work.


def _sums_of_products(operation: Operation) -> Sequence[Tensor]:
    """A product with a bias, a residual stream or an adapter's product added to it."""

    def is_only_added(x: Tensor) -> bool:
        source = _before_rearranging(x)
        readers = [op for op in operation.block.operations if source in op.inputs]
        if len(readers) != 1 or x.bytes != operation.outputs[0].bytes:
            return False
        return bool(_products_with_weights(source.operation) or _sums_of_products(source.operation))

    return (
        operation.outputs if operation.is_sum and any(map(is_only_added, operation.inputs)) else ()
    )


def _rotated_products(operation: Operation) -> Sequence[Tensor]:
    """Queries and keys, if nothing costly was done to them. They are not yet gathered."""
    if not lowering_rule(operation).attends:
        return ()
    products = {y for op in operation.block.operations for y in _products_with_weights(op)}

    def is_cheap(x: Tensor) -> bool:
        steps = [op for op in ancestors([x], products) if op.block is operation.block]
        return all(lowering_rule(op).is_cheap for op in steps)

    return [_before_rearranging(x) for x in _queries_keys_and_values(operation) if is_cheap(x)]


def _before_rearranging(x: Tensor) -> Tensor:
    while lowering_rule(x.operation).rearranges and len(x.operation.inputs) == 1:
        if x.operation.inputs[0].bytes != x.bytes:
            break
        (x,) = x.operation.inputs
    return x


# From the most kept to the least.
REMAT_POLICIES: dict[str, Sequence[Selector]] = {
    "none": (_all_that_is_costly, _sums_of_products, _rotated_products),
    "projections": (
        _products_with_weights,
        _attention_output,
        _sums_of_products,
        _rotated_products,
    ),
    "attention": (_queries_keys_and_values, _attention_output),
    "qkv": (_queries_keys_and_values,),
    "full": (),
}


def kept_tensors(loop: Loop, remat: str, platform: str) -> frozenset[Tensor] | None:
    """What the policy `remat` keeps beside the loop's state, or None for all that JAX would.

    Left alone, JAX keeps each layer's gathered weights, and the float32 steps of each norm. So on
    an accelerator even "none" computes elementwise values, and gathers weights, again. So it does
    wherever weights are packed.
    """
    if lowering_rule(loop).is_chunked:
        return frozenset()
    if remat == "none" and platform == "cpu" and not unpacks_weights(loop):
        return None
    selectors, operations = REMAT_POLICIES[remat], loop.body.operations
    return frozenset(x for select in selectors for op in operations for x in select(op))


def activation_offload_faults(graph: Graph, remat: str) -> list[str]:
    """Why no activation of this graph can be offloaded under the policy `remat`, if so."""
    if not any(isinstance(operation, Loop) for operation in graph.operations):
        return [
            "offload of activations acts on the layers of a repeat or scan, and this model has "
            "none. Set OFFLOAD to 'none' or 'optimizer'."
        ]
    if remat == "none":
        policies = ", ".join(repr(name) for name in REMAT_POLICIES if name != remat)
        return [
            f"offload of activations moves what a remat policy keeps, and REMAT is {remat!r}. "
            f"Set REMAT to one of {policies}."
        ]
    return []


def mark_as_kept(array: jax.Array, x: Tensor) -> jax.Array:
    """Names `array`, the value of the kept tensor `x`, unless its kernel has done so."""
    name = _name_of(x)
    return array if name == ATTENTION_RESIDUALS else checkpoint_name(array, name)


def checkpoint_policy(kept: Iterable[Tensor], offload: bool) -> Callable[..., Any]:
    """The policy under which `jax.checkpoint` keeps these tensors, once they are marked.

    With `offload` they go to the host as they are made, and come back for the backward pass.
    """
    names = {_name_of(x) for x in kept}
    if not offload:
        return jax.checkpoint_policies.save_only_these_names(*names, SCALES)
    return jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved={SCALES} | names & {_KEPT_ON_DEVICE},
        names_which_can_be_offloaded=names - {_KEPT_ON_DEVICE},
        offload_src="device",
        offload_dst=HOST_MEMORY,
    )


def _name_of(x: Tensor) -> str:
    if lowering_rule(x.operation).attends:
        return ATTENTION_RESIDUALS
    return _KEPT if may_wait_on_host(x.shape) else _KEPT_ON_DEVICE
