"""A `repeat` whose layers are split, as a pipeline of microbatches (Huang et al., 2019).

Every stage runs the same program under `vmap`, on its own layers. At each tick the states move one
stage on, which XLA makes a collective permute. JAX derives the backward schedule.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.language.operations.control import Loop
from meshtrain.language.tensor import Tensor
from meshtrain.lowering.sharding.sharder import Sharder

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    loop: Loop
    sharder: Sharder
    microbatch_axis: str | None  # With none there is one microbatch, and one stage busy at a time.

    def run(
        self,
        stage: Callable[..., tuple[Arrays, Arrays]],
        rows: jax.Array | None,
        state: Arrays,
        stacked: Arrays,
        captured: dict[Tensor, jax.Array],
    ) -> tuple[Arrays, Arrays]:
        """`stage(rows, state, layer_indices, stacked, captured)` runs some layers in turn."""
        loop, layout = self.loop, self.sharder.layout
        axes, stages = layout.rules[loop.dim.name], layout.ways_of(loop.dim.name)
        axes = tuple(axis for axis in axes if layout.ways((axis,)) > 1)
        count = jax.lax.axis_size(self.microbatch_axis) if self.microbatch_axis else 1
        carried, per_layer = loop.inputs[: loop.carried], loop.inputs[loop.carried :]

        def by_stage(array: jax.Array) -> jax.Array:
            return array.reshape(stages, -1, *array.shape[1:])

        def on_stages(arrays: Sequence[jax.Array]) -> Arrays:
            return [
                jax.lax.with_sharding_constraint(
                    array, self.sharder.sharding({loop.dim.name: axes} | layout.split(x.shape))
                )
                for array, x in zip(arrays, carried, strict=True)
            ]

        # Each of these is a function from a microbatch's number to its value.
        rows_of, first_states = self._source(rows, True), [self._source(x, True) for x in state]
        stacked_by_stage = [by_stage(array) for array in stacked]
        captures = {x: self._source(array, _has_rows(x)) for x, array in captured.items()}
        every_stacked = [
            self._all(array).swapaxes(0, 1) if _has_rows(x) else array
            for array, x in zip(stacked_by_stage, per_layer, strict=False)
        ]

        def one_stage(number: jax.Array, state: Arrays, indices: jax.Array, own: Arrays) -> Any:
            own = [a[number] if _has_rows(x) else a for a, x in zip(own, per_layer, strict=False)]
            outer = {x: source(number) for x, source in captures.items()}
            return stage(rows_of(number), state, indices, own, outer)

        def tick(held: Arrays, time: jax.Array) -> tuple[Arrays, Any]:
            # An idle stage works on a real microbatch, in vain, so that it cannot make a NaN.
            numbers = jnp.clip(time - jnp.arange(stages), 0, count - 1)
            moved = [
                jnp.where(_is_stage(0, x), source(numbers[0]), jnp.roll(x, 1, 0))
                for x, source in zip(held, first_states, strict=True)
            ]
            held, outputs = jax.vmap(one_stage, spmd_axis_name=axes)(
                numbers, on_stages(moved), by_stage(jnp.arange(loop.dim.size)), every_stacked
            )
            return on_stages(held), ([x[-1] for x in held], outputs)

        start = on_stages([jnp.stack([source(0)] * stages) for source in first_states])
        _, (last_states, outputs) = jax.lax.scan(tick, start, jnp.arange(count + stages - 1))
        own_number = jax.lax.axis_index(self.microbatch_axis) if self.microbatch_axis else 0

        def from_each_stage(by_time: jax.Array) -> jax.Array:
            take = jax.vmap(
                lambda times, index: times[own_number + index], (1, 0), spmd_axis_name=axes
            )
            return jax.lax.collapse(take(by_time, jnp.arange(stages)), 0, 2)

        final = [by_time[stages - 1 :][own_number] for by_time in last_states]
        return final, [from_each_stage(by_time) for by_time in outputs]

    def _all(self, array: jax.Array) -> jax.Array:
        """The values of all the microbatches. Under `vmap` this gather moves no data."""
        axis = self.microbatch_axis
        return jax.lax.all_gather(array, axis) if axis else array[None]

    def _source(self, array: jax.Array | None, varies: bool) -> Callable[[Any], Any]:
        if array is None or not varies:
            return lambda _: array
        return self._all(array).__getitem__


def _has_rows(x: Tensor) -> bool:
    return not x.graph.row_dimensions.isdisjoint(x.shape.names)


def _is_stage(index: int, by_stage: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, by_stage.shape, 0) == index
