"""A seqio task's own postprocessor and metrics, applied to a model's predictions and scores."""

import logging
import numbers
from typing import Any

from meshtrain.data.corpus import EvalSet
from meshtrain.data.files.formats import Example
from meshtrain.data.text.packing import is_truncated
from meshtrain.language import UserError
from meshtrain.training.inference.prediction import Predictor, Scorer
from meshtrain.training.run.run import Run
from meshtrain.training.step.train_step import Arrays

logger = logging.getLogger(__name__)


class TaskMetrics:
    def __init__(self, run: Run, eval_set: EvalSet) -> None:
        self._run, self._set = run, eval_set
        self._predictor = self._scorer = None
        if eval_set.predict_metrics:
            prompts = eval_set.examples
            if objective := run.experiment.data.objective:
                if not objective.answer:
                    raise UserError(
                        f"the metrics of {eval_set.name} need a model that writes or classifies"
                    )
                prompts = [example | {objective.answer: []} for example in prompts]
            if cut := sum(is_truncated(prompt, run.model.prompt_features()) for prompt in prompts):
                logger.warning("%d prompts of %s are too long and will be cut.", cut, eval_set.name)
            self._predictor = Predictor(run, prompts)
        if eval_set.score_metrics:
            self._scorer = Scorer(run, eval_set.examples)

    def __call__(self, variables: Arrays) -> dict[str, float]:
        if not (self._predictor or self._scorer):
            return {}
        postprocess, originals = self._set.postprocess, self._set.originals
        targets = [postprocess(self._target(x), example=x, is_target=True) for x in originals]
        results: dict[str, Any] = {}
        if self._predictor:
            predictions = [
                postprocess(output, example=example, is_target=False)
                for output, example in zip(self._predictor(variables), originals, strict=True)
            ]
            for metric in self._set.predict_metrics:
                results |= metric(targets, predictions)
        if self._scorer:
            scores = list(self._scorer(variables))
            for metric in self._set.score_metrics:
                results |= metric(targets, scores)
        # seqio's `Scalar` wraps a number. Its other kinds, such as `Text`, have no place in a row.
        values = {name: getattr(value, "value", value) for name, value in results.items()}
        return {name: float(v) for name, v in values.items() if isinstance(v, numbers.Real)}

    def _target(self, example: Example) -> Any:
        target: Any = example.get(
            "targets_pretokenized", example.get("targets", example.get("label"))
        )
        if isinstance(target, str) or "targets" not in self._run.corpus.word_features:
            return target
        vocabulary = self._run.corpus.vocabulary
        return vocabulary.decode([i for i in target if i not in vocabulary.token_ids.stops])
