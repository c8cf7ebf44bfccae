"""From gradients to the next state: clipping, the optimizers, and the skipping of a bad step."""

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import gin
import jax
import jax.numpy as jnp
from pydantic import PositiveFloat

from meshtrain.language import Graph, UserError
from meshtrain.language.graph import Variable
from meshtrain.language.patterns import Pattern
from meshtrain.lowering import Lowering
from meshtrain.training.step.interface import Arrays, State
from meshtrain.training.step.loss_scale import LOSS_SCALE_SLOTS, LossScale
from meshtrain.training.step.optimizers import Optimizer, assign_optimizers
from meshtrain.training.step.slots import SlottedOptimizer
from meshtrain.training.step.spikes import SPIKE_SLOTS, SpikeFilter
from meshtrain.training.step.terms import HAS_A_LOSS, Reduction, Terms, has_a_loss, scalars

# These are no optimizer's, and so may come and go in a run.
GUARD_SLOTS = (*LOSS_SCALE_SLOTS, *SPIKE_SLOTS)


@gin.register
@dataclasses.dataclass(frozen=True)
class Update:
    """How a batch's loss changes the variables.

    Args:
        optimizer: It has every trainable variable that no other optimizer has.
        other_optimizers: Each has the variables that its own `variables` match.
        frozen_variables: Regular expressions for the variables that are not trained.
        clip_norm: The gradients are scaled down to this global norm, if theirs is larger.
        loss_reduction: What the sum of the loss over the batch is divided by.
        skip_spikes: Skips a step whose loss or gradient norm is so many standard deviations above
            those of the last 128 steps. 6 is usual.
    """

    optimizer: Optimizer
    other_optimizers: Sequence[Optimizer] = ()
    frozen_variables: Sequence[Pattern] = ()
    clip_norm: PositiveFloat | None = None
    loss_reduction: Reduction = "weighted_mean"
    skip_spikes: PositiveFloat | None = None

    def lasting(self, steps: int) -> "Update":
        """The update of a run of so many steps. A schedule with no `total_steps` takes them."""

        def timed(optimizer: Optimizer) -> Optimizer:
            if optimizer.schedule.total_steps is not None:
                return optimizer
            schedule = dataclasses.replace(optimizer.schedule, total_steps=steps)
            return dataclasses.replace(optimizer, schedule=schedule)

        others = [timed(optimizer) for optimizer in self.other_optimizers]
        return dataclasses.replace(self, optimizer=timed(self.optimizer), other_optimizers=others)

    def groups(self, graph: Graph) -> list[tuple[Optimizer, list[Variable]]]:
        """The trained variables, in the groups that are updated together, with their optimizers."""
        optimizers = [self.optimizer, *self.other_optimizers]
        owners = assign_optimizers(graph, optimizers)
        groups = []
        for optimizer in optimizers:
            variables = [graph.variables[name] for name in owners if owners[name] is optimizer]
            groups += [(optimizer, group) for group in optimizer.groups(variables)]
        return groups


class Updater:
    """An `Update` for one lowered model: the shape of its state, and the functions that change it.

    Every kind of step has one, and differs only in how it finds the gradients.
    """

    _optimizer_type = SlottedOptimizer

    def __init__(self, update: Update, lowering: Lowering) -> None:
        self._update, self._lowering = update, lowering
        graph = lowering.graph
        self.optimizers = [
            self._optimizer_type(optimizer, variables, _mesh_of(variables, lowering))
            for optimizer, variables in update.groups(graph)
        ]
        self.trained = [name for slotted in self.optimizers for name in slotted.names]
        self.loss_scale, self._spikes = LossScale(graph), SpikeFilter(update.skip_spikes)
        self.replicated = lowering.sharding_of_split({})

        counters = jax.eval_shape(self._initial_counters)
        step, slots = jax.tree.map(lambda x: x.update(sharding=self.replicated), counters)
        for slotted in self.optimizers:
            slots |= slotted.slots
        self.abstract_state = State(step, lowering.abstract_variables, slots)
        self.shardings: State = jax.tree.map(lambda x: x.sharding, self.abstract_state)

    def initial_state(self, variables: Arrays) -> State:
        """The state at step 0. Each variable's optimizer state is made on that variable's mesh."""

        def initial_slots(trained: Arrays) -> Arrays:
            slots: Arrays = {}
            for slotted in self.optimizers_of(trained):
                slots |= slotted.initial_slots(trained)
            return slots

        step, slots = jax.jit(self._initial_counters, out_shardings=self.replicated)()
        for names in self._initialized_together():
            trained = {name: variables[name] for name in names}
            made = jax.eval_shape(initial_slots, trained)
            shardings = {name: self.shardings.slots[name] for name in made}
            slots |= jax.jit(initial_slots, out_shardings=shardings)(trained)
        return State(step, variables, slots)

    def optimizers_of(self, names: Container[str]) -> list[SlottedOptimizer]:
        return [slotted for slotted in self.optimizers if slotted.names[0] in names]

    def advance_counters(
        self, step: Any, slots: Arrays, terms: Terms, gradient_norm: Any
    ) -> tuple[Any, Arrays, Arrays, Any]:
        """The next step's number, the next `GUARD_SLOTS`, the metrics, and whether to update."""
        metrics = scalars(terms) | self.loss_scale.metrics(slots)
        metrics["learning_rate"] = self._update.optimizer.schedule(step)
        metrics["gradient_norm"] = gradient_norm
        metrics[HAS_A_LOSS] = has_a_loss(terms)
        is_finite = jnp.isfinite(metrics["loss"] + gradient_norm)
        values = jnp.stack([metrics["loss"], gradient_norm])
        is_spike, spike_slots = self._spikes.judge(slots, values, is_finite & metrics[HAS_A_LOSS])
        if spike_slots:
            metrics["spike"] = is_spike
        slots = self.loss_scale.next_slots(slots, is_finite) | spike_slots
        return step + 1, slots, metrics, is_finite & ~is_spike

    def apply(
        self,
        variables_and_slots: tuple[Arrays, Arrays],
        gradients: Arrays,
        assigned: Arrays,
        step: Any,
        is_sound: Any,
        gradient_norm: Any,
    ) -> tuple[Arrays, Arrays]:
        """Some variables and their optimizer state after the step; unchanged unless it `is_sound`.

        `assigned` holds what the model itself wrote to variables, such as batch statistics.
        """

        def updated(variables: Arrays, slots: Arrays) -> tuple[Arrays, Arrays]:
            variables, slots = variables | assigned, dict(slots)
            clipped = self._clipped(gradients, gradient_norm)
            for slotted in self.optimizers_of(gradients):
                rate, keys = slotted.optimizer.schedule(step), slotted.rounding_keys(step)
                new_weights, new_slots = slotted.update(variables, clipped, slots, rate, keys)
                variables |= new_weights
                slots |= new_slots
            return variables, slots

        def unchanged(variables: Arrays, slots: Arrays) -> tuple[Arrays, Arrays]:
            return variables, slots

        return jax.lax.cond(is_sound, updated, unchanged, *variables_and_slots)

    def weights_are_finite(self, state: State) -> bool:
        """Looks at one mesh at a time, since a program cannot span two."""
        return all(
            _are_finite([state.variables[name] for name in part.graph.variables])
            for part in self._lowering.parts
        )

    def _initialized_together(self) -> list[list[str]]:
        """The trained variables, in groups whose optimizer state one program makes."""
        parts = self._lowering.parts
        return [[name for name in x.graph.variables if name in self.trained] for x in parts]

    def _initial_counters(self) -> tuple[jax.Array, Arrays]:
        return jnp.int32(0), initial_guard_slots(self._update, self._lowering.graph)

    def _clipped(self, gradients: Arrays, global_norm: Any) -> Arrays:
        if not (limit := self._update.clip_norm):
            return gradients
        factor = limit / jnp.maximum(global_norm, limit)
        return {name: gradient * factor for name, gradient in gradients.items()}


def initial_guard_slots(update: Update, graph: Graph) -> Arrays:
    return LossScale(graph).initial_slots() | SpikeFilter(update.skip_spikes).initial_slots()


def _mesh_of(variables: Sequence[Variable], lowering: Lowering) -> Lowering:
    """The part of the lowering on which a group lies."""
    first, *others = {lowering.part_of(variable.value) for variable in variables}
    if others:
        raise UserError(
            "an optax transformation updates all its variables in one program, and these lie on "
            "several meshes. Give each mesh's variables their own, with OTHER_OPTIMIZERS."
        )
    return first


@jax.jit
def _are_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
