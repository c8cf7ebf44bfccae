"""Evaluation: the loss and the metrics over whole sets, each example counted once."""

import collections
import functools
import logging
import statistics
from collections.abc import Sequence
from typing import Protocol

import jax
import numpy as np

from meshtrain.data.eval_sets import EvalSet
from meshtrain.data.rows.packing import Rows, is_truncated, make_rows
from meshtrain.data.text.documents import Example
from meshtrain.language import Tensor
from meshtrain.methods import OwnLoss
from meshtrain.models import Batch, LanguageModel
from meshtrain.training.inference.batches import Inference
from meshtrain.training.inference.bits_per_byte import BitsPerByte, predicts_next_tokens
from meshtrain.training.inference.preparing import Preparation
from meshtrain.training.inference.task_metrics import TaskMetrics
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.model.loss import TrainingLoss
from meshtrain.training.step.interface import Arrays
from meshtrain.training.step.terms import Terms, has_a_loss, scalars, terms_of
from meshtrain.training.storage.journal import Row

_WHAT_PAIRS_COUNT = (
    "The loss and the perplexity of %s count each token of a target, and the end token after it. "
    "Any accuracy compares all that the model writes with the target. For the figures that papers "
    "give, such as LAMBADA's, name the task in BENCHMARKS."
)

logger = logging.getLogger(__name__)


class Evaluator(Protocol):
    """Measures a model as often as asked, in training and in `--mode=eval`."""

    def __call__(self, variables: Arrays, step: int) -> list[Row]:
        """The rows of metrics for these variables, which are those of `step`."""


class SetEvaluator:
    """The `Evaluator` of one set: the run's loss, and what else the model and the set allow."""

    def __init__(self, model: LoadedModel, loss: TrainingLoss, eval_set: EvalSet) -> None:
        self._model, self._loss, self._set = model, loss, eval_set
        examples, features = eval_set.examples, loss.data_features
        if loss.rollouts:  # Every array of the batch is made from the samples.
            rows: list[Example] = [{}] * (len(examples) * loss.rows_per_example)
            self._terms = Inference(
                model,
                "loss",
                self._build,
                rows,
                {},
                loss.features,
                group_size=loss.rows_per_example,
            )
        else:
            self._terms = Inference(
                model, "loss", self._build, examples, features, loss.added_features
            )
        self._task_metrics = TaskMetrics(model, eval_set)
        self._bits_per_byte = BitsPerByte(model, eval_set) if predicts_next_tokens(model) else None
        if (
            self._bits_per_byte
            and isinstance(loss.model, LanguageModel)
            and np.size(examples[0].get("inputs", ()))
        ):
            logger.info(_WHAT_PAIRS_COUNT, eval_set.name)
        self._truncated = sum(is_truncated(example, features) for example in examples)
        if self._truncated:
            logger.warning(
                "%d of the %d examples of %s are longer than TASK_FEATURE_LENGTHS and will be cut.",
                self._truncated,
                len(eval_set.examples),
                eval_set.name,
            )

    def __call__(self, variables: Arrays, step: int) -> list[Row]:
        loss = self._loss

        def prepare(rows: Rows, numbers: np.ndarray) -> Rows:
            places = numbers[:: loss.rows_per_example] // loss.rows_per_example
            if loss.rollouts:
                examples = self._set.examples
                prompts = [examples[x] for x in places.tolist() if x < len(examples)]
                rows = make_rows(prompts, loss.data_features, self._model.encoder.token_ids)
            given = self._model, loss, rows, variables, step, len(numbers)
            return Preparation(*given, first_example=int(places[0])).batch()

        terms = functools.reduce(_add_in_float64, self._terms.batches(variables, prepare))
        own_loss = terms if isinstance(loss.method, OwnLoss) else None
        means = {name: float(value) for name, value in scalars(terms).items()}
        row = {
            "step": step,
            "split": "eval",
            "task": self._set.name,
            "examples": len(self._set.examples),
            "truncated": self._truncated,
            **(
                means | loss.method.metrics(loss.model, means)
                if has_a_loss(terms)
                else {"loss": None}
            ),
            **(self._bits_per_byte(variables, own_loss) if self._bits_per_byte else {}),
            **self._task_metrics(variables),
        }
        return [row]

    def _build(self, batch: Batch, is_real: Tensor) -> Terms:
        self._loss(batch)
        return terms_of(is_real.graph, is_real)


def _add_in_float64(first: Terms, second: Terms) -> Terms:
    """A float32 sum over a large set would lose digits."""
    return jax.tree.map(functools.partial(np.add, dtype=np.float64), first, second)


def describe_evaluation(row: Row) -> str:
    """An evaluation's row as a line of the log."""
    figures = "  ".join(f"{name} {x:.4f}" for name, x in row.items() if isinstance(x, float))
    count = f"{row['examples']} examples of " if "examples" in row else ""
    return f"step {row['step']}  {row['split']} on {count}{row['task']}  {figures}"


def scores_of(rows: Sequence[Row]) -> dict[str, float]:
    """What `BEST_METRIC` may name: `task/metric`, or a metric's mean over the sets that have it.

    The mean is over the benchmarks only if no evaluation set has the metric.
    """
    scores: dict[str, float] = {}
    for split in "benchmark", "eval":
        values = collections.defaultdict(list)
        for row in (row for row in rows if row["split"] == split):
            for name, value in row.items():
                if isinstance(value, float):
                    values[name].append(value)
                    scores[f"{row['task']}/{name}"] = value
        scores |= {name: statistics.fmean(each) for name, each in values.items()}
    return scores
