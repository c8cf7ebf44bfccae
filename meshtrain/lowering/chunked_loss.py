"""A loop over the chunks of a loss, which moves the output table once and computes no logit twice.

As an ordinary loop, each chunk would gather the table, compute its logits again for the backward
pass, and send the table's gradient to where it is stored. Three things spare that.

1. The table is gathered before the loop.
2. Each device adds up a gradient of its own, and the devices' sums are added once, after the loop.
   XLA has no name for such a partial sum, so the table gets an axis with an entry for each device.
3. A training step takes each chunk's gradient as soon as it has the chunk's logits. That needs the
   gradient of the step's loss in each token's loss. It is the token's weight times a number
   that all the terms share. So the loop uses the tokens' weights, and the backward pass scales.

    table      [vocab, d_model / n]     as it is stored
    copies     [n / n, vocab, d_model]  for the whole loop; so is its gradient
    logits     [batch / n, length / chunks, vocab]
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from meshtrain.language.graph import Operation, Tensor
from meshtrain.language.operations.control import Loop
from meshtrain.lowering.rules import lowering_rule
from meshtrain.lowering.sharding.layout import Axes
from meshtrain.lowering.sharding.sharder import Sharder

Arrays = Sequence[jax.Array]
# From the loop's captures to what all its chunks share.
Prepare = Callable[[Arrays], Arrays]
# From what they share, a chunk's index and its slices of the inputs, to its results.
RunChunk = Callable[[Arrays, jax.Array, Arrays], Arrays]

# A gradient that is summed over so many chunks in bfloat16 is off by 0.5%, where one is by 0.2%.
_MOST_SUMS_IN_BFLOAT16 = 8


def summed_in_float32(loop: Loop, shared: Sequence[Tensor]) -> set[Tensor]:
    """Those of the shared tensors that the loop holds in float32, for their gradients' sake."""
    is_long = loop.dim.size > _MOST_SUMS_IN_BFLOAT16
    return {x for x in shared if is_long and x.dtype == jnp.bfloat16}


def has_known_gradient(loop: Loop) -> bool:
    """Whether all of the loop's results are terms of the loss, weighted by its last input.

    float16 is left out, since its gradients must be scaled before they are taken.
    """
    body = loop.body
    has_float16 = any(y.dtype == jnp.float16 for op in body.operations for y in op.outputs)
    has_side_outputs = body.losses or body.summaries or body.assignments
    return lowering_rule(loop).is_loss and not (has_float16 or has_side_outputs)


def run_chunks(prepare: Prepare, run_chunk: RunChunk, captures: Arrays, stacked: Arrays) -> Arrays:
    """The chunks' stacked results. A backward pass computes each chunk again."""
    shared = prepare(captures)
    one_chunk = jax.checkpoint(lambda inputs: run_chunk(shared, *inputs), prevent_cse=False)
    return jax.lax.map(one_chunk, (jnp.arange(len(stacked[0])), stacked))


def run_chunks_with_gradients(
    prepare: Prepare, run_chunk: RunChunk, captures: Arrays, stacked: Arrays
) -> Arrays:
    """As `run_chunks`, for a loop that `has_known_gradient`. Nothing is computed again."""

    def forward(captures: Arrays, stacked: Arrays) -> tuple[Arrays, Any]:
        shared, to_captures = _vjp(prepare, captures)

        def one_chunk(sums: Any, inputs: Any) -> Any:
            index, slices = inputs
            results, pull_back = _vjp(lambda x: run_chunk(x[0], index, x[1]), (shared, slices))
            d_shared, d_slices = pull_back([slices[-1].astype(y.dtype) for y in results])
            return optax.tree.add(sums, d_shared), (results, d_slices)

        zeros = [jnp.zeros_like(x) if _is_float(x) else None for x in shared]
        inputs = jnp.arange(len(stacked[0])), stacked
        d_shared, (results, d_stacked) = jax.lax.scan(one_chunk, zeros, inputs)
        return results, ((to_captures(d_shared), d_stacked), stacked[-1].astype(jnp.float32))

    def backward(saved: Any, cotangents: Arrays) -> Any:
        gradients, token_weights = saved
        squares = jnp.vdot(token_weights, token_weights)
        factor = jnp.vdot(cotangents[0], token_weights) / jnp.where(squares == 0, 1, squares)
        return jax.tree.map(lambda x: (factor * x).astype(x.dtype), gradients)

    function = jax.custom_vjp(lambda *arrays: run_chunks(prepare, run_chunk, *arrays))
    function.defvjp(forward, backward)
    return function(captures, stacked)


class DeviceCopies:
    """The weights of a loop's products, each with a copy for every device that has other tokens.

    Attributes:
        products: The function of each such product. It takes the copies in place of the weight.
    """

    def __init__(self, loop: Loop, sharder: Sharder) -> None:
        self._sharder = sharder
        self._splits: dict[Tensor, Mapping[str, Axes]] = {}
        self.products: dict[Operation, Callable[..., Any]] = {}
        operations = loop.body.operations
        for weight in (op.outputs[0] for op in operations if lowering_rule(op).reads_variable):
            readers = [op for op in operations if weight in op.inputs]
            is_plain = all(lowering_rule(x).contracts and not x.matmul_dtype for x in readers)
            if len(readers) == 1 and is_plain:
                self._add(readers[0], weight)

    def of(self, x: Tensor, array: jax.Array) -> jax.Array:
        """What the loop's body takes for `x`: the copies of a weight, and else its `array`."""
        if x not in self._splits:
            return array
        split = self._splits[x]
        count = self._sharder.layout.ways(split["_copies"])
        return self._sharder.split(jnp.broadcast_to(array, (count, *array.shape)), split)

    def _add(self, product: Operation, weight: Tensor) -> None:
        layout, (y,), multiply = self._sharder.layout, product.outputs, product.function
        splits: list[Any] = [layout.split(x.shape) for x in product.inputs]
        own = _axes_of(layout.split(weight.shape))
        of_tokens = tuple(axis for axis in _axes_of(*splits) if axis not in own)
        if not of_tokens or product in self.products or product.inputs.count(weight) > 1:
            return
        summed = tuple(x for x in _axes_of(*splits) if x not in _axes_of(layout.split(y.shape)))
        place = product.inputs.index(weight)
        splits[place] = self._splits[weight] = {"_copies": of_tokens} | splits[place]

        def on_shard(*shards: jax.Array) -> jax.Array:
            assert multiply
            operands = [x[0] if index == place else x for index, x in enumerate(shards)]
            return jax.lax.psum(multiply(*operands), summed)

        self.products[product] = self._sharder.per_shard(on_shard, splits, [layout.split(y.shape)])


def _axes_of(*splits: Mapping[str, Axes]) -> Axes:
    return tuple(dict.fromkeys(x for split in splits for axes in split.values() for x in axes))


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _vjp(function: Callable[[Any], Arrays], inputs: Any) -> tuple[Arrays, Callable[[Any], Any]]:
    """`jax.vjp`, with None for the gradient of anything that is not a float."""
    outputs, pull_back = jax.vjp(function, inputs)

    def of_floats(cotangents: Any) -> Any:
        pairs = zip(cotangents, outputs, strict=True)
        filled = [np.zeros(y.shape, jax.dtypes.float0) if x is None else x for x, y in pairs]
        return jax.tree.map(lambda x: x if _is_float(x) else None, *pull_back(filled))

    return outputs, of_floats
