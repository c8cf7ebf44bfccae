"""A seqio task's own postprocessor and metrics, applied to a model's predictions and scores."""

import logging
import numbers
from typing import Any

from meshtrain.data.corpus import EvalSet
from meshtrain.data.objectives import Example
from meshtrain.data.packing import is_truncated
from meshtrain.language import UserError
from meshtrain.training.prediction import Predictor, Scorer
from meshtrain.training.run import Run
from meshtrain.training.step import Arrays

logger = logging.getLogger(__name__)


class TaskMetrics:
    def __init__(self, run: Run, eval_set: EvalSet) -> None:
        self._run, self._set, task = run, eval_set, eval_set.task
        self._predictor = self._scorer = None
        if task is None or not task.metric_objs:
            return
        objective = run.experiment.data.objective
        usable = [*task.predict_metric_fns, *task.score_metric_fns]
        if not (objective and objective.answer) or len(usable) < len(task.metric_objs):
            raise UserError(
                f"the metrics of {task.name} must be functions of (targets, predictions) or of "
                "(targets, scores), and the model must be one that writes or classifies"
            )
        if task.predict_metric_fns:
            prompts: list[Example] = [
                example | {objective.answer: []} for example in eval_set.examples
            ]
            if cut := sum(is_truncated(prompt, run.model.prompt_features()) for prompt in prompts):
                logger.warning("%d prompts of %s are too long and will be cut.", cut, eval_set.name)
            self._predictor = Predictor(run, [""] * len(prompts), prompts)
        if task.score_metric_fns:
            self._scorer = Scorer(run, eval_set.examples)

    def __call__(self, variables: Arrays) -> dict[str, float]:
        if not (self._predictor or self._scorer):
            return {}
        task, originals = self._set.task, self._set.originals
        targets = [
            task.postprocess_fn(self._target(x), example=x, is_target=True) for x in originals
        ]
        results: dict[str, Any] = {}
        if self._predictor:
            predictions = [
                task.postprocess_fn(output, example=example, is_target=False)
                for output, example in zip(self._predictor(variables), originals, strict=True)
            ]
            for metric in task.predict_metric_fns:
                results |= metric(targets, predictions)
        if self._scorer:
            scores = list(self._scorer(variables))
            for metric in task.score_metric_fns:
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
