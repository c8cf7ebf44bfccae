"""The training step over several meshes: a chain of compiled pieces, in place of one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshtrain.lowering import Lowering
from meshtrain.lowering.multi_mesh import MultiMeshLowering
from meshtrain.training.step.terms import Terms, divisors, total_loss
from meshtrain.training.step.train_step import Arrays, State, TrainStep, in_microbatches


class SegmentedStep(TrainStep):
    """Each variable is updated on its own mesh. Only scalars meet on the main one."""

    _lowering: MultiMeshLowering

    def __init__(self, lowering: MultiMeshLowering, *arguments: Any) -> None:
        super().__init__(lowering, *arguments)
        outputs = self._terms, lowering.graph.assignments
        self._program = lowering.program(outputs, list(self._optimizers), self._check_nans)
        self._weigh = lowering.function(divisors(self._terms))
        self._cut = jax.jit(self._microbatches_of)
        self._judge_on_main = jax.jit(
            lambda step, slots, terms, squares: self._judge(
                step, slots, terms, jnp.sqrt(sum(squares))
            )
        )
        self._updates = {
            part: jax.jit(
                self._updated, donate_argnums=0, out_shardings=self._own(part, self._shardings)[1:]
            )
            for part in lowering.parts
        }

    def executable(self) -> Callable[[State, Arrays], tuple[State, Arrays]]:
        return self._eagerly if self._check_nans else self.__call__

    def __call__(self, state: State, batch: Arrays) -> tuple[State, Arrays]:
        scale = self._loss_scale.value(state.slots)
        gradients, terms, after = self.gradients(state.variables, batch, state.step, scale)
        own = {part: _among(gradients, part.graph.variables) for part in self._updates}
        squares = self._to_main([_squared_norm(each) for each in own.values() if each])
        scale_slots = _among(state.slots, self._scale_slots)
        step, slots, metrics = self._judge_on_main(state.step, scale_slots, terms, squares)
        variables: Arrays = {}
        for part, update in self._updates.items():
            _, *old = self._own(part, state)
            scalars = state.step, metrics["loss"], metrics["gradient_norm"]
            assigned = _among(after, part.graph.variables.keys() & self._assigned)
            new = update(
                tuple(old),
                own[part],
                assigned,
                *jax.device_put(scalars, part.sharding_of_split({})),
            )
            variables, slots = variables | new[0], slots | new[1]
        return State(step, variables, slots), metrics

    def gradients(
        self, variables: Arrays, batch: Arrays, step: Any, scale: Any = 1.0
    ) -> tuple[Arrays, Terms, Arrays]:
        parts, weights = [(batch, None)], None
        if self._microbatches > 1:
            parts = self._cut(batch)
            each = [self._weigh(variables, part, step, self._seed, rows) for part, rows in parts]
            weights = functools.reduce(_add, self._to_main(each))
        sums: Arrays = {}
        pooled = []
        for part, rows in parts:
            (terms, assigned), pull_back = self._program(variables, part, step, self._seed, rows)
            pooled.append(self._to_main(terms))
            seeds = _cotangents(pooled[-1], weights, scale)
            found = pull_back(
                zip(*map(jax.tree.leaves, (_totals(self._terms), seeds)), strict=True)
            )
            for name, gradient in zip(self._optimizers, found, strict=True):
                sums[name] = (
                    _add(sums[name], gradient) if name in sums else gradient.astype(jnp.float32)
                )
            variables = variables | {
                name: jax.device_put(
                    x.astype(variables[name].dtype), self._shardings.variables[name]
                )
                for name, x in assigned.items()
            }
        for holder in self._lowering.parts if self._scale_slots else ():
            own_scale = jax.device_put(scale, holder.sharding_of_split({}))
            sums |= {k: x / own_scale for k, x in _among(sums, holder.graph.variables).items()}
        return sums, functools.reduce(_add, pooled), variables

    def _microbatches_of(self, batch: Arrays) -> list[Any]:
        parts = in_microbatches(batch, self._microbatches)
        return [jax.tree.map(lambda x, i=i: x[i], parts) for i in range(self._microbatches)]

    def _own(self, part: Lowering, state: State) -> State:
        """The variables on this mesh, and their slots."""
        names = part.graph.variables
        slots = [
            slot
            for name in names
            if name in self._optimizers
            for slot in self._optimizers[name].slots
        ]
        return State(state.step, _among(state.variables, names), _among(state.slots, slots))

    def _to_main(self, tree: Any) -> Any:
        return jax.device_put(tree, self._replicated)


_add = jax.jit(optax.tree.add)
_squared_norm = jax.jit(functools.partial(optax.tree.norm, squared=True))


def _among(arrays: Arrays, names: Any) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


def _totals(terms: Terms) -> Any:
    return {name: [term.total for term in calls] for name, calls in terms.losses.items()}


@jax.jit
def _cotangents(terms: Terms, weights: Any, scale: Any) -> Any:
    return _totals(jax.grad(lambda each: scale * total_loss(each, weights))(terms))
