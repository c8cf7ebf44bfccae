"""Predictions for a list of examples."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from meshtrain.data.rows.trimming import trimmed
from meshtrain.data.text.documents import Conversation, Example, Pair, Record
from meshtrain.data.text.objectives import Continuation, TextToText
from meshtrain.language.features import token_features
from meshtrain.models.text.generative import GenerativeModel
from meshtrain.training.generation.cache_check import check_cached_decoding
from meshtrain.training.generation.engine import Engine
from meshtrain.training.generation.samples import Request, Sample, before_any
from meshtrain.training.inference.batches import Inference
from meshtrain.training.inference.progress import with_progress
from meshtrain.training.inference.scoring import is_own_method
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays

LONGEST_REPLY = 512

logger = logging.getLogger(__name__)


class Predictor:
    """Predicts for one list of prompts, as often as asked. A `GenerativeModel` uses the engine.

    Args:
        room: How many tokens the model may write, unless `MAX_DECODE_LENGTH` says.
        decoding: Fields of the model's `Decoding` to replace.

    Attributes:
        new_tokens: The most tokens written after the longest prompt, or 0 with no engine.
        unfinished: How many texts of the latest call had not ended by then.
    """

    def __init__(
        self, loaded: LoadedModel, prompts: Sequence[Example], room: int = 0, **decoding: Any
    ) -> None:
        self._loaded, self._prompts = loaded, prompts
        model, self.new_tokens, self.unfinished = loaded.definition.model, 0, 0
        if is_own_method(model, "predict"):
            self.features = model.prompt_features()
            self._inference = Inference(
                loaded, "predict", lambda batch, _: model.predict(batch), prompts, self.features
            )
            return
        assert isinstance(model, GenerativeModel)
        model = dataclasses.replace(model, decoding=dataclasses.replace(model.decoding, **decoding))
        self._with_room_after = functools.cache(functools.partial(model.with_room_for, room))
        self._model = self._with_room_after(max(map(_length, prompts)))
        self.decoding = self._model.decoding
        self.features, self.new_tokens = self._model.prompt_features(), self.decoding.new_tokens

    def __call__(
        self, variables: Arrays, texts: Iterable[str] | None = None, call: int = 0
    ) -> Iterator[Any]:
        """A text, a list of texts, a label or a list of numbers for each prompt.

        Args:
            texts: The prompts as written, for a prediction that repeats them, as BERT's does.
            call: Samples differ from one number to another.
        """
        if not self.new_tokens:
            outputs = self._inference.rows(variables)
            return map(self._rendered, texts or itertools.repeat(""), self._prompts, outputs)
        texts_of = (list(map(self.text_of, x)) for x in self.samples(variables, call))
        return (x if len(x) > 1 else x[0] for x in texts_of)

    def samples(
        self, variables: Arrays, call: int, slots: int | None = None
    ) -> Iterator[list[Sample]]:
        """What the engine writes for each prompt."""
        check_cached_decoding(self._loaded, variables)
        engine, self.unfinished = Engine(self._loaded, self.decoding, slots), 0
        for samples in engine.generate(variables, _Requests(self), call):
            self.unfinished += sum(not sample.has_stopped for sample in samples)
            yield samples

    def stream(self, variables: Arrays, call: int) -> Iterator[Sample]:
        """A sample each time that it has grown."""
        check_cached_decoding(self._loaded, variables)
        return Engine(self._loaded, self.decoding).stream(variables, _Requests(self), call)

    def text_of(self, sample: Sample) -> Any:
        text = self._rendered("", self._prompts[sample.place], np.array(sample.tokens))
        return before_any(text, self.decoding.stop_strings) if isinstance(text, str) else text

    def report_unfinished(self) -> None:
        if self.unfinished:
            total = len(self._prompts) * self.decoding.num_samples
            logger.warning(
                f"{self.unfinished:,} of {total:,} outputs had not ended after "
                f"{self.new_tokens} tokens, and are cut there. MAX_DECODE_LENGTH sets that limit.",
            )

    def _rendered(self, text: str, prompt: Example, output: np.ndarray) -> Any:
        encoder = self._loaded.encoder
        if not encoder.objective:
            return output.tolist()
        return encoder.objective.render(text, prompt, output, encoder.tokenizer)

    def _request(self, place: int) -> Request:
        prompt, token_ids = self._prompts[place], self._loaded.encoder.token_ids
        fitted = {
            name: trimmed({name: (), **prompt}, name, feature, token_ids).ids.tolist()
            for name, feature in token_features(self.features).items()
        }
        most = self._with_room_after(_length(prompt)).decoding.new_tokens
        return Request(self._model.prefill_ids(fitted), most, self.decoding.stop_strings)


def _length(prompt: Example) -> int:
    return np.size(prompt.get("inputs", ()))


class _Requests(Sequence[Request]):
    """A predictor's, each made as it is needed, since a long file's prompts lie on disk."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def __len__(self) -> int:
        return len(self._predictor._prompts)

    def __getitem__(self, place: Any) -> Any:
        return self._predictor._request(range(len(self))[place])


def predictions(
    model: LoadedModel,
    variables: Arrays,
    records: Sequence[Record],
    prompts: Sequence[Example],
    call: int = 0,
) -> Iterator[Any]:
    """The prediction for each of a user's rows. `prompts` are those `records`, tokenised."""
    if not records:
        return
    encoder, room = model.encoder, 0  # Plain text has no end, so it is continued only a little.
    if isinstance(records[0], Conversation):
        room = LONGEST_REPLY
    elif isinstance(encoder.objective, TextToText):
        room = min(encoder.lengths.get("targets", 0), LONGEST_REPLY)
    elif isinstance(encoder.objective, Continuation) and encoder.tokenizer.chat_templates:
        logger.info(
            "These prompts are plain text, and are continued as they are. To put a question "
            "through the model's chat template, give it as a conversation's `messages`."
        )
    predictor = Predictor(model, prompts, room)
    texts = (x.inputs if isinstance(x, Pair) else "" for x in records)
    yield from with_progress(predictor(variables, texts, call), len(records), "predictions")
    predictor.report_unfinished()
