"""Rotary positions (Su et al., 2021), as a part that a scaled variant can replace."""

import dataclasses

import gin
from pydantic import PositiveFloat

from meshtrain.language import Dimension, Tensor
from meshtrain.layers.positions import rotary_frequencies, rotate_pairs


@gin.register
@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns each pair of a head's entries by an angle: the token's position times a frequency.

    A scaled variant overrides `frequencies`:

        class Slower(Rotary):
            def frequencies(self, pairs, base):
                return super().frequencies(pairs, base) / 4

    Args:
        base: The frequencies fall from 1 to about one over this. By default it is the
            Transformer's `rotary_base`.
    """

    base: PositiveFloat | None = None

    def frequencies(self, pairs: Dimension, base: float) -> Tensor:
        """The radians by which each pair turns from one position to the next: float32 `[pairs]`."""
        return rotary_frequencies(pairs, base)

    def __call__(self, x: Tensor, positions: Tensor, default_base: float) -> Tensor:
        """Turns queries or keys, `[batch, length, heads, d_kv]`, by `[batch, length]` positions.

        Entry `i` of a head is paired with entry `i + d_kv / 2`.
        """
        base = self.base or default_base
        return rotate_pairs(x, positions, "d_kv", lambda pairs: self.frequencies(pairs, base))
