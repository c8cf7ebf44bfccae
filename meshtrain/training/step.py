"""The training step: one jitted function from a state and a batch to the next state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshtrain.lowering import Lowering
from meshtrain.training.optimizers import Optimizer
from meshtrain.training.slots import SlottedOptimizer
from meshtrain.training.terms import Terms, mean, scalars, terms_of

Arrays = dict[str, jax.Array]


class State(NamedTuple):
    """Arrays or, in an abstract state, their `ShapeDtypeStruct`s."""

    step: Any  # The number of steps taken.
    variables: dict[str, Any]
    slots: dict[str, Any]


class TrainStep:
    """`lowering` is of the model's loss on one microbatch."""

    def __init__(
        self,
        lowering: Lowering,
        optimizer: Optimizer,
        microbatches: int = 1,
        clip_norm: float | None = None,
        seed: int = 0,
    ) -> None:
        graph = lowering.graph
        self._lowering, self._microbatches = lowering, microbatches
        self._clip_norm, self._seed, self._schedule = clip_norm, seed, optimizer.schedule
        self._optimizers = {
            variable.name: SlottedOptimizer(optimizer, variable, lowering)
            for variable in graph.trainable_variables
        }
        self._forward = lowering.function((terms_of(graph), graph.assignments))
        self._replicated = lowering.sharding_of_split({})
        self.abstract_state = State(
            step=jax.ShapeDtypeStruct((), jnp.int32, sharding=self._replicated),
            variables=lowering.abstract_variables,
            slots={k: v for each in self._optimizers.values() for k, v in each.slots.items()},
        )
        self.abstract_batch = {
            name: lowering.abstract(x).update(
                shape=(x.shape[0].size * microbatches, *x.shape.sizes[1:])
            )
            for name, x in graph.placeholders.items()
        }
        self._shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)

    def initial_state(self, variables: Arrays) -> State:
        def fresh(variables: Arrays) -> tuple[jax.Array, Arrays]:
            each = [o.initial_slots(variables[name]) for name, o in self._optimizers.items()]
            return jnp.int32(0), {name: slot for slots in each for name, slot in slots.items()}

        shardings = self._shardings.step, self._shardings.slots
        step, slots = jax.jit(fresh, out_shardings=shardings)(variables)
        return State(step, variables, slots)

    def lower(self) -> jax.stages.Lowered:
        """The step for its shapes alone. It reuses the memory of the state that it is given."""
        shardings = self._shardings, self._replicated
        step = jax.jit(self.__call__, donate_argnums=0, out_shardings=shardings)
        return step.lower(self.abstract_state, self.abstract_batch)

    def __call__(self, state: State, batch: Arrays) -> tuple[State, Arrays]:
        gradients, terms, variables = self.gradients(state.variables, batch, state.step)
        norm, rate = optax.tree.norm(gradients), self._schedule(state.step)
        if self._clip_norm:
            gradients = optax.tree.scale(
                self._clip_norm / jnp.maximum(norm, self._clip_norm), gradients
            )
        slots: Arrays = {}
        for name, optimizer in self._optimizers.items():
            variables[name], new = optimizer.update(
                variables[name], gradients[name], state.slots, rate
            )
            slots |= new
        metrics = scalars(terms) | {"learning_rate": rate, "gradient_norm": norm}
        return State(state.step + 1, variables, slots), metrics

    def gradients(
        self, variables: Arrays, batch: Arrays, step: Any
    ) -> tuple[Arrays, Terms, Arrays]:
        """The whole batch's float32 gradients and terms, and the variables after assignments."""
        if self._microbatches == 1:
            return self._differentiate(variables, batch, step)

        def strided(x: jax.Array) -> jax.Array:
            # Each device has a share of each microbatch; contiguous ones need an all-to-all.
            return x.reshape(-1, self._microbatches, *x.shape[1:]).swapaxes(0, 1)

        rows = jnp.arange(len(next(iter(batch.values()))))
        parts = jax.tree.map(strided, (batch, rows))

        # A first pass finds each term's weight in the whole batch. XLA keeps only what that needs.
        def weigh(part: Any) -> Any:
            return _weights(self._forward(variables, part[0], step, self._seed, part[1])[0])

        weights = jax.tree.map(lambda x: x.sum(0), jax.lax.map(weigh, parts))
        untrained = {name: x for name, x in variables.items() if name not in self._optimizers}

        def accumulate(carry: Any, part: Any) -> Any:
            sums, assigned = carry
            gradients, terms, new = self._differentiate(
                variables | assigned, part[0], step, part[1], weights
            )
            sums = self._constrain(optax.tree.add(sums, gradients))
            return (sums, {name: new[name] for name in assigned}), terms

        zeros = {name: jnp.zeros_like(variables[name], jnp.float32) for name in self._optimizers}
        (gradients, assigned), terms = jax.lax.scan(
            accumulate, (self._constrain(zeros), untrained), parts
        )
        return gradients, jax.tree.map(lambda x: x.sum(0), terms), variables | assigned

    def _differentiate(
        self, variables: Arrays, batch: Arrays, step: Any, rows: Any = None, weights: Any = None
    ) -> tuple[Arrays, Terms, Arrays]:
        def loss(trained: Arrays) -> tuple[Any, tuple[Terms, Arrays]]:
            terms, assigned = self._forward(variables | trained, batch, step, self._seed, rows)
            divisors = jax.lax.stop_gradient(weights or _weights(terms))
            shares = jax.tree.map(lambda w, term: mean(term.total, w), divisors, terms.losses)
            return sum(jax.tree.leaves(shares)), (terms, assigned)

        trained = {name: variables[name] for name in self._optimizers}
        gradients, (terms, assigned) = jax.grad(loss, has_aux=True)(trained)
        assigned = {name: x.astype(variables[name].dtype) for name, x in assigned.items()}
        return optax.tree.cast(gradients, jnp.float32), terms, variables | assigned

    def _constrain(self, gradients: Arrays) -> Arrays:
        shardings = {name: self._shardings.variables[name] for name in gradients}
        return jax.lax.with_sharding_constraint(gradients, shardings)


def _weights(terms: Terms) -> Mapping[str, list[jax.Array]]:
    return {name: [term.weight for term in calls] for name, calls in terms.losses.items()}
