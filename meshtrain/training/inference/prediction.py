"""Predictions and scores for a list of examples."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from meshtrain.data.files.formats import Example
from meshtrain.training.inference.batches import Inference
from meshtrain.training.run.run import Run
from meshtrain.training.step.interface import Arrays


class Predictor:
    """Predicts for one list of prompts, as often as asked, with one compilation."""

    def __init__(self, run: Run, prompts: Sequence[Example]) -> None:
        self._run, self._prompts = run, prompts
        features = run.model.prompt_features()
        self._inference = Inference(
            run, lambda batch, _: run.model.predict(batch), prompts, features
        )

    def __call__(self, variables: Arrays, texts: Iterable[str] | None = None) -> Iterator[Any]:
        """A text, a label or a list of numbers for each prompt.

        `texts` are the prompts as written, for a prediction that repeats them, as BERT's does.
        """
        objective, outputs = self._run.experiment.data.objective, self._inference.rows(variables)
        texts = texts or itertools.repeat("")
        for text, prompt, output in zip(texts, self._prompts, outputs, strict=False):
            if objective:
                yield objective.render(text, prompt, output, self._run.corpus.vocabulary)
            else:
                yield output.tolist()


class Scorer:
    """Gives the log-likelihood of each example's targets, with one compilation."""

    def __init__(self, run: Run, examples: Sequence[Example]) -> None:
        self._inference = Inference(
            run, lambda batch, _: run.model.score(batch), examples, run.features
        )

    def __call__(self, variables: Arrays) -> Iterator[float]:
        return map(float, self._inference.rows(variables))
