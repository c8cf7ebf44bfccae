"""What greedy decoding, sampling and beam search share: a model that takes one step at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from meshtrain import language as mt
from meshtrain.language import Tensor

IMPOSSIBLE = -1e30  # A log-probability that never wins. It is finite, so that it makes no NaN.


class Decoder(NamedTuple):
    """A model, as far as decoding needs it.

    Args:
        step: `step(token, count, state)` returns the next token's `[batch, vocab]` logits and the
            next state. `token` is each row's latest, and `count` is the number chosen so far. In
            beam search, the token, the state and the logits also have the dimension `beam`.
        first: `[batch]`, the token that the first step reads.
        state: The first step's state, such as a KV cache. Each tensor in it has `batch`.
        stops: The tokens that end a row.
    """

    step: Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]
    first: Tensor
    state: Any
    stops: tuple[int, ...]

    def is_stop(self, token: Tensor) -> Tensor:
        """Whether each entry of `token` ends its row."""
        found = token < 0  # All false, in case there are no stop tokens.
        for stop in self.stops:
            found |= mt.equal(token, stop)
        return found


def write_token(tokens: Tensor, token: Tensor, index: Tensor) -> Tensor:
    """`tokens`, `[..., new_length]`, with `token` in place `index` of each row."""
    at_index = mt.equal(mt.range(tokens.shape["new_length"]), index)
    return mt.transpose(mt.where(at_index, token, tokens), tokens.shape)
