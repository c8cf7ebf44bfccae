"""Continuous batching: each slot of the batch goes to the next prompt as soon as it is free.

    step      0  1  2  3  4  5  6
    slot 0    a  a  c  c  c  c  .        a to d are samples, in the order of their prompts
    slot 1    b  b  b  b  d  d  .

Each round fills the free slots, chooses a token for every slot, and starts the step that reads
those tokens. Only then does the host look at them, so the devices do not wait for it. The samples
of one prompt are copies of one prefill. Every host sees the same tokens, and so keeps one schedule.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from meshtrain.language.shapes import round_up
from meshtrain.models import Decoding
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.training.generation.beam_search import beam_search
from meshtrain.training.generation.programs import Programs, Rows, prefill
from meshtrain.training.generation.samples import Request, Sample, Stops
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays


class Engine:
    """Writes texts with a `GenerativeModel`. The model keeps what has been compiled.

    Args:
        slots: The most texts at a time. By default, the model's batch size.
    """

    def __init__(self, model: LoadedModel, decoding: Decoding, slots: int | None = None) -> None:
        assert isinstance(model.definition.model, GenerativeModel)
        self._model, self._decoding, self._slots = model, decoding, slots or model.batch_size
        self.stops = Stops(model.encoder.tokenizer)
        self._stale_lengths = model.definition.model.decoder.stale_cache_lengths

    def generate(
        self, variables: Arrays, requests: Sequence[Request], call: int = 0, first: int = 0
    ) -> Iterator[list[Sample]]:
        """Each request's samples, in order. They depend on the seed, `call` and their place.

        Args:
            first: The place of the first request, if these are a part of the call's.
        """
        done: dict[int, list[Sample]] = collections.defaultdict(list)
        place = 0
        for sample in self.stream(variables, requests, call, first):
            if sample.is_done:
                done[sample.place].append(sample)
            while len(done[place]) == self._decoding.num_samples:
                yield sorted(done.pop(place), key=lambda sample: sample.number)
                place += 1

    def stream(
        self, variables: Arrays, requests: Sequence[Request], call: int, first: int = 0
    ) -> Iterator[Sample]:
        """A sample each time that it has grown. Beam search gives only finished ones."""
        if not requests:
            return
        model, decoding = self._model, self._decoding
        programs = self._programs(requests)
        if decoding.beam_size > 1:
            yield from beam_search(model, programs, variables, requests, decoding, self.stops)
            return

        weights, rows = programs.weights(variables), programs.empty()
        waiting = self._prefilled(variables, requests)
        slots: list[Sample | None] = [None] * programs.slots
        while True:
            for slot, sample in enumerate(slots):
                if sample is None or sample.is_done:
                    slots[slot], *source = next(waiting, (None,))
                elif sample.length in self._stale_lengths and sample.tokens:
                    source = [prefill(model, variables, [sample.ids]), 0]
                else:
                    continue
                if source:
                    rows = programs.insert(rows, *source, slot)
            if not any(slots):
                return

            counters = [
                (model.seed, call, first + x.place, x.number, len(x.tokens)) if x else (0,) * 5
                for x in slots
            ]
            settings = float(decoding.temperature), float(decoding.top_p or 1), decoding.top_k
            tokens = programs.sample(rows.logits, np.array(counters, np.uint32), *settings)
            positions = np.array([x.length if x else 0 for x in slots], np.int32)
            rows = programs.step(rows, weights, tokens, positions)
            for sample, token in zip(slots, np.asarray(tokens).tolist(), strict=True):
                if sample:
                    self.stops.append(sample, token)
                    yield sample

    def _prefilled(
        self, variables: Arrays, requests: Sequence[Request]
    ) -> Iterator[tuple[Sample, Rows, int]]:
        """Each new sample, with the prefill that has its prompt and its row there."""
        numbered = enumerate(requests)
        while group := list(itertools.islice(numbered, self._model.row_multiple)):
            prefilled = prefill(self._model, variables, [request.ids for _, request in group])
            for row, (place, request) in enumerate(group):
                for number in range(self._decoding.num_samples):
                    yield Sample(request, place, number), prefilled, row

    def _programs(self, requests: Sequence[Request]) -> Programs:
        lengths: dict[str, int] = {}
        for request in requests:
            for name, ids in request.ids.items():
                size = len(ids) + (request.max_tokens - 1 if name == "targets" else 0)
                lengths[name] = max(lengths.get(name, 0), size)
        texts = len(requests) * self._decoding.num_samples
        slots = min(self._slots, 1 << (texts - 1).bit_length())
        slots = round_up(slots, self._model.row_multiple) * self._decoding.beam_size
        return Programs.of(self._model, slots, lengths)
