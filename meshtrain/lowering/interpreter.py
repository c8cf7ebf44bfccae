"""Runs a graph's operations on JAX arrays, usually while `jax.jit` traces them."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Block, Operation, ancestors
from meshtrain.language.operations.control import Loop, Subgraph, While
from meshtrain.language.operations.differentiation import Gradients
from meshtrain.language.operations.randomness import Random
from meshtrain.language.shapes import Shape
from meshtrain.language.tensor import Tensor
from meshtrain.lowering import nans
from meshtrain.lowering.kernels.attention import KernelName, fused_attention
from meshtrain.lowering.kernels.halos import split_convolution
from meshtrain.lowering.pipeline import Pipeline
from meshtrain.lowering.remat import kept_tensors
from meshtrain.lowering.sharding.sharder import Sharder

Values = dict[Tensor, jax.Array]

_KEPT = "kept"
_GENERATOR = "threefry2x32"  # The one whose values do not depend on how they are sharded.


def derived_key(key: jax.Array, name: str, index: ArrayLike = 0) -> jax.Array:
    """A key of its own for each name and index.

    Threefry gives unrelated streams for keys that differ in any way, so the name and the index go
    straight into the key's two words. `fold_in` would triple the hashing that XLA has to compile.
    """
    words = jnp.stack([jnp.uint32(zlib.crc32(name.encode())), jnp.uint32(index)])
    return jax.random.wrap_key_data(jax.random.key_data(key) ^ words, impl=_GENERATOR)


def root_key(seed: ArrayLike, step: ArrayLike = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed, impl=_GENERATOR), step)


@dataclasses.dataclass(frozen=True)
class Interpreter:
    sharder: Sharder
    key: jax.Array
    rows: jax.Array | None  # Each row's index in the global batch, if this is only a part of it.
    remat: str
    unroll_up_to: float  # A `repeat` of at most this many layers is unrolled.
    attention: KernelName
    check_nans: bool
    microbatch_axis: str | None  # The name of a `vmap` over microbatches, to feed a pipeline.
    kept: frozenset[Tensor] = frozenset()  # What the enclosing loop keeps for the backward pass.
    unstacked: Mapping[Tensor, Sequence[jax.Array]] = dataclasses.field(default_factory=dict)

    def evaluate(self, tensors: Sequence[Tensor], values: Values) -> list[jax.Array]:
        """Computes `tensors`, adding them and what they need to `values`."""
        operations = ancestors(tensors, values)
        # Gradients go first, as they compute their region's values on the way.
        for operation in sorted(operations, key=lambda op: not isinstance(op, Gradients)):
            if operation.outputs[0] not in values:
                self._run(operation, values)
        return [values[x] for x in tensors]

    def _run(self, operation: Operation, values: Values) -> None:
        with jax.named_scope(operation.name):
            results = self._compute(operation, values)
        for x, result in zip(operation.outputs, jax.tree.leaves(results), strict=True):
            values[x] = self.sharder.constrain(jnp.asarray(result, x.dtype), x)
            if x in self.kept:
                values[x] = checkpoint_name(values[x], _KEPT)
            if self.check_nans:
                nans.check(values[x], f"{x.name} {x.shape} ({operation.source})")

    def _compute(self, operation: Operation, values: Values) -> Any:
        match operation:
            case Gradients():
                return self._gradients(operation, values)
            case Random():
                return self._random(operation)
            case Loop():
                return self._loop(operation, values)
            case While():
                return self._while(operation, values)
            case Subgraph(body=body):
                arguments = [values[x] for x in operation.inputs[: len(body.parameters)]]
                return self._rematerialised(lambda xs: self._call(body, xs, values))(arguments)
            case Operation(kind="read", inputs=[stored], outputs=[read]):
                # Cast where the weights lie, so that a gather moves the narrower type.
                return self.sharder.constrain(values[stored].astype(read.dtype), stored)
            case Operation(function=None):
                raise UserError(f"no value was given for {operation.kind} {operation.name}")
        assert operation.function
        arguments = [values[x] for x in operation.inputs]
        if self.check_nans:
            label = f"the gradient of {operation.name} ({operation.source})"
            return operation.function(*(nans.with_checked_gradient(x, label) for x in arguments))
        return (self._kernel(operation) or operation.function)(*arguments)

    def _kernel(self, operation: Operation) -> Callable[..., Any] | None:
        """A function for the operations that XLA is not left to partition by itself."""
        if operation.kind == "attention":
            return fused_attention(operation, self.sharder, self.attention)
        if operation.kind == "convolution":
            return split_convolution(operation, self.sharder)
        if operation.per_shard and operation.function:
            inputs, outputs = (
                [self.sharder.layout.split(x.shape) for x in xs]
                for xs in (operation.inputs, operation.outputs)
            )
            return self.sharder.per_shard(operation.function, inputs, outputs)
        return None

    def _call(self, block: Block, arguments: Sequence[jax.Array], outer: Values) -> list[jax.Array]:
        values = {x: outer[x] for x in block.captures}
        for x, argument in zip(block.parameters, arguments, strict=True):
            values[x] = self.sharder.constrain(argument, x)
        return self.evaluate(block.results, values)

    def _in_pass(self, index: jax.Array) -> Interpreter:
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, index))

    def _rematerialised(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        # `jax.checkpoint` always traces, which would hide the values from the search for NaNs.
        return function if self.check_nans else jax.checkpoint(function, **options)

    def _random(self, operation: Random) -> jax.Array:
        shape = operation.outputs[0].shape
        row_dimensions = operation.block.graph.row_dimensions
        batch = next((dim for dim in shape if dim.name in row_dimensions), None)
        if batch is None:
            return operation.sample(derived_key(self.key, operation.name), shape.sizes)

        def sample_row(row: jax.Array) -> jax.Array:
            return operation.sample(
                derived_key(self.key, operation.name, row), (shape - batch).sizes
            )

        rows = jnp.arange(batch.size) if self.rows is None else self.rows
        return jax.vmap(sample_row, out_axes=shape.axis(batch))(rows)

    def _loop(self, loop: Loop, values: Values) -> Any:
        arguments = [values[x] for x in loop.inputs[: len(loop.body.parameters)]]
        state, stacked = arguments[: loop.carried], arguments[loop.carried :]
        indices, captured = jnp.arange(loop.dim.size), {x: values[x] for x in loop.body.captures}
        # The search for NaNs takes the layers in turn, since a pipeline runs its stages at once.
        if self.check_nans or not self.sharder.layout.split(Shape(loop.dim))[loop.dim.name]:
            return self._passes(loop, state, indices, stacked, captured)

        def stage(rows: jax.Array | None, *arguments: Any) -> Any:
            return dataclasses.replace(self, rows=rows, microbatch_axis=None)._passes(
                loop, *arguments
            )

        pipeline = Pipeline(loop, self.sharder, self.microbatch_axis)
        return pipeline.run(stage, self.rows, state, stacked, captured)

    def _passes(
        self, loop: Loop, state: Any, indices: jax.Array, stacked: Any, captured: Values
    ) -> Any:
        kept = kept_tensors(loop, self.remat)
        inner = dataclasses.replace(self, kept=kept or frozenset())

        def one_pass(state: list[jax.Array], sliced: Any) -> tuple[Any, Any]:
            index, slices = sliced
            results = inner._in_pass(index)._call(loop.body, [*state, *slices], captured)
            return results[: loop.carried], results[loop.carried :]

        per_layer = list(zip(loop.inputs[loop.carried :], stacked, strict=False))
        if any(x in self.unstacked for x, _ in per_layer):
            outputs = []
            for index in range(len(indices)):
                slices = [self.unstacked.get(x, array)[index] for x, array in per_layer]
                state, made = one_pass(state, (index, slices))
                outputs.append(made)
            return state, [jnp.stack(layers) for layers in zip(*outputs, strict=True)]
        unroll = loop.kind == "repeat" and len(indices) <= self.unroll_up_to
        if kept is not None:
            # A rolled loop already keeps XLA from merging the two forward passes.
            policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
            rolled = not unroll and len(indices) > 1
            one_pass = self._rematerialised(one_pass, policy=policy, prevent_cse=not rolled)
        return jax.lax.scan(one_pass, state, (indices, stacked), unroll=unroll)

    def _while(self, loop: While, values: Values) -> Any:
        # On a CPU, slicing a layer out of its stack is a copy, which costs more than using it for
        # one token. So wherever layers may be unrolled, they are sliced once, before the loop.
        stacks = (x for x in loop.inputs if x.variable and x.variable.stack and self.unroll_up_to)
        whole = (x for x in stacks if not self.sharder.layout.tensor_split(x)[x.shape.names[0]])
        inner = dataclasses.replace(self, unstacked={x: jnp.unstack(values[x]) for x in whole})

        def condition(counted: Any) -> jax.Array:
            index, state = counted
            return inner._in_pass(index)._call(loop.condition, state, values)[0]

        def body(counted: Any) -> Any:
            index, state = counted
            return index + 1, inner._in_pass(index)._call(loop.body, state, values)

        initial = [values[x] for x in loop.inputs[: len(loop.outputs)]]
        return jax.lax.while_loop(condition, body, (jnp.int32(0), initial))[1]

    def _gradients(self, gradients: Gradients, values: Values) -> Any:
        sources = list(dict.fromkeys(gradients.xs))
        inner = dict.fromkeys(x for operation in gradients.region for x in operation.outputs)
        used = [x for operation in gradients.region for x in operation.inputs]
        self.evaluate([x for x in (*sources, *gradients.ys, *used) if x not in inner], values)

        # Differentiating by a nudge to each x, not by x itself, lets one x depend on another.
        def forward(nudges: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            nudge_of = dict(zip(sources, nudges, strict=True))
            local = values | {x: values[x] + nudge_of[x] for x in sources if x not in inner}
            for operation in gradients.region:
                self._run(operation, local)
                local |= {x: local[x] + nudge_of[x] for x in operation.outputs if x in nudge_of}
            return [local[y] for y in gradients.ys], [local[x] for x in inner]

        zeros = [jnp.zeros(x.shape.sizes, x.dtype) for x in sources]
        _, pull_back, inner_values = jax.vjp(forward, zeros, has_aux=True)
        for x, value in zip(inner, inner_values, strict=True):
            values.setdefault(x, value)
        (results,) = pull_back(self.evaluate(gradients.cotangents, values))
        return [results[sources.index(x)] for x in gradients.xs]
