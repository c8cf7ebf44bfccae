"""Predictions and scores for a list of examples."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from meshtrain.data.files.formats import Example
from meshtrain.data.text import chat
from meshtrain.models.text.generative import EncoderDecoder, GenerativeModel, LanguageModel
from meshtrain.training.inference.batches import Inference
from meshtrain.training.inference.cache_check import check_cached_decoding
from meshtrain.training.run.run import Run
from meshtrain.training.step.interface import Arrays

_LONGEST_REPLY = 512

logger = logging.getLogger(__name__)


class Predictor:
    """Predicts for one list of prompts, as often as asked, with one compilation.

    Args:
        room: How many tokens the model may write, unless `MAX_DECODE_LENGTH` says.

    Attributes:
        new_tokens: The most tokens that it does write, or 0 if it writes no text.
        unfinished: How many outputs of the latest call had not ended by then.
    """

    def __init__(self, run: Run, prompts: Sequence[Example], room: int = 0) -> None:
        self._run, self._prompts = run, prompts
        model, self.new_tokens, self.unfinished = run.model, 0, 0
        if isinstance(model, GenerativeModel):
            model = model.with_room_for(room, max(np.size(x.get("inputs", ())) for x in prompts))
            self.new_tokens = model.decoding.new_tokens
        self.features = model.prompt_features()
        self._inference = Inference(
            run,
            f"predict {self.new_tokens}",
            lambda batch, _: model.predict(batch),
            prompts,
            self.features,
        )

    def __call__(self, variables: Arrays, texts: Iterable[str] | None = None) -> Iterator[Any]:
        """A text, a label or a list of numbers for each prompt.

        `texts` are the prompts as written, for a prediction that repeats them, as BERT's does.
        """
        check_cached_decoding(self._run, variables)
        objective, outputs = self._run.experiment.data.objective, self._inference.rows(variables)
        texts, self.unfinished = texts or itertools.repeat(""), 0
        for text, prompt, output in zip(texts, self._prompts, outputs, strict=False):
            if self.new_tokens:
                self.unfinished += not chat.has_ended(output.tolist(), self._run.corpus.vocabulary)
            if objective:
                yield objective.render(text, prompt, output, self._run.corpus.vocabulary)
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

    def __init__(self, run: Run, examples: Sequence[Example]) -> None:
        self._inference = Inference(
            run, "score", lambda batch, _: run.model.score(batch), examples, run.features
        )

    def __call__(self, variables: Arrays) -> Iterator[float]:
        return map(float, self._inference.rows(variables))


def predictions(
    run: Run, variables: Arrays, rows: Sequence[Example], prompts: Sequence[Example]
) -> Iterator[Any]:
    """The prediction for each of a user's rows. `prompts` are those rows, tokenised."""
    if not rows:
        return
    room = 0  # Plain text has no end, so it is continued only a little.
    if "messages" in rows[0]:
        room = _LONGEST_REPLY
    elif isinstance(run.model, EncoderDecoder):
        room = min(run.model.length("targets").size, _LONGEST_REPLY)
    elif isinstance(run.model, LanguageModel) and run.corpus.vocabulary.chat_templates:
        logger.info(
            "These prompts are plain text, and are continued as they are. To put a question "
            "through the model's chat template, give it as a conversation's `messages`."
        )
    predictor = Predictor(run, prompts, room)
    yield from predictor(variables, (row.get("inputs", "") for row in rows))
    predictor.report_unfinished()
