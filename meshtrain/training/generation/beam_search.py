"""Beam search, which ranks its results as transformers does.

Each prompt has `beam_size` live sequences, in as many slots. One step of its search:

1. Continues every live sequence by every token, and keeps the likeliest as candidates.
2. Moves each candidate that stops, if it is among the `beam_size` likeliest, to the finished
   sequences. These are ranked by log-likelihood over length to the power `length_penalty`.
3. Keeps the `beam_size` likeliest candidates that do not stop as the next live sequences.

It ends once its best live sequence, if it stopped now, would beat none of the best finished ones.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from meshtrain.language import UserError
from meshtrain.models import Decoding
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.training.generation.programs import Programs, prefill
from meshtrain.training.generation.samples import Request, Sample, Stops
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays


def beam_search(
    model: LoadedModel,
    programs: Programs,
    variables: Arrays,
    requests: Sequence[Request],
    decoding: Decoding,
    stops: Stops,
) -> Iterator[Sample]:
    """Each request's best sequence, as soon as its search has ended."""
    _check_keeps_its_cache(model, requests)
    size, weights, rows = decoding.beam_size, programs.weights(variables), programs.empty()
    waiting = (_Search(Sample(x, place), decoding, stops) for place, x in enumerate(requests))
    searches: dict[int, _Search] = {}  # By their first slot.
    while True:
        free = [first for first in range(0, programs.slots, size) if first not in searches]
        for first, search in zip(free, waiting, strict=False):
            searches[first] = search
            prefilled = prefill(model, variables, [search.live[0][1].ids])
            rows = programs.insert(rows, prefilled, 0, first)
        if not searches:
            return

        # Enough that a full beam is left even if every sequence is continued by every stop token.
        likeliest = jax.device_get(programs.likeliest(rows.logits, size * (1 + len(stops.ids))))
        sources = np.arange(programs.slots, dtype=np.int32)
        tokens, positions = np.zeros((2, programs.slots), np.int32)
        for first, search in list(searches.items()):
            parents = search.advance(*(x[first : first + len(search.live)] for x in likeliest))
            if not search.live:
                yield searches.pop(first).finished[0][1]
            for slot, (_, sample) in enumerate(search.live, first):
                sources[slot] = first + parents[slot - first]
                tokens[slot], positions[slot] = sample.tokens[-1], sample.length - 1
        rows = programs.step(programs.reorder(rows, sources), weights, tokens, positions)


class _Search:
    """One prompt's.

    Attributes:
        live, finished: Scores and their samples, the best first. None is live once it has ended.
    """

    def __init__(self, start: Sample, decoding: Decoding, stops: Stops) -> None:
        self._decoding, self._stops = decoding, stops
        self.live = [(0.0, start)]
        self.finished: list[tuple[float, Sample]] = []

    def advance(self, log_probs: np.ndarray, tokens: np.ndarray) -> list[int]:
        """Takes each live sequence's likeliest tokens, and returns the next ones' parents."""
        size, count = self._decoding.beam_size, log_probs.shape[1]
        totals = np.array([score for score, _ in self.live], np.float32)[:, None] + log_probs
        length_norm = (len(self.live[0][1].tokens) + 1) ** self._decoding.length_penalty

        live, parents = [], []
        for rank, pair in enumerate(np.argsort(-totals, axis=None, kind="stable")):
            parent, choice = divmod(int(pair), count)
            sample = self.live[parent][1]
            sample = dataclasses.replace(sample, tokens=list(sample.tokens))
            self._stops.append(sample, int(tokens[parent, choice]))
            if not sample.is_done:
                live.append((float(totals[parent, choice]), sample))
                parents.append(parent)
            elif rank < size:
                self.finished.append((float(totals[parent, choice]) / length_norm, sample))
            if len(live) == size:
                break

        self.finished = sorted(self.finished, key=lambda result: -result[0])[:size]
        is_full = len(self.finished) == size
        has_ended = not live or (is_full and live[0][0] / length_norm <= self.finished[-1][0])
        self.live = [] if has_ended else live
        return parents


def _check_keeps_its_cache(model: LoadedModel, requests: Sequence[Request]) -> None:
    assert isinstance(model.definition.model, GenerativeModel)
    for length in model.definition.model.decoder.stale_cache_lengths:
        if any(0 < length - len(x.ids["targets"]) < x.max_tokens for x in requests):
            raise UserError(
                f"beam search cannot take a text past {length - 1} tokens, where this model's "
                "rotary positions change. Lower MAX_DECODE_LENGTH, or set BEAM_SIZE = 1."
            )
