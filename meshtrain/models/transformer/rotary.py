"""Rotary positions (Su et al., 2021), and the ways to stretch them over longer sequences.

Each way slows some frequencies by a `factor`. They differ in which:

    turns in the original length     many (near tokens)      some        less than one (far tokens)
    LinearRotary                     slowed                  slowed      slowed
    Llama3Rotary, YarnRotary         as they were            blended     slowed
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated

import gin
from pydantic import Field, PositiveFloat, PositiveInt

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, UserError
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
        fraction: The share of a head, from its start, that turns. The rest has no positions.
        interleaved: Neighbouring entries are a pair, as in DeepSeek, and not those of two halves.
    """

    base: PositiveFloat | None = None
    _: dataclasses.KW_ONLY
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    interleaved: bool = False

    @property
    def gain(self) -> float:
        """What queries and keys are multiplied by as they turn."""
        return 1.0

    @property
    def stale_lengths(self) -> set[int]:
        """The lengths at which a text's earlier tokens get other angles, which voids its cache."""
        return set()

    def frequencies(self, pairs: Dimension, base: float) -> Tensor:
        """The radians by which each pair turns from one position to the next: float32 `[pairs]`."""
        return rotary_frequencies(pairs, base)

    def __call__(self, x: Tensor, positions: Tensor, default_base: float) -> Tensor:
        """Turns queries or keys, `[batch, length, heads, d_kv]`, by `[batch, length]` positions."""
        base = self.base or default_base
        return self._turned(x, positions, lambda pairs: self.frequencies(pairs, base))

    def _turned(
        self, x: Tensor, positions: Tensor, frequencies: Callable[[Dimension], Tensor]
    ) -> Tensor:
        whole = x.shape["d_kv"].size
        size = int(whole * self.fraction)
        parts = mt.split(x, "d_kv", [size, whole - size]) if size < whole else [x]
        turned = rotate_pairs(parts[0], positions, "d_kv", frequencies, self.gain, self.interleaved)
        return mt.concat([turned, *parts[1:]], "d_kv")


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearRotary(Rotary):
    """Position interpolation (Chen et al., 2023): every frequency is divided by `factor`.

    Args:
        factor: How many times longer the sequences are than those it was trained on.
    """

    factor: PositiveFloat

    def frequencies(self, pairs: Dimension, base: float) -> Tensor:
        return super().frequencies(pairs, base) / self.factor


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3Rotary(Rotary):
    """Llama 3.1's scaling. The defaults are that model's.

    Args:
        factor: What the low frequencies are divided by.
        original_length: The sequence length that the model was first trained on.
        low_frequency_turns: A pair that turns less often in that length is slowed in full.
        high_frequency_turns: One that turns more often is left as it is.
    """

    factor: PositiveFloat = 8.0
    original_length: PositiveInt = 8192
    low_frequency_turns: PositiveFloat = 1.0
    high_frequency_turns: PositiveFloat = 4.0

    def __post_init__(self) -> None:
        if self.low_frequency_turns >= self.high_frequency_turns:
            raise UserError("Llama3Rotary.high_frequency_turns must be above low_frequency_turns")

    def frequencies(self, pairs: Dimension, base: float) -> Tensor:
        unscaled = super().frequencies(pairs, base)
        turns = unscaled * (self.original_length / (2 * math.pi))
        slowness = _ramp(turns, self.high_frequency_turns, self.low_frequency_turns)
        return _slowed(unscaled, slowness, self.factor)


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class YarnRotary(Rotary):
    """YaRN (Peng et al., 2023), which also sharpens attention.

    Args:
        factor: What the low frequencies are divided by.
        original_length: The sequence length that the model was first trained on.
        beta_fast: A pair that turns more often in that length is left as it is.
        beta_slow: One that turns less often is slowed in full.
        attention_factor: Multiplies queries and keys. By default it is `1 + 0.1 ln(factor)`.
        truncate: Rounds the blend's first and last pair outwards, to whole pairs.
    """

    factor: PositiveFloat
    original_length: PositiveInt
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    truncate: bool = True

    @property
    def gain(self) -> float:
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))

    def frequencies(self, pairs: Dimension, base: float) -> Tensor:
        def pair_with(turns: float) -> float:
            return pairs.size * math.log(self.original_length / (2 * math.pi * turns), base)

        first, last = pair_with(self.beta_fast), pair_with(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs.size - 1)  # As in the paper's code.
        slowness = _ramp(mt.range(pairs, "float32"), first, last + 1e-3 * (first == last))
        return _slowed(super().frequencies(pairs, base), slowness, self.factor)


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class ProportionalRotary(LinearRotary):
    """Only the fastest pairs turn, at the frequencies that they have in a whole head (Gemma 4).

    Args:
        share: The share of the pairs that turn.
        factor: What their frequencies are divided by.
    """

    share: Annotated[float, Field(gt=0, le=1)] = 0.25
    factor: PositiveFloat = 1.0

    def frequencies(self, pairs: Dimension, base: float) -> Tensor:
        turns = mt.range(pairs) < int(self.share * pairs.size)
        return mt.where(turns, super().frequencies(pairs, base), 0)


@gin.register
@dataclasses.dataclass(frozen=True, kw_only=True)
class LongRotary(Rotary):
    """LongRoPE (Ding et al., 2024), as in Phi-3. A document's length picks one list of factors.

    Args:
        short_factors: What each pair's frequency is divided by, up to `original_length` tokens.
        long_factors: The same, for every token of a longer document.
        original_length: The sequence length that the model was first trained on.
        attention_factor: Multiplies queries and keys.
    """

    short_factors: Sequence[PositiveFloat]
    long_factors: Sequence[PositiveFloat]
    original_length: PositiveInt
    attention_factor: PositiveFloat = 1.0

    @property
    def gain(self) -> float:
        return self.attention_factor

    @property
    def stale_lengths(self) -> set[int]:
        return {self.original_length + 1}

    def __call__(self, x: Tensor, positions: Tensor, default_base: float) -> Tensor:
        # A document is long if the token that would have this position has it.
        first_long, length = self.original_length, positions.shape[-1]
        place = mt.transpose(mt.range(length) + (first_long - positions), positions.shape)
        is_long = mt.equal(mt.gather(positions, place, length), first_long)
        is_long |= positions >= first_long

        def frequencies(pairs: Dimension) -> Tensor:
            if {len(self.short_factors), len(self.long_factors)} != {pairs.size}:
                raise UserError(f"LongRotary needs a factor for each of {pairs.size} pairs")
            short, long = (
                mt.constant(list(factors), pairs, "float32")
                for factors in (self.short_factors, self.long_factors)
            )
            unscaled = self.frequencies(pairs, self.base or default_base)
            return unscaled / mt.where(is_long, long, short)

        return self._turned(x, positions, frequencies)


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    """0 where `x` is at `start`, 1 where it is at `end`, and level beyond both."""
    return mt.minimum(mt.maximum((x - start) / (end - start), 0), 1)


def _slowed(frequencies: Tensor, slowness: Tensor, factor: float) -> Tensor:
    """Each frequency as it is at a `slowness` of 0, and divided by `factor` at 1."""
    return frequencies * (1 - slowness + slowness / factor)
