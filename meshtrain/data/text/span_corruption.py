"""T5's pretraining objective (Raffel et al., 2020): spans are cut out and named by sentinels.

With 3 tokens of noise in 2 spans, and <0> and <1> for the first two sentinels:

    text      the cat sat on the old red mat today
    noise         ^^^^^^^            ^^^
    inputs    the <0> on the old <1> mat today
    targets   <0> cat sat <1> red

A text's length fixes how many tokens are cut and how many spans they form. Only the spans' places
and lengths are random, so the lengths of `inputs` and `targets` are known beforehand.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from meshtrain.language.errors import UserError

SENTINELS = tuple(f"<extra_id_{index}>" for index in range(100))


@dataclasses.dataclass(frozen=True)
class SpanCorruption:
    """Cuts random spans out of a text.

    Attributes:
        noise_density: The fraction of the tokens to cut.
        mean_span_length: The mean number of tokens in a span.
    """

    noise_density: float
    mean_span_length: float

    def counts(self, length: int) -> tuple[int, int]:
        """How many tokens to cut from a text of at least two, and how many spans they form."""
        # At least one token is cut, and at least one is kept.
        noise_tokens = _clamp(round(length * self.noise_density), 1, length - 1)
        # Kept tokens separate the spans, so they limit their number.
        kept_tokens = length - noise_tokens
        spans = _clamp(round(noise_tokens / self.mean_span_length), 1, kept_tokens)
        return noise_tokens, spans

    @functools.cache  # noqa: B019
    def longest_text(self, inputs_room: int, targets_room: int) -> int:
        """The length up to which every text fits in these many tokens, once it is corrupted."""

        def fits(length: int) -> bool:
            noise_tokens, spans = self.counts(length)
            # Each span puts one sentinel in the inputs, and one in the targets.
            inputs_length = length - noise_tokens + spans
            targets_length = noise_tokens + spans
            return (
                inputs_length <= inputs_room
                and targets_length <= targets_room
                and spans <= len(SENTINELS)
            )

        length = 2
        if not fits(length):
            raise UserError("TASK_FEATURE_LENGTHS leaves no room for a span and its sentinel")
        while fits(length + 1):
            length += 1
        return length

    def corrupt(
        self, ids: Sequence[int], sentinels: Sequence[int], rng: np.random.Generator
    ) -> tuple[list[int], list[int]]:
        """Returns the inputs and the targets for one text. `sentinels` are the sentinels' ids."""
        noise_tokens, spans = self.counts(len(ids))
        # A run of kept tokens comes before each span, and one after the last. The outer two may be
        # empty, so that any token may be cut: each is drawn one longer, and then shortened.
        kept_lengths = _random_partition(len(ids) - noise_tokens + 2, spans + 1, rng)
        kept_lengths[0] -= 1
        kept_lengths[-1] -= 1
        span_lengths = _random_partition(noise_tokens, spans, rng)

        unread = iter(ids)
        inputs: list[int] = []
        targets: list[int] = []
        for sentinel, kept, cut in zip(sentinels, kept_lengths, span_lengths, strict=False):
            inputs += [*itertools.islice(unread, kept), sentinel]
            targets += [sentinel, *itertools.islice(unread, cut)]
        inputs.extend(unread)
        return inputs, targets


def _clamp(value: int, lowest: int, highest: int) -> int:
    return min(max(value, lowest), highest)


def _random_partition(total: int, parts: int, rng: np.random.Generator) -> np.ndarray:
    """`parts` random positive sizes that add up to `total`."""
    boundaries = np.sort(rng.choice(total - 1, parts - 1, replace=False)) + 1
    return np.diff(boundaries, prepend=0, append=total)
