"""Optimizer state that waits in host memory, and comes to the device a piece at a time.

Fetching all of it at once would save no memory. So the variables are updated one after another, and
a stack of layers in a loop. With Adam, and `mlp` a stack of two layers:

    to the device    embedding/mu,nu        mlp/mu,nu[0]        mlp/mu,nu[1]
    update                embedding              mlp[0]              mlp[1]
    to the host                embedding/mu,nu        mlp/mu,nu[0]        mlp/mu,nu[1]

Each piece is written back in place, so the host too holds only one copy of the state.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.language import UserError
from meshtrain.language.graph import Variable
from meshtrain.lowering import Lowering
from meshtrain.lowering.offload import (
    NO_STATE_TO_OFFLOAD,
    is_on_host,
    may_wait_on_host,
    on_host,
    to_device,
    to_host,
)
from meshtrain.training.step.interface import Arrays
from meshtrain.training.step.optimizers import Optimizer, Rule
from meshtrain.training.step.slots import SlottedOptimizer
from meshtrain.training.step.update import Update, Updater


class OffloadedOptimizer(SlottedOptimizer):
    """One variable's optimizer, whose slots of the variable's own shape lie in host memory.

    Attributes:
        on_host: The names of those slots. Counts and factored statistics stay on the device.
    """

    def __init__(
        self, optimizer: Optimizer, variables: Sequence[Variable], lowering: Lowering
    ) -> None:
        if not isinstance(optimizer.rule, Rule):
            raise UserError(
                "OFFLOAD fetches optimizer state a layer at a time, and an optax transformation "
                "needs all of it at once. Use a shipped optimizer, or offload only 'activations'."
            )
        super().__init__(optimizer, variables, lowering)
        (variable,) = variables
        self.on_host = [
            name
            for name, slot in self.slots.items()
            if slot.shape == variable.shape.sizes and may_wait_on_host(variable.layer_shape)
        ]
        for name in self.on_host:
            slot = self.slots[name]
            self.slots[name] = slot.update(sharding=on_host(slot.sharding))
        # A stack that is split, as a pipeline's is, moves whole: a loop over it would gather it.
        split = lowering.layout.storage_split(variable)
        stack_ways = [lowering.layout.ways(split[name]) for name in variable.stack.names]
        self._moves_by_layer = bool(self.on_host) and stack_ways[:1] == [1]

    def update_if(
        self, is_sound: Any, weights: Arrays, gradients: Arrays, slots: Arrays, step: Any
    ) -> tuple[Arrays, Arrays]:
        """As `update`, but the weights and the slots are as they were unless `is_sound`."""
        rate, keys = self.optimizer.schedule(step), self.rounding_keys(step)

        def update_piece(weights: Arrays, slots: Arrays, gradients: Arrays, keys: Any) -> Any:
            slots = slots | {name: to_device(slots[name]) for name in self.on_host}
            updated = self.update(weights, gradients, slots, rate, keys)
            choose = functools.partial(jnp.where, is_sound)
            weights, slots = jax.tree.map(choose, updated, (weights, slots))
            return weights, slots | {name: to_host(slots[name]) for name in self.on_host}

        def update_layer(index: jax.Array, stacks: Any) -> Any:
            def read(stack: jax.Array) -> jax.Array:  # [layers, ...] -> [1, ...]
                return jax.lax.dynamic_slice_in_dim(stack, index, 1)

            def write(stack: jax.Array, layer: jax.Array) -> jax.Array:
                return jax.lax.dynamic_update_slice_in_dim(stack, layer, index, 0)

            updated = update_piece(*jax.tree.map(read, (*stacks, gradients, keys)))
            return jax.tree.map(write, stacks, updated)

        if self._moves_by_layer:
            return jax.lax.fori_loop(0, len(weights[self.names[0]]), update_layer, (weights, slots))
        return update_piece(weights, slots, gradients, keys)


class OffloadingUpdater(Updater):
    """An `Updater` whose optimizer state waits in host memory."""

    _optimizer_type = OffloadedOptimizer

    def __init__(self, update: Update, lowering: Lowering) -> None:
        super().__init__(update, lowering)
        if not any(map(is_on_host, self.abstract_state.slots.values())):
            raise UserError(NO_STATE_TO_OFFLOAD)

    def apply(
        self,
        variables_and_slots: tuple[Arrays, Arrays],
        gradients: Arrays,
        assigned: Arrays,
        step: Any,
        is_sound: Any,
        gradient_norm: Any,
    ) -> tuple[Arrays, Arrays]:
        variables, slots = map(dict, variables_and_slots)
        for name, value in assigned.items():
            variables[name] = jnp.where(is_sound, value, variables[name])

        for slotted in self.optimizers:
            assert isinstance(slotted, OffloadedOptimizer)
            (name,) = slotted.names
            own_slots = {slot: slots[slot] for slot in slotted.slots}
            # Without the barriers, XLA may fetch every variable's state before it updates any.
            is_sound, own_slots = jax.lax.optimization_barrier((is_sound, own_slots))
            clipped = self._clipped({name: gradients[name]}, gradient_norm)
            weights = {name: variables[name]}
            updated = slotted.update_if(is_sound, weights, clipped, own_slots, step)
            is_sound, (weights, own_slots) = jax.lax.optimization_barrier((is_sound, updated))
            variables |= weights
            slots |= own_slots
        return variables, slots

    def _initialized_together(self) -> list[list[str]]:
        """State is made on the device, which may not have room for all of it at once."""
        return [slotted.names for slotted in self.optimizers]
