"""The KV cache: the keys and values of earlier tokens, which a decoding step reads."""

from typing import NamedTuple

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor

CACHE_LENGTH = "cache_length"  # The dimension of the prompt's tokens and of all those to come.

# The keys and the values of one attention sublayer, each [batch, key length, kv_heads, d_kv].
# Outside the loop over layers, they also have that loop's dimension.
Entry = tuple[Tensor, Tensor]

# Each attention sublayer's entry, by its variable scope, such as "decoder/layer_0/attention/".
KeysAndValues = dict[str, Entry]


class Cache(NamedTuple):
    """What a decoding step knows of the tokens before it."""

    entries: KeysAndValues
    segments: Tensor  # [batch, cache_length]: 0 for the prompt's padding, and otherwise 1.
    offset: Tensor  # A scalar: the index in `cache_length` of the step's own token.


def write_entry(entry: Entry, new: Entry, index: Tensor) -> Entry:
    """The cached keys and values, with those of one more token written at `index`."""
    (keys, values), (new_keys, new_values) = entry, new
    return (
        mt.update_slice(keys, new_keys, index, CACHE_LENGTH),
        mt.update_slice(values, new_values, index, CACHE_LENGTH),
    )


def stacked_on(entries: KeysAndValues, dim: Dimension) -> KeysAndValues:
    """The entries that were made by the loop over `dim`."""
    return {scope: (k, v) for scope, (k, v) in entries.items() if dim.name in k.shape}
