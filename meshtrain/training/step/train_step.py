"""The training step on one mesh: one jitted function from a state and a batch to the next state."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshtrain.lowering import Lowering
from meshtrain.training.step.debugging import without_jit
from meshtrain.training.step.interface import Arrays, State, Step, StepFunction
from meshtrain.training.step.microbatches import Microbatch, abstract_batch, stacked_microbatches
from meshtrain.training.step.offloading import OffloadingUpdater
from meshtrain.training.step.terms import Terms, divisors, steered, terms_of, total_loss
from meshtrain.training.step.update import Update, Updater

_MICROBATCH_AXIS = "microbatch"

# From the variables to the loss's terms and the values that the model assigns to variables.
ForwardPass = Callable[[Arrays], tuple[Terms, Arrays]]


class TrainStep(Step):
    """A `Step` that is a single program. `lowering` is of the model's loss on one microbatch.

    Args:
        is_real: An array of the batch that is 0 for padding. With it, the last microbatches are
            not computed if they have nothing else.
    """

    def __init__(
        self,
        lowering: Lowering,
        update: Update,
        microbatches: int = 1,
        seed: int = 0,
        check_nans: bool = False,
        offload_optimizer: bool = False,
        is_real: str | None = None,
    ) -> None:
        self._lowering, self._microbatches, self._is_real = lowering, microbatches, is_real
        self._seed, self._check_nans = seed, check_nans
        # The search for NaNs runs without `jit`, and so with everything on the device.
        updater_type = OffloadingUpdater if offload_optimizer and not check_nans else Updater
        self._updater = updater_type(update, lowering)
        self.abstract_state = self._updater.abstract_state
        self.abstract_batch = abstract_batch(lowering, microbatches)
        graph = lowering.graph
        terms = terms_of(graph, None, update.loss_reduction, microbatches)
        self._forward = lowering.for_training_step().function(
            (terms, graph.assignments), check_nans=check_nans, with_options=True
        )
        self._lowered: jax.stages.Lowered | None = None

    def initial_state(self, variables: Arrays) -> State:
        return self._updater.initial_state(variables)

    def weights_are_finite(self, state: State) -> bool:
        return self._updater.weights_are_finite(state)

    def executable(self) -> StepFunction:
        return without_jit(self, self._updater) if self._check_nans else self.lower().compile()

    def lower(self) -> jax.stages.Lowered:
        if self._lowered is None:
            self._lowered = self._lowering.lower(
                self.__call__,
                self.abstract_state,
                self.abstract_batch,
                donate_argnums=0,
                out_shardings=(self._updater.shardings, self._updater.replicated),
            )
        return self._lowered

    def __call__(self, state: State, batch: Arrays) -> tuple[State, Arrays]:
        updater = self._updater
        scale = updater.loss_scale.value(state.slots)
        gradients, terms, after = self.gradients(state.variables, batch, state.step, scale)
        norm = optax.tree.norm(gradients)
        step, guard_slots, metrics, is_sound = updater.advance_counters(
            state.step, state.slots, terms, norm
        )
        variables, slots = updater.apply(
            (state.variables, state.slots),
            gradients,
            self._assignable(after) | steered(self._lowering.graph, after, terms),
            state.step,
            is_sound,
            norm,
        )
        return State(step, variables, slots | guard_slots), metrics

    def gradients(
        self, variables: Arrays, batch: Arrays, step: Any, scale: Any = 1.0
    ) -> tuple[Arrays, Terms, Arrays]:
        if self._microbatches == 1:
            forward = self._forward_pass(step, Microbatch(batch, None))
            return self._differentiate(forward, variables, scale)
        stacked = stacked_microbatches(batch, self._microbatches)
        if self._lowering.is_pipelined:
            return self._pipelined(variables, stacked, step, scale)
        return self._accumulated(variables, stacked, step, scale)

    def _pipelined(
        self, variables: Arrays, stacked: Microbatch, step: Any, scale: Any
    ) -> tuple[Arrays, Terms, Arrays]:
        """Runs all the microbatches under one `vmap`, from which the pipeline feeds its stages."""

        def forward_on_all(variables: Arrays) -> tuple[Terms, Arrays]:
            def forward_on_one(microbatch: Microbatch) -> tuple[Terms, Arrays]:
                return self._forward_pass(step, microbatch, _MICROBATCH_AXIS)(variables)

            terms, assigned = jax.vmap(forward_on_one, axis_name=_MICROBATCH_AXIS)(stacked)
            return _summed(terms), {name: values[-1] for name, values in assigned.items()}

        return self._differentiate(forward_on_all, variables, scale)

    def _accumulated(
        self, variables: Arrays, stacked: Microbatch, step: Any, scale: Any
    ) -> tuple[Arrays, Terms, Arrays]:
        """Gradient accumulation: runs one microbatch after another, and adds up their gradients."""

        def weights_of(microbatch: Microbatch) -> Any:
            terms, _ = self._forward_pass(step, microbatch)(variables)
            return divisors(terms)

        # A first pass finds each term's weight in the whole batch. XLA keeps only what that needs.
        weights = _summed(jax.lax.map(weights_of, stacked))

        def accumulate(carry: tuple[Arrays, Arrays], microbatch: Microbatch) -> Any:
            sums, assigned = carry
            gradients, terms, after = self._differentiate(
                self._forward_pass(step, microbatch), variables | assigned, scale, weights
            )
            sums = self._sharded_as_variables(optax.tree.add(sums, gradients))
            return (sums, self._assignable(after)), terms

        zeros = {
            name: jnp.zeros_like(variables[name], jnp.float32) for name in self._updater.trained
        }
        start = self._sharded_as_variables(zeros), self._assignable(variables)
        if self._is_real:
            has_tokens = stacked.features[self._is_real].any((1, 2))
            count = self._microbatches - has_tokens[::-1].argmax()
            (gradients, assigned), terms = _scan_the_first(count, accumulate, start, stacked)
        else:
            (gradients, assigned), terms = jax.lax.scan(accumulate, start, stacked)
        return gradients, _summed(terms), variables | assigned

    def _forward_pass(
        self, step: Any, microbatch: Microbatch, axis_name: str | None = None
    ) -> ForwardPass:
        return functools.partial(
            self._forward,
            inputs=microbatch.features,
            step=step,
            seed=self._seed,
            rows=microbatch.rows,
            microbatch_axis=axis_name,
        )

    def _differentiate(
        self, forward: ForwardPass, variables: Arrays, scale: Any, weights: Any = None
    ) -> tuple[Arrays, Terms, Arrays]:
        """One forward and backward pass. A microbatch is given the `weights` of the whole batch."""

        def scaled_loss(trained: Arrays) -> tuple[Any, tuple[Terms, Arrays]]:
            terms, assigned = forward(variables | trained)
            return scale * total_loss(terms, weights), (terms, assigned)

        trained = {name: variables[name] for name in self._updater.trained}
        gradients, (terms, assigned) = jax.grad(scaled_loss, has_aux=True)(trained)
        assigned = {name: x.astype(variables[name].dtype) for name, x in assigned.items()}
        gradients = {name: x.astype(jnp.float32) / scale for name, x in gradients.items()}
        return gradients, terms, variables | assigned

    def _assignable(self, variables: Arrays) -> Arrays:
        """Those of the variables that the model writes to itself, such as batch statistics."""
        return {name: variables[name] for name in self._lowering.graph.assignments}

    def _sharded_as_variables(self, gradients: Arrays) -> Arrays:
        shardings = {name: self._updater.shardings.variables[name] for name in gradients}
        return jax.lax.with_sharding_constraint(gradients, shardings)


def _scan_the_first(count: jax.Array, function: Any, start: Any, stacked: Any) -> tuple[Any, Any]:
    """As `lax.scan`, over a number of slices that is not static. The others' outputs are zero."""

    def one_pass(index: jax.Array, state: Any) -> Any:
        carry, outputs = function(state[0], jax.tree.map(lambda x: x[index], stacked))
        return carry, jax.tree.map(lambda xs, x: xs.at[index].set(x), state[1], outputs)

    outputs = jax.eval_shape(functools.partial(jax.lax.scan, function), start, stacked)[1]
    return jax.lax.fori_loop(0, count, one_pass, (start, jax.tree.map(jnp.zeros_like, outputs)))


def _summed(by_microbatch: Any) -> Any:
    return jax.tree.map(lambda x: x.sum(0), by_microbatch)
