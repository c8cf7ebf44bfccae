"""The KV cache: the keys and values of earlier tokens, which a decoding step reads.

A layer with no window has a slot for every token. A layer with a window has only that many, and
uses them as a ring: token `i` takes slot `i % slots`. With a window of 3:

    the step's token      4         5         6
    token in each slot    3 4 2     3 4 5     6 4 5

Each row has its own position. So the filled slots are always its first, and a step sees them all.
"""

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.models.transformer.layer import StackInputs

CACHE_LENGTH = "cache_length"  # The dimension of a layer's slots.


def in_slots(x: Tensor, window: int | None, inputs: StackInputs) -> Tensor:
    """The cache of a prompt's keys or values, which lie along `inputs.key_length`."""
    length = inputs.key_length
    if window is None or window >= length.size:
        return mt.rename_dimension(x, length, CACHE_LENGTH)
    slots = Dimension(CACHE_LENGTH, window)
    token = inputs.last_position - distances(slots, inputs)  # It is negative if there is none.
    return mt.gather(x, token, length, output_shape=x.shape.replace(length, slots))


def written(cache: Tensor, new: Tensor, inputs: StackInputs) -> Tensor:
    """The cache, with the entry of the step's token in its slot."""
    new = mt.rename_dimension(new, inputs.tokens.length, CACHE_LENGTH)
    slot = inputs.last_position % cache.shape[CACHE_LENGTH].size
    return mt.update_slice(cache, new, slot, CACHE_LENGTH)


def distances(slots: Dimension, inputs: StackInputs) -> Tensor:
    """`[batch, cache_length]`: how far the token in each slot lies before the last one."""
    return (inputs.last_position - mt.range(slots)) % slots.size
