"""A seqio task's own postprocessor and metrics, applied to a model's predictions and scores."""

import logging
import numbers
from typing import Any

import numpy as np

from meshtrain.data.eval_sets import EvalSet
from meshtrain.data.rows.packing import is_truncated
from meshtrain.training.inference.prediction import Predictor
from meshtrain.training.inference.scoring import Scorer
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays

logger = logging.getLogger(__name__)


class TaskMetrics:
    """Computes one evaluation set's metrics, such as BLEU, as often as asked."""

    def __init__(self, model: LoadedModel, eval_set: EvalSet) -> None:
        self._model, self._set = model, eval_set
        self._predictor = self._make_predictor() if eval_set.predict_metrics else None
        self._scorer = Scorer(model, eval_set.examples) if eval_set.score_metrics else None

    def __call__(self, variables: Arrays) -> dict[str, float]:
        if not (self._predictor or self._scorer):
            return {}
        postprocess, originals = self._set.postprocess, self._set.originals
        targets = [
            postprocess(answer, example=example, is_target=True)
            for answer, example in zip(
                self._set.answers(self._model.encoder), originals, strict=True
            )
        ]
        results: dict[str, Any] = {}
        if self._predictor:
            predictions = [
                postprocess(output, example=example, is_target=False)
                for output, example in zip(self._predictor(variables), originals, strict=True)
            ]
            self._predictor.report_unfinished()
            for metric in self._set.predict_metrics:
                results |= metric(targets, predictions)
        if self._scorer:
            scores = [row["score"] for row in self._scorer(variables)]
            for metric in self._set.score_metrics:
                results |= metric(targets, scores)
        # seqio's `Scalar` wraps a number. Its other kinds, such as `Text`, have no place in a row.
        values = {name: getattr(result, "value", result) for name, result in results.items()}
        row = {name: float(x) for name, x in values.items() if isinstance(x, numbers.Real)}
        if self._predictor and self._predictor.new_tokens:
            row["unfinished"] = self._predictor.unfinished
        return row

    def _make_predictor(self) -> Predictor:
        prompts, name = self._set.prompts(self._model.encoder), self._set.name
        # A right answer may be longer than the reference. A row's length bounds a stray long one.
        longest = max(np.size(example.get("targets", ())) for example in self._set.examples)
        row_length = self._model.encoder.lengths.get("targets", 0)
        predictor = Predictor(self._model, prompts, 2 * min(longest, 4 * row_length), num_samples=1)
        if truncated := sum(is_truncated(prompt, predictor.features) for prompt in prompts):
            logger.warning("%d prompts of %s are too long and will be cut.", truncated, name)
        return predictor
