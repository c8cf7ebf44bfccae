"""A seqio task's own postprocessor and metrics, applied to a model's predictions and scores."""

import logging
import numbers
from typing import Any

import numpy as np

from meshtrain.data.eval_sets import EvalSet
from meshtrain.data.files.formats import Example
from meshtrain.data.rows.packing import is_truncated
from meshtrain.data.text.encoding import feature_lengths
from meshtrain.data.text.objectives import Continuation
from meshtrain.language import UserError
from meshtrain.training.inference.prediction import Predictor, Scorer
from meshtrain.training.run.run import Run
from meshtrain.training.step.interface import Arrays

_TARGET_FIELDS = ("targets_pretokenized", "targets", "label")  # The first that is there counts.

logger = logging.getLogger(__name__)


class TaskMetrics:
    """Computes one evaluation set's metrics, such as BLEU, as often as asked."""

    def __init__(self, run: Run, eval_set: EvalSet) -> None:
        self._run, self._set = run, eval_set
        self._predictor = self._make_predictor() if eval_set.predict_metrics else None
        self._scorer = Scorer(run, eval_set.examples) if eval_set.score_metrics else None

    def __call__(self, variables: Arrays) -> dict[str, float]:
        if not (self._predictor or self._scorer):
            return {}
        postprocess, originals = self._set.postprocess, self._set.originals
        targets = [
            postprocess(self._target(example), example=example, is_target=True)
            for example in originals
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
            scores = list(self._scorer(variables))
            for metric in self._set.score_metrics:
                results |= metric(targets, scores)
        # seqio's `Scalar` wraps a number. Its other kinds, such as `Text`, have no place in a row.
        values = {name: getattr(result, "value", result) for name, result in results.items()}
        row = {name: float(x) for name, x in values.items() if isinstance(x, numbers.Real)}
        if self._predictor and self._predictor.new_tokens:
            row["unfinished"] = self._predictor.unfinished
        return row

    def _make_predictor(self) -> Predictor:
        """One for the set's examples, with their answers taken out."""
        prompts, name = self._set.examples, self._set.name
        if objective := self._run.experiment.data.objective:
            if not objective.answer:
                raise UserError(f"the metrics of {name} need a model that writes or classifies")
            prompts = [example | {objective.answer: []} for example in prompts]
            if isinstance(objective, Continuation) and self._is_text:
                # A token that a pair's inputs share with its targets would give the answer away.
                vocabulary = self._run.corpus.vocabulary
                prompts = [objective.prompt(x["inputs"], vocabulary) for x in self._set.originals]
        # A right answer may be longer than the reference. A row's length bounds a stray long one.
        longest = max(np.size(example.get("targets", ())) for example in self._set.examples)
        row_length = feature_lengths(self._run.features).get("targets", 0)
        predictor = Predictor(self._run, prompts, room=2 * min(longest, 4 * row_length))
        if truncated := sum(is_truncated(prompt, predictor.features) for prompt in prompts):
            logger.warning("%d prompts of %s are too long and will be cut.", truncated, name)
        return predictor

    @property
    def _is_text(self) -> bool:
        return isinstance(self._set.originals[0].get("inputs"), str)

    def _target(self, example: Example) -> Any:
        """The right answer, in the form that a prediction has: a text or a label."""
        fields = [name for name in _TARGET_FIELDS if name in example]
        target: Any = example[fields[0]] if fields else None
        if isinstance(target, str) or "targets" not in self._run.corpus.word_features:
            return target
        vocabulary = self._run.corpus.vocabulary
        return vocabulary.decode(
            [i for i in target if i not in vocabulary.token_ids.stops], keep_special=True
        )
