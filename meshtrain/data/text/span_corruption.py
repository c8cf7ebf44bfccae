"""T5's pretraining objective (Raffel et al., 2020): spans are cut out and named by sentinels."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from meshtrain.language.errors import UserError

SENTINELS = tuple(f"<extra_id_{index}>" for index in range(100))


@dataclasses.dataclass(frozen=True)
class SpanCorruption:
    noise_density: float
    mean_span_length: float

    def counts(self, length: int) -> tuple[int, int]:
        """The tokens to cut from a text of at least two, and the spans that they form."""
        noise = min(max(round(length * self.noise_density), 1), length - 1)
        return noise, min(max(round(noise / self.mean_span_length), 1), length - noise)

    @functools.cache  # noqa: B019
    def longest_text(self, inputs_room: int, targets_room: int) -> int:
        """The length up to which every text fits, with a sentinel for each span."""

        def fits(length: int) -> bool:
            noise, spans = self.counts(length)
            inputs, targets = length - noise + spans, noise + spans
            return inputs <= inputs_room and targets <= targets_room and spans <= len(SENTINELS)

        if not fits(2):
            raise UserError("TASK_FEATURE_LENGTHS leaves no room for a span and its sentinel")
        return next(length for length in itertools.count(2) if not fits(length + 1))

    def corrupt(
        self, ids: Sequence[int], sentinels: Sequence[int], rng: np.random.Generator
    ) -> tuple[list[int], list[int]]:
        """The text with a sentinel in place of each span, and each sentinel with its span."""
        noise, spans = self.counts(len(ids))
        # One more run of kept tokens than spans. The outer two may be empty, so that any token
        # may be cut.
        kept = _partition(len(ids) - noise + 2, spans + 1, rng)
        kept[[0, -1]] -= 1
        rest, inputs, targets = iter(ids), list[int](), list[int]()
        for sentinel, before, cut in zip(
            sentinels, kept, _partition(noise, spans, rng), strict=False
        ):
            inputs += [*itertools.islice(rest, before), sentinel]
            targets += [sentinel, *itertools.islice(rest, cut)]
        return [*inputs, *rest], targets


def _partition(total: int, parts: int, rng: np.random.Generator) -> np.ndarray:
    """Random positive sizes that add up to `total`."""
    cuts = np.sort(rng.choice(total - 1, parts - 1, replace=False)) + 1
    return np.diff(cuts, prepend=0, append=total)
