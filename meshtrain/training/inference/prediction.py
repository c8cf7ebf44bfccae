"""Predictions and scores for a list of examples."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from meshtrain.data.text import chat
from meshtrain.data.text.documents import Conversation, Example, Pair, Record
from meshtrain.data.text.objectives import Continuation, TextToText
from meshtrain.models import Decoding
from meshtrain.training.inference.batches import Inference
from meshtrain.training.inference.cache_check import check_cached_decoding
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays

_LONGEST_REPLY = 512

logger = logging.getLogger(__name__)


@runtime_checkable
class Generates(Protocol):
    """A model whose `predict` writes until it stops, or until it has no room."""

    @property
    def decoding(self) -> Decoding: ...

    def with_room_for(self, tokens: int, longest_prompt: int) -> Self: ...


class Predictor:
    """Predicts for one list of prompts, as often as asked, with one compilation.

    Args:
        room: How many tokens the model may write, unless `MAX_DECODE_LENGTH` says.

    Attributes:
        new_tokens: The most tokens that it does write, or 0 if it writes no text.
        unfinished: How many outputs of the latest call had not ended by then.
    """

    def __init__(self, loaded: LoadedModel, prompts: Sequence[Example], room: int = 0) -> None:
        self._model, self._prompts = loaded, prompts
        model, self.new_tokens, self.unfinished = loaded.definition.model, 0, 0
        if isinstance(model, Generates):
            model = model.with_room_for(room, max(np.size(x.get("inputs", ())) for x in prompts))
            self.new_tokens = model.decoding.new_tokens
        self.features = model.prompt_features()
        self._inference = Inference(
            loaded,
            f"predict {self.new_tokens}",
            lambda batch, _: model.predict(batch),
            prompts,
            self.features,
        )

    def __call__(self, variables: Arrays, texts: Iterable[str] | None = None) -> Iterator[Any]:
        """A text, a label or a list of numbers for each prompt.

        `texts` are the prompts as written, for a prediction that repeats them, as BERT's does.
        """
        check_cached_decoding(self._model, variables)
        encoder, outputs = self._model.encoder, self._inference.rows(variables)
        texts, self.unfinished = texts or itertools.repeat(""), 0
        for text, prompt, output in zip(texts, self._prompts, outputs, strict=False):
            if self.new_tokens:
                self.unfinished += not chat.has_ended(output.tolist(), encoder.tokenizer)
            if encoder.objective:
                yield encoder.objective.render(text, prompt, output, encoder.tokenizer)
            else:
                yield output.tolist()

    def report_unfinished(self) -> None:
        if self.unfinished:
            logger.warning(
                f"{self.unfinished:,} of {len(self._prompts):,} outputs had not ended after "
                f"{self.new_tokens} tokens, and are cut there. MAX_DECODE_LENGTH sets that limit.",
            )


class Scorer:
    """Gives the log-likelihood of each example's targets, with one compilation."""

    def __init__(self, loaded: LoadedModel, examples: Sequence[Example]) -> None:
        model = loaded.definition.model
        self._inference = Inference(
            loaded, "score", lambda batch, _: model.score(batch), examples, model.features()
        )

    def __call__(self, variables: Arrays) -> Iterator[float]:
        return map(float, self._inference.rows(variables))


def predictions(
    model: LoadedModel, variables: Arrays, records: Sequence[Record], prompts: Sequence[Example]
) -> Iterator[Any]:
    """The prediction for each of a user's rows. `prompts` are those `records`, tokenised."""
    if not records:
        return
    encoder, room = model.encoder, 0  # Plain text has no end, so it is continued only a little.
    if isinstance(records[0], Conversation):
        room = _LONGEST_REPLY
    elif isinstance(encoder.objective, TextToText):
        room = min(encoder.lengths.get("targets", 0), _LONGEST_REPLY)
    elif isinstance(encoder.objective, Continuation) and encoder.tokenizer.chat_templates:
        logger.info(
            "These prompts are plain text, and are continued as they are. To put a question "
            "through the model's chat template, give it as a conversation's `messages`."
        )
    predictor = Predictor(model, prompts, room)
    yield from predictor(variables, (x.inputs if isinstance(x, Pair) else "" for x in records))
    predictor.report_unfinished()
