"""Rotary positions (Su et al., 2021), as a part that a scaled variant can replace."""

import dataclasses

import gin
from pydantic import PositiveFloat

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, UserError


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
        return base ** (-mt.range(pairs, "float32") / pairs.size)

    def __call__(self, x: Tensor, positions: Tensor, default_base: float) -> Tensor:
        """Turns queries or keys, `[batch, length, heads, d_kv]`, by `[batch, length]` positions.

        Entry `i` of a head is paired with entry `i + d_kv / 2`.
        """
        d_kv = x.shape["d_kv"]
        if d_kv.size % 2:
            raise UserError(f"rotary positions turn pairs of entries, so {d_kv} must be even")
        halves, pairs = Dimension("_half", 2), Dimension("_pair", d_kv.size // 2)
        angles = mt.cast(positions, "float32") * self.frequencies(pairs, self.base or default_base)
        cos, sin = mt.cos(angles), mt.sin(angles)  # [batch, length, pairs]
        # Each half is [batch, length, heads, pairs].
        first, second = mt.unstack(mt.replace_dimensions(x, d_kv, [halves, pairs]), halves)
        turned = [first * cos - second * sin, second * cos + first * sin]
        stacked = mt.stack([mt.cast(half, x.dtype) for half in turned], halves.name, axis=-2)
        return mt.transpose(mt.replace_dimensions(stacked, [halves, pairs], d_kv), x.shape)
