"""A grouped product on a mesh: a kernel under `shard_map`, and its gradient.

The forward and the backward pass are three products over the same groups:

    y  = x w          multiply                summed over the devices that split the inputs
    x' = y' w^T       multiply, transposed    summed over those that split the outputs
    w' = x^T y'       outer                   summed over those that split one expert's slots
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap

from meshtrain.language.graph import Operation, Tensor
from meshtrain.language.operations.eight_bits import Scaled, with_float8_operands
from meshtrain.language.operations.experts.pooling import run_bounds
from meshtrain.language.operations.experts.slots import EXPERTS
from meshtrain.lowering.kernels.experts.kernel import GroupedCall
from meshtrain.lowering.kernels.experts.kernels import EXPERT_KERNELS
from meshtrain.lowering.kernels.heavy import Footprint, Target
from meshtrain.lowering.sharding.sharder import Sharder


class KernelGroupedProduct:
    """The `HeavyOperation` of a grouped product."""

    length_multiple = 1

    def __init__(self, operation: Operation, target: Target) -> None:
        self._call, self._layout = GroupedCall(operation, target), target.layout
        self.choice = EXPERT_KERNELS.choose(self._call, target.experts)
        # [*slots, *inputs], [experts, *inputs, *outputs] and [*slots].
        self._x, self._weights, self._owners = operation.inputs
        (self._y,) = operation.outputs  # [*slots, *outputs]
        self._takes_float8 = self.choice.kernel.takes_float8(self._call)

    def footprint(self) -> Footprint:
        return Footprint(widened=("backward",) if self._takes_float8 else ("forward", "backward"))

    def lower(self, sharder: Sharder) -> Callable[..., Any]:
        kernel = self.choice.kernel.products(self._call)
        x, weights, y = self._x, self._weights, self._y
        product = functools.partial(self._on_each_device, sharder)
        forward = product(functools.partial(kernel.multiply, transposed=False), x, weights, y)
        x_gradient = product(functools.partial(kernel.multiply, transposed=True), y, weights, x)
        weights_gradient = product(kernel.outer, x, y, weights)
        if self._call.operation.matmul_dtype:
            products = [_of_scaled(each) for each in (forward, x_gradient, weights_gradient)]
            return lambda *arrays, gather: with_float8_operands(products, gather)(*arrays)

        def backward(inputs: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array, None]:
            x, weights, owners = inputs
            for_x = x_gradient(gradient, weights, owners)
            return for_x, weights_gradient(x, gradient, owners), None

        function = jax.custom_vjp(forward)
        function.defvjp(lambda *inputs: (forward(*inputs), inputs), backward)
        return function

    def _on_each_device(
        self, sharder: Sharder, kernel: Callable[..., Any], a: Tensor, b: Tensor, result: Tensor
    ) -> Callable[..., jax.Array]:
        """A function from whole arrays like `a` and `b`, and the owners, to one like `result`."""
        layout = self._layout
        splits = [layout.split(x.shape) for x in (a, b, self._owners)]
        summed = (a.shape | b.shape) - result.shape
        summed_axes = tuple(axis for axes in layout.split(summed).values() for axis in axes)
        result_sizes = [dim.size // layout.ways_of(dim.name) for dim in result.shape]
        experts = self._weights.shape[EXPERTS].size // layout.ways_of(EXPERTS)

        def on_shard(left: jax.Array, right: jax.Array, owners: jax.Array) -> jax.Array:
            left, right = self._flattened(left, a), self._flattened(right, b)
            # A pipeline maps this over its stages, of which a device has one.
            product = sequential_vmap(kernel)(left, right, run_bounds(owners, experts))
            product = product.reshape(result_sizes).astype(result.dtype)
            return jax.lax.psum(product, summed_axes)

        function = sharder.per_shard(on_shard, splits, [layout.split(result.shape)], checked=False)
        return lambda *arrays: jax.tree.leaves(function(*arrays))[0]

    def _flattened(self, shard: jax.Array, x: Tensor) -> jax.Array:
        """A shard of `x` as a kernel takes it: [rows, columns], or [experts, inputs, outputs]."""
        # Another kernel multiplies the same rounded values, in a wider type.
        if not (shard.dtype.itemsize == 1 and self._takes_float8):
            shard = shard.astype(self._y.dtype)
        slot_rank = len(self._owners.shape)
        if x is self._weights:
            input_rank = len(self._x.shape) - slot_rank
            return shard.reshape(len(shard), math.prod(shard.shape[1 : 1 + input_rank]), -1)
        return shard.reshape(math.prod(shard.shape[:slot_rank]), -1)


def _of_scaled(product: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def function(a: Scaled, b: Scaled, owners: jax.Array) -> jax.Array:
        result = product(a.values, b.values, owners)
        return result * (a.scale * b.scale).astype(result.dtype)

    return function
