"""Applies experts to slots that they share, so that each does only its own tokens' work.

An expert function is written for slots `[expert_batch, experts, capacity]`, where a slot belongs
to the expert at its index. In a pool, a slot has whichever owner its token chose. Each device sorts
its slots by owner, which gives every expert one run of them:

    index along experts    0  0  0    1  1  1    2  2  2
    owner                  0  1  1    1  1  1    2  .  .        `.` is an empty slot

The function is recorded once, and replayed with two kinds of operation replaced:

    a product with weights [experts, ...]        a grouped product, which multiplies run by run
    an elementwise one with [experts, ...]       the same, with the entries of each slot's owner

The other operations treat all slots alike, and so stay as they are.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from meshtrain.language.arrays import align
from meshtrain.language.graph import Block, Operation, Tensor, apply, current_graph, emit
from meshtrain.language.operations.experts.slots import EXPERTS, move_vectors
from meshtrain.language.operations.shaping import broadcast, transpose
from meshtrain.language.shapes import Shape

# With no weights of the experts among their inputs, these do the same to every slot.
_SAME_FOR_EVERY_SLOT = ("elementwise", "contraction", "reduction", "reshape", "gather", "lookup")


@dataclasses.dataclass(frozen=True)
class GroupedProduct:
    """Multiplies each slot by its owner's weights. An empty slot gives zeros.

    This is its plain form, for the search for NaNs. The lowering has a kernel for each platform.
    """

    dtype: np.dtype

    def __call__(self, x: jax.Array, weights: jax.Array, owners: jax.Array) -> jax.Array:
        """[*slots, *inputs], [experts, *inputs, *outputs], [*slots] -> [*slots, *outputs]."""
        experts, inputs = len(weights), x.shape[owners.ndim :]
        product = jax.lax.ragged_dot(
            x.reshape(owners.size, -1).astype(self.dtype),
            weights.reshape(experts, math.prod(inputs), -1).astype(self.dtype),
            jnp.diff(run_bounds(owners, experts)),
        )
        return product.reshape(*owners.shape, *weights.shape[1 + len(inputs) :])


def run_bounds(owners: jax.Array, experts: int) -> jax.Array:
    """[experts + 1]: expert e's run of the sorted slots is from bounds[e] to bounds[e + 1]."""
    return jnp.sum(owners.ravel() < jnp.arange(experts + 1)[:, None], axis=1)


class PooledExperts:
    """An expert function, recorded for inputs of one shape, `[*slots, channels]`.

    Recording makes the function's variables, and adds nothing to what the graph runs.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], shape: Shape, dtype: np.dtype) -> None:
        with current_graph().subgraph() as body:
            (self._input,) = emit(Operation(kind="parameter"), [(shape, dtype)], body)
            self._output = broadcast(function(self._input), shape)
        self._body: Block = body
        self._slots = shape - shape[-1]
        self._slotted = {self._input}  # The tensors that depend on the input.
        for operation in body.operations:
            if not self._slotted.isdisjoint(operation.inputs):
                self._slotted.update(operation.outputs)

    @property
    def can_pool(self) -> bool:
        """Whether a token's result is sure not to depend on the slot that it has.

        Dropout's does, and so may that of a JAX function or a loop. A side output would count the
        slots of one round alone.
        """
        body = self._body
        if body.losses or body.summaries or body.assignments or self._output not in self._slotted:
            return False
        return all(self._can_replay(operation) for operation in body.operations[1:])

    def __call__(self, x: Tensor, owners: Tensor, occupancy: float) -> Tensor:
        """Applies to each slot of `x` the expert that `owners` names.

        Args:
            owners: `[*slots]`, counted among a device's experts, and beyond them if it is empty.
            occupancy: The share of the slots that are filled, for the count of FLOPs.
        """
        owners, order, inverse = apply(
            "reduction", _sort, [owners], [owners.shape] * 3, name="sort", per_shard=True
        )
        replayed = {self._input: move_vectors(x, order, inverse, rows=Shape())}
        for operation in self._body.operations[1:]:
            inputs = tuple(replayed.get(tensor, tensor) for tensor in operation.inputs)
            outputs: tuple[Tensor, ...]
            if not self._applies_weights(operation):
                outputs = _copy(operation, inputs)
            elif operation.kind == "contraction":
                outputs = (self._grouped_product(operation, inputs, owners, occupancy),)
            else:
                outputs = (self._with_owners_entries(operation, inputs, owners),)
            replayed.update(zip(operation.outputs, outputs, strict=True))
        return move_vectors(replayed[self._output], inverse, order, rows=Shape())

    def _applies_weights(self, operation: Operation) -> bool:
        """Whether it combines the slots with something that differs from expert to expert."""
        others = [x for x in operation.inputs if x not in self._slotted]
        return len(others) < len(operation.inputs) and any(EXPERTS in x.shape for x in others)

    def _can_replay(self, operation: Operation) -> bool:
        if self._slotted.isdisjoint(operation.inputs):
            return operation.function is not None or operation.kind == "read"
        for x in (*operation.inputs, *operation.outputs):
            slot_dims = {dim for dim in self._slots if dim in x.shape.dims}
            if x in self._slotted and slot_dims != set(self._slots):
                return False
            if x not in self._slotted and slot_dims - {self._slots[EXPERTS]}:
                return False
        if not self._applies_weights(operation):
            return operation.kind in _SAME_FOR_EVERY_SLOT
        return operation.kind == "elementwise" or self._is_dense_layer(operation)

    def _is_dense_layer(self, operation: Operation) -> bool:
        """Whether it is `[*slots, *inputs] x [experts, *inputs, *outputs]`, in any order."""
        if operation.kind != "contraction" or len(operation.inputs) != 2:
            return False
        x, weights = sorted(operation.inputs, key=lambda tensor: tensor not in self._slotted)
        inputs, outputs = (set(y.shape - self._slots) for y in (x, operation.outputs[0]))
        return inputs.isdisjoint(outputs) and inputs | outputs == set(weights.shape - EXPERTS)

    def _grouped_product(
        self, product: Operation, inputs: tuple[Tensor, ...], owners: Tensor, occupancy: float
    ) -> Tensor:
        x, weights = inputs if product.inputs[0] in self._slotted else inputs[::-1]
        (y,), slots = product.outputs, self._slots
        reduced, new = x.shape - slots, y.shape - slots
        (result,) = apply(
            "grouped_product",
            GroupedProduct(y.dtype),
            [
                transpose(x, slots + reduced),
                transpose(weights, [EXPERTS, *reduced, *new]),
                owners,
            ],
            [slots + new],
            flops=occupancy * product.flops,
        )
        if product.matmul_dtype == "float8":  # No kernel has int8's scale for each row.
            result.operation.matmul_dtype = product.matmul_dtype
        return transpose(result, y.shape)

    def _with_owners_entries(
        self, operation: Operation, inputs: tuple[Tensor, ...], owners: Tensor
    ) -> Tensor:
        """Calls an elementwise function as if every slot were an expert of its own."""
        slots, (y,), elementwise = self._slots, operation.outputs, operation.function
        experts = Shape(slots[EXPERTS])
        assert elementwise

        def along_experts(array: jax.Array, x: Tensor, owners: jax.Array) -> jax.Array:
            rest = x.shape - slots
            if x in self._slotted:
                array = jax.lax.collapse(align(array, x.shape, slots + rest), 0, len(slots))
            elif EXPERTS in x.shape:
                # The gradient adds up every use of an entry, which a 16-bit sum cannot do.
                is_float = jnp.issubdtype(x.dtype, jnp.floating)
                table = align(array, x.shape, experts + rest).astype("f4" if is_float else x.dtype)
                array = jnp.take(table, owners.ravel(), axis=0, mode="clip").astype(x.dtype)
            else:
                return array
            return align(array, experts + rest, x.shape)

        def function(owners: jax.Array, *arrays: jax.Array) -> jax.Array:
            pairs = zip(arrays, operation.inputs, strict=True)
            result = elementwise(*(along_experts(array, x, owners) for array, x in pairs))
            result = align(result, y.shape, slots | y.shape)
            return result.reshape(*owners.shape, *result.shape[len(slots) :])

        (result,) = apply(
            "elementwise", function, [owners, *inputs], [slots | y.shape], per_shard=True
        )
        return transpose(result, y.shape)


def _sort(owners: jax.Array) -> tuple[jax.Array, ...]:
    """One device's owners in order, the flat indices that sort them, and those that undo it."""
    order = jnp.argsort(owners.ravel(), stable=True)
    results = owners.ravel()[order], order, jnp.argsort(order)
    return tuple(result.reshape(owners.shape) for result in results)


def _copy(operation: Operation, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Adds the same operation to the open block, with other inputs."""
    copy = dataclasses.replace(operation, inputs=inputs)
    outputs = emit(copy, [(y.shape, y.dtype) for y in operation.outputs])
    copy.source = operation.source
    return outputs
