"""Applies an optimizer to one variable, keeping its state in named, sharded slots.

A slot is one array of optimizer state. Adam gives `dense/kernel` the slots `dense/kernel/mu`,
`dense/kernel/nu` and `dense/kernel/count`. Checkpoints store them by those names.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.language.graph import Variable
from meshtrain.lowering import Lowering
from meshtrain.training.step.optimizers import Optimizer


def slot_bytes(optimizer: Optimizer, variable: Variable) -> int:
    """The size of the optimizer's state for this variable, on all devices together."""
    layer = jax.ShapeDtypeStruct(variable.layer_shape.sizes, jnp.float32)
    state = jax.eval_shape(optimizer.rule.transformation(variable, 0.0).init, layer)
    return variable.stack.size * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))


class SlottedOptimizer:
    """One variable's optimizer. It computes in float32, and treats a stack's layers separately."""

    def __init__(self, optimizer: Optimizer, variable: Variable, lowering: Lowering) -> None:
        self.optimizer, self._variable = optimizer, variable
        weights = jax.ShapeDtypeStruct(variable.shape.sizes, jnp.float32)
        leaves, self._structure = jax.tree.flatten_with_path(jax.eval_shape(self._init, weights))
        split = lowering.layout.storage_split(variable)
        self.slots: dict[str, jax.ShapeDtypeStruct] = {}
        for path, leaf in leaves:
            name = f"{variable.name}/{jax.tree_util.keystr(path[-1:], simple=True)}"
            while name in self.slots:  # Two stages of a chain may each have a `count`.
                name += "_"
            # A slot of another shape is a count or a factored statistic, and small.
            dims = variable.shape if leaf.shape == variable.shape.sizes else variable.stack
            sharding = lowering.sharding_of_split({dim: split[dim] for dim in dims.names})
            self.slots[name] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    def initial_slots(self, weights: jax.Array) -> dict[str, jax.Array]:
        return self._named(self._init(weights.astype(jnp.float32)))

    def update(
        self,
        weights: jax.Array,
        gradient: jax.Array,
        slots: Mapping[str, jax.Array],
        rate: jax.Array,
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The new weights and slots."""
        transformation = self.optimizer.rule.transformation(self._variable, rate)
        state = jax.tree.unflatten(self._structure, [slots[name] for name in self.slots])
        in_float32 = weights.astype(jnp.float32)
        change, state = self._for_each_layer(transformation.update)(gradient, state, in_float32)
        return (in_float32 + change).astype(weights.dtype), self._named(state)

    def _init(self, weights: jax.Array) -> Any:
        transformation = self.optimizer.rule.transformation(self._variable, 0.0)
        return self._for_each_layer(transformation.init)(weights)

    def _for_each_layer(self, function: Callable[..., Any]) -> Callable[..., Any]:
        for _ in self._variable.stack:
            function = jax.vmap(function)
        return function

    def _named(self, state: Any) -> dict[str, jax.Array]:
        return dict(zip(self.slots, jax.tree.leaves(state), strict=True))
