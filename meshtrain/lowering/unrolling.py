"""Stacks of layers that are compiled layer by layer: which ones, and how they recompute.

A loop keeps what its backward pass reads in arrays with a slot for each layer. XLA fills those with
zeros, copies each value in, and later copies it out, as it does each layer's weights. Nor can it
start a layer's all-gather during the layer before, or finish a gradient's sum during the next.
Unrolled layers have none of these costs, but each has to be compiled.

A GPU's training step is unrolled, which about doubles the time to compile 32 layers. A CPU has no
collectives to hide, and unrolls where the copies cost more than the compiler does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.language.graph import Tensor
from meshtrain.language.operations.control import Loop
from meshtrain.language.operations.experts.slots import LaterRounds
from meshtrain.lowering.kernels.heavy import Target
from meshtrain.lowering.rules import lowering_rule, unpacks_weights

_MOST_LAYERS_ALWAYS_UNROLLED = 4
_MOST_LAYERS_UNROLLED = 32
# From here up, a few hundred steps without the copies repay the compilation of a layer.
_FEWEST_FLOPS_A_LAYER = 5e8


def unrolls(
    loop: Loop, layers: int, target: Target, in_training_step: bool, remat: str, offloads: bool
) -> bool:
    """Whether to unroll so many passes of a `repeat`. A `scan` is never unrolled."""
    if loop.body.stack is None:
        return False
    if target.unroll is not None:
        return target.unroll
    if unpacks_weights(loop):
        return False  # Or XLA would unpack every layer's weights at the start.
    if target.platform != "cpu":
        # Only a loop keeps XLA from holding many layers' offloaded activations at once.
        return target.platform == "gpu" and in_training_step and not offloads
    if layers <= _MOST_LAYERS_ALWAYS_UNROLLED:
        return True
    # Unrolled, a copy of all the weights lasts until the backward pass. Where they are frozen, no
    # gradients take its place, and the loop has far less to copy.
    if any(map(_is_frozen, loop.inputs)):
        return False
    is_heavy = sum(op.flops for op in loop.body.operations) >= _FEWEST_FLOPS_A_LAYER
    saves_everything = in_training_step and remat == "none"
    return saves_everything and is_heavy and layers <= _MOST_LAYERS_UNROLLED


def checkpointed_layers(
    loop: Loop,
    one_pass: Callable[[Any, Any], Any],
    checkpoint: Callable[..., Any],
    state: Any,
    indices: jax.Array,
    stacked: Sequence[jax.Array],
) -> Any:
    """`lax.scan(one_pass, state, (indices, stacked))`, unrolled, with each pass under `checkpoint`.

    The backward pass holds each layer's slices, which are copies once the loop is unrolled. So a
    frozen weight is sliced inside its layer, and any other is cast before it is sliced.

    Barriers set the pace, or XLA would put off every gradient's sum to the end of the step:

    - A layer's weights are tied to the input of the layer before. So their all-gather starts no
      sooner than that layer, and their gradient is summed by the end of its backward pass.
    - `jax.checkpoint` has one before each backward pass, so that XLA does not merge what is
      recomputed with the forward pass. The weights have their own instead, which waits for no
      gradient. So their second all-gather, too, can run during the pass before.
    """
    inputs, parameters = loop.inputs[loop.carried :], range(len(stacked))
    frozen = {i: stacked[i] for i in parameters if _is_frozen(inputs[i])}
    layers = {
        i: jnp.unstack(_as_read(loop, inputs[i], stacked[i])) for i in parameters if i not in frozen
    }
    # Vectors are never gathered, and XLA sums their gradients together at the end.
    vectors = {i for i in layers if (x := inputs[i].variable) and x.is_stack_of_vectors}

    def weights_of(place: int) -> Any:
        return jnp.int32(place), {i: layers[i][place] for i in layers if i not in vectors}

    @functools.partial(checkpoint, prevent_cse=(True, True, False, False))
    def layer(state: Any, index: jax.Array, weights: Any, own_vectors: Any) -> Any:
        place, slices = jax.lax.optimization_barrier(weights)
        slices |= own_vectors | {i: stack[place] for i, stack in frozen.items()}
        return one_pass(state, (index, [slices[i] for i in parameters]))

    outputs, upcoming = [], weights_of(0)
    for place in range(len(indices)):
        weights, own_vectors = upcoming, {i: layers[i][place] for i in vectors}
        if place + 1 < len(indices):
            state, upcoming = jax.lax.optimization_barrier((state, weights_of(place + 1)))
        state, of_layer = layer(state, indices[place], weights, own_vectors)
        outputs.append(of_layer)
    return state, [jnp.stack(each) for each in zip(*outputs, strict=True)]


def _is_frozen(x: Tensor) -> bool:
    return bool(x.variable and x.variable.is_frozen)


def _as_read(loop: Loop, stack: Tensor, array: jax.Array) -> jax.Array:
    """A stack of weights in its activation dtype, unless some use of it needs the stored one."""
    layer = loop.body.slices.get(stack)
    users = [
        op for op in loop.body.walk() if layer in op.inputs and not isinstance(op, LaterRounds)
    ]
    if users and all(lowering_rule(op).reads_variable for op in users):
        return array.astype(users[0].outputs[0].dtype)
    return array
