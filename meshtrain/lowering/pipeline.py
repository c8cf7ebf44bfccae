"""Pipeline parallelism, with GPipe's schedule (Huang et al., 2019).

A `repeat` is a loop over a stack of layers that differ only in their weights. It passes a state
(the activations) from each layer to the next. A layout says which mesh axes split which named
dimensions. If it splits the stack's, each group of devices holds a run of consecutive layers, and
is called a stage. The batch is cut into microbatches, so that the stages can work at the same time,
each on another microbatch. The layout's checks have made sure that the layers divide evenly.

With 6 layers, 3 stages and 4 microbatches:

    tick                    0    1    2    3    4    5
    stage 0 (layers 0, 1)   m0   m1   m2   m3   .    .
    stage 1 (layers 2, 3)   .    m0   m1   m2   m3   .
    stage 2 (layers 4, 5)   .    .    m0   m1   m2   m3

Stage s has microbatch m at tick m + s, so there are 4 + 3 - 1 = 6 ticks. Each stage is idle (.) for
2 of them, which is the pipeline's bubble.

The schedule is a `lax.scan` over ticks. It carries `held`, the state of every stage, in arrays of
shape [stage, *state] whose first axis is sharded over the stages' devices. One tick does this:

1. It rolls `held` by one along that axis, so that each stage gets the result of the stage before
   it. XLA makes the roll a collective permute. Stage 0 takes the next microbatch's input instead.
2. It runs all stages at once, under a `vmap` over that axis. Each has its own layers' weights.
3. It records the last stage's result.

All devices run one program, so an idle stage computes too, and its result is never read. There is
no code for the backward pass: JAX differentiates the scan, which runs the ticks in reverse. So
a stage keeps its saved activations from every tick; `REMAT` decides which those are.

Where the microbatches come from: the training step calls the whole model under another, outer
`vmap`, over microbatches, and gives that `vmap`'s axis a name. So `Pipeline.run` takes and returns
the arrays of one microbatch, like any other operation, and the model's graph is the same with and
without a pipeline. `run` first all-gathers over the named axis, to see every microbatch. What it
gathers is the same for all of them, and `vmap` does not batch what does not vary, so the scan runs
once. At the end each microbatch picks its own results from the record. In the table, m1 leaves the
last stage at tick 3.

A `Tensor` below is a node of the model's graph: a name and a named shape, with no values.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.language.graph import Tensor
from meshtrain.language.operations.control import Loop
from meshtrain.lowering.sharding.sharder import Sharder

Arrays = list[jax.Array]
Lookup = Callable[[Any], Any]  # From a microbatch's index to an array's value in that microbatch.


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Runs one `repeat` as a pipeline.

    Args:
        loop: The `repeat`. `loop.dim` is the stack's dimension. The first `loop.carried` of
            `loop.inputs` are its state. The stacked inputs follow, with a slice a layer, and then
            the captured ones.
        sharder: Holds the mesh, and the layout that says which mesh axes split each dimension.
        microbatch_axis: The name of the outer `vmap`'s axis. With None there is one microbatch,
            so one stage does useful work at a time.
    """

    loop: Loop
    sharder: Sharder
    microbatch_axis: str | None

    def run(
        self,
        run_layers: Callable[..., tuple[Arrays, Arrays]],
        rows: jax.Array | None,
        state: Arrays,
        stacked: Arrays,
        captured: dict[Tensor, jax.Array],
    ) -> tuple[Arrays, Arrays]:
        """Passes one microbatch through all the layers, with the results of a plain loop.

        Args:
            run_layers: `run_layers(rows, state, layer_indices, stacked, captured)` runs some layers
                in turn. It returns their final state and their per-layer outputs.
            rows: [row]. Each example's index in the global batch, which seeds its dropout.
                None if the microbatch is the whole batch.
            state: Each [*state]. The input of the first layer.
            stacked: Each [layer, ...]. What each layer has its own slice of, such as weights.
            captured: What all layers read from outside the loop, such as an attention mask.

        Returns:
            The state after the last layer, each [*state], and whatever else the layers put out,
            such as auxiliary losses, each [layer, ...].
        """
        stage_count, microbatch_count = self._stage_count, self._microbatch_count
        tick_count = microbatch_count + stage_count - 1

        # At any tick the stages have different microbatches, so each looks up its own inputs.
        rows_of = self._lookup(rows, differs_by_microbatch=True)
        input_states = [self._lookup(array, differs_by_microbatch=True) for array in state]
        # Each [stage, layer of the stage, ...].
        by_stage = [self._split_into_stages(array) for array in stacked]
        captured_lookups = {
            tensor: self._lookup(array, differs_by_microbatch=_has_batch_dimension(tensor))
            for tensor, array in captured.items()
        }
        # Weights serve every microbatch. A stacked array with a batch dimension, such as a KV
        # cache, does not, and becomes [stage, microbatch, layer of the stage, ...].
        stacked_tensors = self.loop.inputs[self.loop.carried : self.loop.carried + len(stacked)]
        is_batched = [_has_batch_dimension(tensor) for tensor in stacked_tensors]
        stage_slices = [
            self._gather_microbatches(array).swapaxes(0, 1) if batched else array
            for array, batched in zip(by_stage, is_batched, strict=True)
        ]

        def one_stage(
            microbatch: jax.Array, state: Arrays, layer_indices: jax.Array, slices: Arrays
        ) -> tuple[Arrays, Arrays]:
            """One stage's work in one tick. The `vmap` has taken off each array's stage axis."""
            slices = [
                array[microbatch] if batched else array
                for array, batched in zip(slices, is_batched, strict=True)
            ]
            captures = {tensor: lookup(microbatch) for tensor, lookup in captured_lookups.items()}
            return run_layers(rows_of(microbatch), state, layer_indices, slices, captures)

        # `spmd_axis_name` shards the mapped axis, so a stage is computed on its own devices alone.
        all_stages = jax.vmap(one_stage, spmd_axis_name=self._stage_axes)

        def tick(held: Arrays, time: jax.Array) -> tuple[Arrays, tuple[Arrays, Arrays]]:
            # [stage]: the microbatch that each stage has. At tick 1 above, [1, 0, -1] is clipped
            # to [1, 0, 0]. So an idle stage works on real data: on zeros a derivative could be
            # infinite, and the unread result's zero gradient times that is a NaN.
            microbatches = jnp.clip(time - jnp.arange(stage_count), 0, microbatch_count - 1)
            # The roll brings the last stage's result round to stage 0, where it is replaced.
            inputs = [  # Each [stage, *state].
                jnp.where(_is_first_stage(array), lookup(microbatches[0]), jnp.roll(array, 1, 0))
                for array, lookup in zip(held, input_states, strict=True)
            ]
            inputs = self._shard_over_stages(inputs)
            layer_indices = self._split_into_stages(jnp.arange(self.loop.dim.size))
            results, layer_outputs = all_stages(microbatches, inputs, layer_indices, stage_slices)
            next_held = self._shard_over_stages(results)
            last_stage_state = [array[-1] for array in results]
            return next_held, (last_stage_state, layer_outputs)

        # At tick 0 the later stages have nothing to take over, so they start from m0's input.
        initial = [jnp.stack([lookup(0)] * stage_count) for lookup in input_states]
        _, record = jax.lax.scan(tick, self._shard_over_stages(initial), jnp.arange(tick_count))
        last_stage_states, layer_outputs = record
        # last_stage_states: each [tick, *state]
        # layer_outputs:     each [tick, stage, layer of the stage, ...]

        # Back to the caller's one microbatch. m0 leaves the last stage at tick `stage_count - 1`.
        microbatch = jax.lax.axis_index(self.microbatch_axis) if self.microbatch_axis else 0
        final_state = [by_tick[stage_count - 1 :][microbatch] for by_tick in last_stage_states]
        return final_state, [self._outputs_of(microbatch, by_tick) for by_tick in layer_outputs]

    @property
    def _stage_count(self) -> int:
        return self.sharder.layout.ways_of(self.loop.dim.name)

    @property
    def _stage_axes(self) -> tuple[str, ...]:
        """The mesh axes that split the layers, without those of size 1."""
        layout = self.sharder.layout
        return tuple(axis for axis in layout.rules[self.loop.dim.name] if layout.ways((axis,)) > 1)

    @property
    def _microbatch_count(self) -> int:
        return jax.lax.axis_size(self.microbatch_axis) if self.microbatch_axis else 1

    def _split_into_stages(self, array: jax.Array) -> jax.Array:
        """[layer, ...] -> [stage, layer of the stage, ...]."""
        return array.reshape(self._stage_count, -1, *array.shape[1:])

    def _shard_over_stages(self, held: Sequence[jax.Array]) -> Arrays:
        """Puts each stage's part of the [stage, *state] arrays on that stage's devices.

        Within a stage the state is split as the layout says, by batch for example.
        """
        sharded = []
        for array, tensor in zip(held, self.loop.inputs[: self.loop.carried], strict=True):
            # The mesh axes of each of the array's axes, in order.
            split = {self.loop.dim.name: self._stage_axes} | self.sharder.layout.split(tensor.shape)
            sharded.append(jax.lax.with_sharding_constraint(array, self.sharder.sharding(split)))
        return sharded

    def _gather_microbatches(self, array: jax.Array) -> jax.Array:
        """[...] of one microbatch -> [microbatch, ...] of them all.

        The axis is a `vmap`'s and not the mesh's, so this all-gather moves no data between devices.
        """
        if self.microbatch_axis:
            return jax.lax.all_gather(array, self.microbatch_axis)
        return array[None]

    def _lookup(self, array: jax.Array | None, differs_by_microbatch: bool) -> Lookup:
        """A function that gives the value of `array` in any microbatch."""
        if array is None or not differs_by_microbatch:
            return lambda microbatch: array
        gathered = self._gather_microbatches(array)
        return lambda microbatch: gathered[microbatch]

    def _outputs_of(self, microbatch: jax.Array | int, by_tick: jax.Array) -> jax.Array:
        """One microbatch's per-layer outputs, which lie on a diagonal of the schedule.

        [tick, stage, layer of the stage, ...] -> [layer, ...].
        """

        def from_one_stage(stage_by_tick: jax.Array, stage_index: jax.Array) -> jax.Array:
            return stage_by_tick[microbatch + stage_index]

        # A `vmap`, so that each stage picks from its own record, on its own devices.
        from_all_stages = jax.vmap(from_one_stage, in_axes=(1, 0), spmd_axis_name=self._stage_axes)
        by_stage = from_all_stages(by_tick, jnp.arange(self._stage_count))
        return jax.lax.collapse(by_stage, 0, 2)


def _has_batch_dimension(tensor: Tensor) -> bool:
    """Whether the tensor has an entry for each example, and so differs between microbatches."""
    return not tensor.graph.row_dimensions.isdisjoint(tensor.shape.names)


def _is_first_stage(held: jax.Array) -> jax.Array:
    """A mask of the shape of `held`, [stage, *state], that is true in stage 0."""
    return jax.lax.broadcasted_iota(jnp.int32, held.shape, 0) == 0
