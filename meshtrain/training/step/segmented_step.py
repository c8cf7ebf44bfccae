"""The training step over several meshes: a chain of compiled programs, in place of one.

No program can span two meshes. So Python runs the step, and each of these is compiled apart:

    1. the forward and backward pass, segment by segment    on each segment's mesh
    2. the squared norm of each mesh's gradients            on that mesh
    3. the global norm, the metrics and the counters        on the main mesh
    4. the update of each mesh's variables                  on that mesh

Apart from activations and their gradients, only scalars move between the meshes.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshtrain.language import UserError
from meshtrain.lowering import Lowering
from meshtrain.lowering.multi_mesh import MultiMeshLowering
from meshtrain.training.step.debugging import without_jit
from meshtrain.training.step.interface import Arrays, State, Step, StepFunction
from meshtrain.training.step.microbatches import Microbatch, abstract_batch, stacked_microbatches
from meshtrain.training.step.terms import Terms, divisors, steered, terms_of, total_loss
from meshtrain.training.step.update import GUARD_SLOTS, Update, Updater

_add = jax.jit(optax.tree.add)
_squared_norm = jax.jit(functools.partial(optax.tree.norm, squared=True))


class SegmentedStep(Step):
    """A `Step` for a graph on several meshes. `lowering` is of the loss on one microbatch."""

    def __init__(
        self,
        lowering: MultiMeshLowering,
        update: Update,
        microbatches: int = 1,
        seed: int = 0,
        check_nans: bool = False,
    ) -> None:
        self._lowering, self._microbatches = lowering, microbatches
        self._seed, self._check_nans = seed, check_nans
        self._updater = updater = Updater(update, lowering)
        self.abstract_state = updater.abstract_state
        self.abstract_batch = abstract_batch(lowering, microbatches)

        self._terms = terms_of(lowering.graph, None, update.loss_reduction, microbatches)
        outputs = self._terms, lowering.graph.assignments
        self._forward_with_vjp = lowering.program(outputs, updater.trained, check_nans)
        self._weights_of = lowering.function(divisors(self._terms))
        self._split = jax.jit(self._split_into_microbatches)
        self._advance_counters = jax.jit(self._counters_from_squared_norms)
        self._apply_on = {
            part: jax.jit(
                updater.apply, donate_argnums=0, out_shardings=self._on(part, updater.shardings)
            )
            for part in lowering.parts
        }

    def initial_state(self, variables: Arrays) -> State:
        return self._updater.initial_state(variables)

    def weights_are_finite(self, state: State) -> bool:
        return self._updater.weights_are_finite(state)

    def executable(self) -> StepFunction:
        return without_jit(self, self._updater) if self._check_nans else self

    def lower(self) -> jax.stages.Lowered:
        raise UserError("a step on several meshes is many programs, and cannot be compiled as one")

    def __call__(self, state: State, batch: Arrays) -> tuple[State, Arrays]:
        parts = self._lowering.parts
        scale = self._updater.loss_scale.value(state.slots)
        gradients, terms, after = self.gradients(state.variables, batch, state.step, scale)
        gradients_on = {part: _among(gradients, part.graph.variables) for part in parts}
        squared_norms = [_squared_norm(some) for some in gradients_on.values() if some]
        step, slots, metrics, is_sound = self._advance_counters(
            state.step, _among(state.slots, GUARD_SLOTS), terms, self._to_main(squared_norms)
        )

        variables: Arrays = {}
        graph = self._lowering.graph
        to_steer = self._to_main({x: after[x] for x in after if graph.variables[x].steering})
        assigned = _among(after, graph.assignments)
        assigned |= self._as_stored(steered(graph, to_steer, terms))
        scalars = state.step, is_sound, metrics["gradient_norm"]
        for part in parts:
            new_variables, new_slots = self._apply_on[part](
                self._on(part, state),
                gradients_on[part],
                _among(assigned, part.graph.variables),
                *jax.device_put(scalars, part.sharding_of_split({})),
            )
            variables |= new_variables
            slots |= new_slots
        return State(step, variables, slots), metrics

    def gradients(
        self, variables: Arrays, batch: Arrays, step: Any, scale: Any = 1.0
    ) -> tuple[Arrays, Terms, Arrays]:
        microbatches, weights = [Microbatch(batch, None)], None
        if self._microbatches > 1:
            microbatches = self._split(batch)
            weights = self._whole_batch_weights(variables, microbatches, step)

        sums: Arrays = {}
        all_terms = []
        for features, rows in microbatches:
            outputs, vjp = self._forward_with_vjp(variables, features, step, self._seed, rows)
            terms, assigned = self._to_main(outputs[0]), outputs[1]
            all_terms.append(terms)
            loss_tensors = jax.tree.leaves(_loss_totals(self._terms))
            cotangents = jax.tree.leaves(_cotangents(terms, weights, scale))
            gradients = vjp(zip(loss_tensors, cotangents, strict=True))
            for name, gradient in zip(self._updater.trained, gradients, strict=True):
                is_first = name not in sums
                sums[name] = (
                    gradient.astype(jnp.float32) if is_first else _add(sums[name], gradient)
                )
            variables = variables | self._as_stored(assigned)
        return self._unscaled(sums, scale), functools.reduce(_add, all_terms), variables

    def _whole_batch_weights(
        self, variables: Arrays, microbatches: list[Microbatch], step: Any
    ) -> Any:
        """Each loss term's weight, summed over the microbatches."""
        weights = [
            self._weights_of(variables, features, step, self._seed, rows)
            for features, rows in microbatches
        ]
        return functools.reduce(_add, self._to_main(weights))

    def _split_into_microbatches(self, batch: Arrays) -> list[Microbatch]:
        stacked = stacked_microbatches(batch, self._microbatches)
        return [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(self._microbatches)]

    def _counters_from_squared_norms(
        self, step: Any, slots: Arrays, terms: Terms, squared_norms: list[jax.Array]
    ) -> tuple[Any, Arrays, Arrays, Any]:
        return self._updater.advance_counters(step, slots, terms, jnp.sqrt(sum(squared_norms)))

    def _as_stored(self, assigned: Arrays) -> Arrays:
        """Values for variables, in the variables' own types and shardings."""
        stored = self.abstract_state.variables
        return {
            name: jax.device_put(x.astype(stored[name].dtype), stored[name].sharding)
            for name, x in assigned.items()
        }

    def _unscaled(self, gradients: Arrays, scale: Any) -> Arrays:
        if not self._updater.loss_scale.is_on:
            return gradients
        unscaled = dict(gradients)
        for part in self._lowering.parts:
            local_scale = jax.device_put(scale, part.sharding_of_split({}))
            for name, gradient in _among(gradients, part.graph.variables).items():
                unscaled[name] = gradient / local_scale
        return unscaled

    def _on(self, part: Lowering, state: State) -> tuple[Arrays, Arrays]:
        """The variables that lie on one mesh, and their optimizer state."""
        optimizers = self._updater.optimizers_of(part.graph.variables)
        slot_names = [name for slotted in optimizers for name in slotted.slots]
        return _among(state.variables, part.graph.variables), _among(state.slots, slot_names)

    def _to_main(self, tree: Any) -> Any:
        return jax.device_put(tree, self._updater.replicated)


def _among(values: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The entries that have one of these names."""
    return {name: values[name] for name in names if name in values}


def _loss_totals(terms: Terms) -> Any:
    return {name: [term.total for term in calls] for name, calls in terms.losses.items()}


@jax.jit
def _cotangents(terms: Terms, weights: Any, scale: Any) -> Any:
    """The gradient of the scaled loss by each term's total, where the backward pass starts."""
    return _loss_totals(jax.grad(lambda terms: scale * total_loss(terms, weights))(terms))
