"""The training step: one jitted function from a state and a batch to the next state."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gin
import jax
import jax.numpy as jnp
import optax
from pydantic import PositiveFloat

from meshtrain.language import Graph
from meshtrain.language.errors import TrainingFailed
from meshtrain.lowering import Lowering
from meshtrain.training.step.loss_scale import LossScale
from meshtrain.training.step.optimizers import Optimizer, Pattern, owners
from meshtrain.training.step.slots import SlottedOptimizer
from meshtrain.training.step.terms import Reduction, Terms, divisors, scalars, terms_of, total_loss

Arrays = dict[str, jax.Array]

_MICROBATCH = "microbatch"


@gin.register
@dataclasses.dataclass(frozen=True)
class Update:
    """How a batch's loss changes the variables."""

    optimizer: Optimizer
    other_optimizers: Sequence[Optimizer] = ()
    frozen_variables: Sequence[Pattern] = ()
    clip_norm: PositiveFloat | None = None
    loss_reduction: Reduction = "weighted_mean"

    def owners(self, graph: Graph) -> dict[str, Optimizer]:
        """The optimizer of each variable that is trained."""
        names = [variable.name for variable in graph.trainable_variables]
        return owners(names, [self.optimizer, *self.other_optimizers], self.frozen_variables)


class State(NamedTuple):
    """Arrays or, in an abstract state, their `ShapeDtypeStruct`s."""

    step: Any  # The number of steps taken.
    variables: dict[str, Any]
    slots: dict[str, Any]


class TrainStep:
    """`lowering` is of the model's loss on one microbatch.

    A step whose loss or gradient is not finite changes no variable and no optimizer's slot.
    """

    def __init__(
        self,
        lowering: Lowering,
        update: Update,
        microbatches: int = 1,
        seed: int = 0,
        check_nans: bool = False,
    ) -> None:
        graph = lowering.graph
        self._update, self._microbatches, self._seed = update, microbatches, seed
        self._lowering = lowering
        self._lowered: Any = None
        self._check_nans, self._is_pipelined = check_nans, lowering.is_pipelined
        self._optimizers = {
            name: SlottedOptimizer(
                optimizer, graph.variables[name], lowering.part_of(graph.variables[name].value)
            )
            for name, optimizer in update.owners(graph).items()
        }
        self._assigned, self._loss_scale = list(graph.assignments), LossScale(graph)
        self._terms = terms_of(graph, None, update.loss_reduction, microbatches)
        self._forward = lowering.function((self._terms, graph.assignments), check_nans=check_nans)
        self._replicated = lowering.sharding_of_split({})
        step, slots = jax.tree.map(
            lambda x: x.update(sharding=self._replicated),
            jax.eval_shape(self._first_counters),
        )
        self._scale_slots = list(slots)
        for optimizer in self._optimizers.values():
            slots |= optimizer.slots
        self.abstract_state = State(step, lowering.abstract_variables, slots)
        self.abstract_batch = {
            name: lowering.abstract(x).update(
                shape=(x.shape[0].size * microbatches, *x.shape.sizes[1:])
            )
            for name, x in graph.placeholders.items()
        }
        self._shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)

    def initial_state(self, variables: Arrays) -> State:
        def fresh(variables: Arrays) -> Arrays:
            each = [self._optimizers[name].initial_slots(x) for name, x in variables.items()]
            return {name: slot for slots in each for name, slot in slots.items()}

        step, slots = jax.jit(self._first_counters, out_shardings=self._replicated)()
        for part in self._lowering.parts:
            own = {
                name: variables[name] for name in part.graph.variables if name in self._optimizers
            }
            shardings = {name: self._shardings.slots[name] for name in jax.eval_shape(fresh, own)}
            slots |= jax.jit(fresh, out_shardings=shardings)(own)
        return State(step, variables, slots)

    def _first_counters(self) -> tuple[jax.Array, Arrays]:
        return jnp.int32(0), self._loss_scale.initial_slots()

    def lower(self) -> jax.stages.Lowered:
        """The step for its shapes alone. It reuses the memory of the state that it is given."""
        if self._lowered is None:
            shardings = self._shardings, self._replicated
            arguments = self.abstract_state, self.abstract_batch
            self._lowered = self._lowering.lower(
                self.__call__, *arguments, donate_argnums=0, out_shardings=shardings
            )
        return self._lowered

    def executable(self) -> Callable[[State, Arrays], tuple[State, Arrays]]:
        """The compiled step or, to find a NaN, one that runs an operation at a time."""
        return self._eagerly if self._check_nans else self.lower().compile()

    def _eagerly(self, state: State, batch: Arrays) -> tuple[State, Arrays]:
        try:
            with jax.disable_jit():
                return jax.device_put(self(state, batch), (self._shardings, self._replicated))
        except FloatingPointError as error:
            raise TrainingFailed(f"at step {state.step + 1}, {error}") from error

    def __call__(self, state: State, batch: Arrays) -> tuple[State, Arrays]:
        scale = self._loss_scale.value(state.slots)
        gradients, terms, after = self.gradients(state.variables, batch, state.step, scale)
        norm, assigned = optax.tree.norm(gradients), {name: after[name] for name in self._assigned}
        step, scale_slots, metrics = self._judge(state.step, state.slots, terms, norm)
        old = state.variables, state.slots
        variables, slots = self._updated(
            old, gradients, assigned, state.step, metrics["loss"], norm
        )
        return State(step, variables, slots | scale_slots), metrics

    def _judge(
        self, step: Any, slots: Arrays, terms: Terms, norm: Any
    ) -> tuple[Any, Arrays, Arrays]:
        """The next step's number and loss scale, and this one's metrics."""
        metrics = scalars(terms) | self._loss_scale.metrics(slots)
        metrics |= {"learning_rate": self._update.optimizer.schedule(step), "gradient_norm": norm}
        return (
            step + 1,
            self._loss_scale.next_slots(slots, jnp.isfinite(metrics["loss"] + norm)),
            metrics,
        )

    def _updated(
        self,
        old: tuple[Arrays, Arrays],
        gradients: Arrays,
        assigned: Arrays,
        step: Any,
        loss: Any,
        norm: Any,
    ) -> tuple[Arrays, Arrays]:
        """The new values of some variables and of their slots."""

        def apply(variables: Arrays, slots: Arrays) -> tuple[Arrays, Arrays]:
            variables, slots, limit = variables | assigned, dict(slots), self._update.clip_norm
            for name, gradient in gradients.items():
                each = self._optimizers[name]
                clipped = gradient * (limit / jnp.maximum(norm, limit)) if limit else gradient
                rate = each.optimizer.schedule(step)
                variables[name], new = each.update(variables[name], clipped, slots, rate)
                slots |= new
            return variables, slots

        return jax.lax.cond(jnp.isfinite(loss + norm), apply, lambda *kept: kept, *old)

    def gradients(
        self, variables: Arrays, batch: Arrays, step: Any, scale: Any = 1.0
    ) -> tuple[Arrays, Terms, Arrays]:
        """The whole batch's float32 gradients and terms, and the variables after assignments.

        The backward pass works on `scale` times the loss.
        """
        if self._microbatches == 1:
            return self._differentiate(
                variables, scale, lambda v: self._forward(v, batch, step, self._seed)
            )

        def forward(variables: Arrays, part: Any, axis: str | None = None) -> Any:
            return self._forward(variables, part[0], step, self._seed, part[1], axis)

        parts = in_microbatches(batch, self._microbatches)
        together = self._pipelined if self._is_pipelined else self._accumulated
        return together(variables, scale, forward, parts)

    def _pipelined(
        self, variables: Arrays, scale: Any, forward: Callable[..., Any], parts: Any
    ) -> tuple[Arrays, Terms, Arrays]:
        """All the microbatches at once, for a pipeline to feed through its stages."""

        def whole(variables: Arrays) -> tuple[Terms, Arrays]:
            each = functools.partial(forward, variables, axis=_MICROBATCH)
            terms, assigned = jax.vmap(each, axis_name=_MICROBATCH)(parts)
            return _pooled(terms), {name: values[-1] for name, values in assigned.items()}

        return self._differentiate(variables, scale, whole)

    def _accumulated(
        self, variables: Arrays, scale: Any, forward: Callable[..., Any], parts: Any
    ) -> tuple[Arrays, Terms, Arrays]:
        """One microbatch after another."""
        # A first pass finds each term's weight in the whole batch. XLA keeps only what that needs.
        weights = _pooled(jax.lax.map(lambda part: divisors(forward(variables, part)[0]), parts))

        def accumulate(carry: Any, part: Any) -> Any:
            sums, assigned = carry
            gradients, terms, new = self._differentiate(
                variables | assigned, scale, functools.partial(forward, part=part), weights
            )
            sums = self._constrain(optax.tree.add(sums, gradients))
            return (sums, {name: new[name] for name in assigned}), terms

        zeros = {name: jnp.zeros_like(variables[name], jnp.float32) for name in self._optimizers}
        first = self._constrain(zeros), {name: variables[name] for name in self._assigned}
        (gradients, assigned), terms = jax.lax.scan(accumulate, first, parts)
        return gradients, _pooled(terms), variables | assigned

    def _differentiate(
        self, variables: Arrays, scale: Any, forward: Callable[[Arrays], Any], weights: Any = None
    ) -> tuple[Arrays, Terms, Arrays]:
        def loss(trained: Arrays) -> tuple[Any, tuple[Terms, Arrays]]:
            terms, assigned = forward(variables | trained)
            return scale * total_loss(terms, weights), (terms, assigned)

        trained = {name: variables[name] for name in self._optimizers}
        gradients, (terms, assigned) = jax.grad(loss, has_aux=True)(trained)
        assigned = {name: x.astype(variables[name].dtype) for name, x in assigned.items()}
        gradients = {name: x.astype(jnp.float32) / scale for name, x in gradients.items()}
        return gradients, terms, variables | assigned

    def _constrain(self, gradients: Arrays) -> Arrays:
        shardings = {name: self._shardings.variables[name] for name in gradients}
        return jax.lax.with_sharding_constraint(gradients, shardings)


def in_microbatches(batch: Arrays, count: int) -> tuple[Arrays, jax.Array]:
    """The batch and its rows' numbers, each with a first axis for the microbatches."""

    def strided(x: jax.Array) -> jax.Array:
        # Each device has a share of each microbatch; contiguous ones need an all-to-all.
        return x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(strided, (batch, jnp.arange(len(next(iter(batch.values()))))))


def _pooled(by_microbatch: Any) -> Any:
    return jax.tree.map(lambda x: x.sum(0), by_microbatch)
