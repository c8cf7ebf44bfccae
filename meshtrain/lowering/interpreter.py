"""Runs a graph's operations on JAX arrays, usually while `jax.jit` traces them.

`Interpreter.evaluate` fills a dict from tensors to arrays. It visits the operations that the wanted
tensors depend on, in the order in which they were made, and for each one:

1. computes the outputs from the inputs' arrays, usually by calling the operation's function;
2. constrains each output to the sharding that the layout gives its dimensions.

Nothing here communicates. XLA adds a collective wherever one constraint cannot be met from the
last. With the layout `hidden:model`, this product ends in an all-reduce over `model`:

    graph    y = einsum([h, w], [batch, d_model])       h: [batch, hidden]    w: [hidden, d_model]
    JAX      y = with_sharding_constraint(dot(h, w), PartitionSpec(None, None))

A few operations become JAX's own transformations. Their inner operations are interpreted in the
same way, with a dict of their own.

    repeat, scan      lax.scan, with jax.checkpoint under a remat policy; a `Pipeline` if split
    map_chunks        lax.scan, as `chunked_loss.py` has it
    while_loop        lax.while_loop
    recompute_grad    jax.checkpoint
    gradients         jax.vjp
    later_rounds      lax.fori_loop, for the tokens that found no room with a device's experts

An interpreter never changes. A loop's body gets a copy, with the loop's index folded into the key.
"""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Block, Operation, Tensor, ancestors
from meshtrain.language.operations.control import Loop, Subgraph, While
from meshtrain.language.operations.differentiation import Gradients
from meshtrain.language.operations.experts.slots import EXPERTS, LaterRounds
from meshtrain.language.operations.randomness import Random
from meshtrain.lowering import chunked_loss, nans
from meshtrain.lowering.cpu_products import is_large_matrix_product, matrix_product
from meshtrain.lowering.kernels.experts.rounds import add_later_rounds
from meshtrain.lowering.kernels.heavy import Target
from meshtrain.lowering.pipeline import Pipeline
from meshtrain.lowering.remat import checkpoint_policy, kept_tensors, mark_as_kept
from meshtrain.lowering.rules import heavy_operation, lowering_rule, unpacks_weights
from meshtrain.lowering.sharding.sharder import Sharder
from meshtrain.lowering.unrolling import checkpointed_layers, unrolls

Values = dict[Tensor, jax.Array]

_GENERATOR = "threefry2x32"  # The one whose values do not depend on how they are sharded.


def root_key(seed: ArrayLike, step: ArrayLike = 0) -> jax.Array:
    """The key from which all the random values of one step derive."""
    return jax.random.fold_in(jax.random.key(seed, impl=_GENERATOR), step)


def derived_key(key: jax.Array, name: str, index: ArrayLike = 0) -> jax.Array:
    """Derives a separate key for each name and index.

    Threefry gives unrelated streams for keys that differ in any way, so the name and the index go
    straight into the key's two words. `fold_in` would triple the hashing that XLA has to compile.
    """
    words = jnp.stack([jnp.uint32(zlib.crc32(name.encode())), jnp.uint32(index)])
    return jax.random.wrap_key_data(jax.random.key_data(key) ^ words, impl=_GENERATOR)


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Evaluates tensors on one mesh. `Lowering.interpreter` makes one.

    Args:
        key: The step's key, with the index of each enclosing loop folded in.
        rows: Each row's index in the global batch, if the arrays hold only a part of it.
        check_nans: Checks every value and gradient, using no kernels and no pipeline.
        microbatch_axis: The name of an enclosing `vmap` over microbatches, to feed a pipeline.
        in_training_step: The results will be differentiated, and in reverse mode alone.
        is_decoding_step: Each layer of a stack is given its own slices. See `for_decoding_step`.
        kept: What the enclosing loop's remat policy keeps for the backward pass.
        functions: What the enclosing loop has put in place of some operations' own.
    """

    sharder: Sharder
    key: jax.Array
    rows: jax.Array | None
    remat: str
    offload_activations: bool
    target: Target
    check_nans: bool
    microbatch_axis: str | None
    in_training_step: bool
    is_decoding_step: bool
    kept: frozenset[Tensor] = frozenset()
    functions: Mapping[Operation, Any] = dataclasses.field(default_factory=dict)

    def evaluate(self, tensors: Sequence[Tensor], values: Values) -> list[jax.Array]:
        """Computes `tensors`, adding them and what they need to `values`."""
        operations = ancestors(tensors, values)
        # Gradients go first, as they compute their forward pass on the way.
        gradients = [op for op in operations if isinstance(op, Gradients)]
        others = [op for op in operations if not isinstance(op, Gradients)]
        for operation in gradients + others:
            if operation.outputs[0] not in values:
                self._run(operation, values)
        return [values[x] for x in tensors]

    def _run(self, operation: Operation, values: Values) -> None:
        """Computes one operation, and adds its outputs to `values` with their shardings."""
        with jax.named_scope(operation.name):
            results = self._compute(operation, values)
        for x, result in zip(operation.outputs, jax.tree.leaves(results), strict=True):
            values[x] = self.sharder.constrain(jnp.asarray(result, x.dtype), x)
            if x in self.kept:
                values[x] = mark_as_kept(values[x], x)
            if self.check_nans:
                nans.check(values[x], f"{x.name} {x.shape} ({operation.source})")

    def _compute(self, operation: Operation, values: Values) -> Any:
        """The operation's outputs, as the leaves of a pytree."""
        match operation:
            case Gradients():
                return self._gradients(operation, values)
            case Random():
                return self._random(operation)
            case Loop():
                return self._loop(operation, values)
            case While():
                return self._while(operation, values)
            case LaterRounds():
                return self._later_rounds(operation, values)
            case Subgraph():
                return self._recompute_grad(operation, values)
            case _ if lowering_rule(operation).reads_variable:
                return self._read(operation, values)
            case _:
                return self._apply(operation, values)

    # Operations without a subgraph.

    def _apply(self, operation: Operation, values: Values) -> Any:
        """Calls the operation's function, or what stands for it on these devices."""
        function, layout = operation.function, self.sharder.layout
        if function is None:
            raise UserError(f"no value was given for {operation.kind} {operation.name}")
        arguments = [values[x] for x in operation.inputs]
        if self.check_nans:
            label = f"the gradient of {operation.name} ({operation.source})"
            return function(*(nans.with_checked_gradient(x, label) for x in arguments))

        if operation in self.functions:
            function = self.functions[operation]
        elif heavy := heavy_operation(operation, self.target):
            function = heavy.lower(self.sharder)
        elif self._takes_cpu_backward_pass(operation) and not operation.matmul_dtype:
            function = matrix_product(operation)
        elif operation.per_shard:
            input_splits = [layout.split(x.shape) for x in operation.inputs]
            output_splits = [layout.split(y.shape) for y in operation.outputs]
            has_gradient = any(jnp.issubdtype(y.dtype, jnp.floating) for y in operation.outputs)
            function = self.sharder.per_shard(function, input_splits, output_splits, has_gradient)
        if operation.matmul_dtype:
            return self._in_8_bits(function, operation, values)
        return function(*arguments)

    def _in_8_bits(self, function: Any, product: Operation, values: Values) -> jax.Array:
        """The weights are rounded where they are stored, so that an all-gather moves bytes."""
        (x, array, *others), weights = (values[x] for x in product.inputs), product.inputs[1]
        at_rest = weights
        if lowering_rule(read := weights.operation).reads_variable and read.inputs[0] in values:
            at_rest, array = read.inputs[0], self._read(read, values)

        def gather(rounded: jax.Array) -> jax.Array:
            return self.sharder.constrain(self.sharder.constrain(rounded, at_rest), weights)

        return function(x, array, *others, gather=gather)

    def _takes_cpu_backward_pass(self, operation: Operation) -> bool:
        is_allowed = self.in_training_step and self.target.platform == "cpu"
        is_contraction = lowering_rule(operation).contracts
        return is_allowed and is_contraction and is_large_matrix_product(operation)

    def _read(self, operation: Operation, values: Values) -> jax.Array:
        """Casts a variable where it is stored, so that an all-gather moves the narrower type."""
        (stored,), (cast,) = operation.inputs, operation.outputs
        return self.sharder.constrain(values[stored].astype(cast.dtype), stored)

    def _random(self, operation: Random) -> jax.Array:
        """Draws each row of the batch from its own key, so that microbatches change nothing."""
        shape = operation.outputs[0].shape
        row_dimensions = operation.block.graph.row_dimensions
        batch = next((dim for dim in shape if dim.name in row_dimensions), None)
        if batch is None:
            return operation.sample(derived_key(self.key, operation.name), shape.sizes)

        def sample_row(row: jax.Array) -> jax.Array:
            row_key = derived_key(self.key, operation.name, row)
            return operation.sample(row_key, (shape - batch).sizes)

        rows = jnp.arange(batch.size) if self.rows is None else self.rows
        return jax.vmap(sample_row, out_axes=shape.axis(batch))(rows)

    # Subgraphs.

    def _call(self, block: Block, arguments: Sequence[jax.Array], outer: Values) -> list[jax.Array]:
        """Evaluates a subgraph's results. It takes what it captures from `outer`."""
        values = {x: outer[x] for x in block.captures}
        for x, argument in zip(block.parameters, arguments, strict=True):
            values[x] = self.sharder.constrain(argument, x)
            if x in self.kept:
                values[x] = mark_as_kept(values[x], x)
        return self.evaluate(block.results, values)

    def _for_pass(self, index: jax.Array) -> Interpreter:
        """The interpreter for one pass of a loop, which has random values of its own."""
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, index))

    def _checkpoint(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        # `jax.checkpoint` always traces, which would hide the values from the search for NaNs.
        return function if self.check_nans else jax.checkpoint(function, **options)

    def _recompute_grad(self, operation: Subgraph, values: Values) -> Any:
        def body(arguments: list[jax.Array]) -> list[jax.Array]:
            return self._call(operation.body, arguments, values)

        return self._checkpoint(body)(_arguments(operation, values))

    def _later_rounds(self, operation: LaterRounds, values: Values) -> jax.Array:
        (rounds, *captures), (y,) = operation.inputs, operation.outputs
        if not operation.can_happen(self.sharder.layout.ways_of(EXPERTS)):
            return jnp.zeros(y.shape.sizes, y.dtype)

        def one_round(index: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
            return self._call(operation.body, [index], dict(zip(captures, arrays, strict=True)))[0]

        result = jax.ShapeDtypeStruct(y.shape.sizes, y.dtype)
        return add_later_rounds(one_round, values[rounds], [values[x] for x in captures], result)

    def _loop(self, loop: Loop, values: Values) -> Any:
        """A `repeat`, a `scan` or chunks. It is a pipeline if the layout splits its dimension."""
        arguments = _arguments(loop, values)
        state, stacked = arguments[: loop.carried], arguments[loop.carried :]
        indices = jnp.arange(loop.dim.size)
        captured = {x: values[x] for x in loop.body.captures}
        if lowering_rule(loop).is_chunked and not self.check_nans:
            return self._chunks(loop, stacked, captured)
        # The search for NaNs takes the layers in turn, since a pipeline runs its stages at once.
        if self.check_nans or self.sharder.layout.ways_of(loop.dim.name) == 1:
            return self._scan(loop, state, indices, stacked, captured)

        def run_stage(rows: jax.Array | None, *stage_arguments: Any) -> Any:
            in_stage = dataclasses.replace(self, rows=rows, microbatch_axis=None)
            return in_stage._scan(loop, *stage_arguments)

        pipeline = Pipeline(loop, self.sharder, self.microbatch_axis)
        return pipeline.run(run_stage, self.rows, state, stacked, captured)

    def _chunks(self, loop: Loop, stacked: Sequence[jax.Array], captured: Values) -> Any:
        """The loop of `map_chunks`. Its weights are read once, before it."""
        body, copies = loop.body, chunked_loss.DeviceCopies(loop, self.sharder)
        reads = [op for op in body.operations if lowering_rule(op).reads_variable]
        used = {x for op in body.operations if op not in reads for x in op.inputs}
        shared = [x for x in (*captured, *(op.outputs[0] for op in reads)) if x in used]
        in_loop = dataclasses.replace(self, functions=copies.products)
        widened = chunked_loss.summed_in_float32(loop, shared)

        def prepare(captures: Sequence[jax.Array]) -> list[jax.Array]:
            arrays = self.evaluate(shared, dict(zip(captured, captures, strict=True)))
            pairs = zip(shared, map(copies.of, shared, arrays), strict=True)
            return [array.astype(jnp.float32) if x in widened else array for x, array in pairs]

        def run_chunk(arrays: Any, index: jax.Array, slices: Any) -> list[jax.Array]:
            values = dict(zip(shared, arrays, strict=True))
            values |= {x: values[x].astype(x.dtype) for x in widened}
            for x, array in zip(body.parameters, slices, strict=True):
                values[x] = self.sharder.constrain(array, x)
            return in_loop._for_pass(index).evaluate(body.results, values)

        run = chunked_loss.run_chunks
        # A pipeline maps over its microbatches, and each would hold a gradient of the table.
        is_mapped = self.microbatch_axis is not None
        if self.in_training_step and not is_mapped and chunked_loss.has_known_gradient(loop):
            run = chunked_loss.run_chunks_with_gradients
        return run(prepare, run_chunk, list(captured.values()), stacked)

    def _scan(
        self, loop: Loop, state: Any, indices: jax.Array, stacked: Any, captured: Values
    ) -> Any:
        """Runs the passes `indices` of a loop: all of them, or those of one pipeline stage.

        Each array of `stacked` is `[passes, ...]`. Returns the last state and the stacked outputs.
        """
        kept = kept_tensors(loop, self.remat, self.target.platform)
        if kept is not None and self.offload_activations:
            # `jax.checkpoint` keeps the state in any case, but moves only what has a name.
            kept |= set(loop.body.parameters[: loop.carried])
        in_loop = dataclasses.replace(self, kept=kept or frozenset())

        def one_pass(state: list[jax.Array], index_and_slices: Any) -> tuple[Any, Any]:
            index, slices = index_and_slices
            results = in_loop._for_pass(index)._call(loop.body, [*state, *slices], captured)
            return results[: loop.carried], results[loop.carried :]

        if self.is_decoding_step and self.target.unroll is not False and loop.body.stack:
            outputs_by_pass = []
            for index in range(len(indices)):
                slices = [jax.lax.index_in_dim(x, index, keepdims=False) for x in stacked]
                if unpacks_weights(loop):  # Or XLA would unpack every layer's at the start.
                    state, slices = jax.lax.optimization_barrier((state, slices))
                state, outputs = one_pass(state, (indices[index], slices))
                outputs_by_pass.append(outputs)
            return state, [jnp.stack(layers) for layers in zip(*outputs_by_pass, strict=True)]

        unroll = unrolls(
            loop,
            len(indices),
            self.target,
            self.in_training_step,
            self.remat,
            self.offload_activations,
        )
        if kept is None:
            return jax.lax.scan(one_pass, state, (indices, stacked), unroll=unroll)

        policy = checkpoint_policy(kept, self.offload_activations)
        checkpoint = functools.partial(self._checkpoint, policy=policy)
        if unroll or (len(indices) <= 1 and loop.body.stack):
            return checkpointed_layers(loop, one_pass, checkpoint, state, indices, stacked)
        # In a loop, XLA cannot merge the recomputation with the forward pass.
        return jax.lax.scan(checkpoint(one_pass, prevent_cse=False), state, (indices, stacked))

    def _while(self, loop: While, values: Values) -> Any:
        def condition(index_and_state: Any) -> jax.Array:
            index, state = index_and_state
            return self._for_pass(index)._call(loop.condition, state, values)[0]

        def body(index_and_state: Any) -> Any:
            index, state = index_and_state
            return index + 1, self._for_pass(index)._call(loop.body, state, values)

        initial_state = [values[x] for x in loop.inputs[: len(loop.outputs)]]
        _, final_state = jax.lax.while_loop(condition, body, (jnp.int32(0), initial_state))
        return final_state

    def _gradients(self, gradients: Gradients, values: Values) -> Any:
        """Runs the region between the `xs` and the `ys` under `jax.vjp`, and pulls back through it.

        The region's values are added to `values`, so that its forward pass runs only once.
        """
        xs = list(dict.fromkeys(gradients.xs))
        made_inside = dict.fromkeys(y for op in gradients.region for y in op.outputs)
        read_inside = [x for op in gradients.region for x in op.inputs]
        needed = [*xs, *gradients.ys, *read_inside]
        self.evaluate([x for x in needed if x not in made_inside], values)

        # Differentiating by a zero added to each x, not by x itself, lets one x depend on another.
        def forward(perturbations: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            perturbation_of = dict(zip(xs, perturbations, strict=True))
            perturbed = dict(values)
            for x in xs:
                if x not in made_inside:
                    perturbed[x] = perturbed[x] + perturbation_of[x]
            for operation in gradients.region:
                self._run(operation, perturbed)
                for x in operation.outputs:
                    if x in perturbation_of:
                        perturbed[x] = perturbed[x] + perturbation_of[x]
            return [perturbed[y] for y in gradients.ys], [perturbed[x] for x in made_inside]

        zeros = [jnp.zeros(x.shape.sizes, x.dtype) for x in xs]
        _, pull_back, region_values = jax.vjp(forward, zeros, has_aux=True)
        for x, value in zip(made_inside, region_values, strict=True):
            values.setdefault(x, value)
        (results,) = pull_back(self.evaluate(gradients.cotangents, values))
        gradient_of = dict(zip(xs, results, strict=True))
        return [gradient_of[x] for x in gradients.xs]


def _arguments(operation: Subgraph, values: Values) -> list[jax.Array]:
    """The arrays for a subgraph's parameters. Its other inputs are what it captures."""
    return [values[x] for x in operation.inputs[: len(operation.body.parameters)]]
