"""Evaluation: the loss and the metrics over whole sets, each example counted once."""

import functools
import logging

import jax
import numpy as np

from meshtrain.data.eval_sets import EvalSet
from meshtrain.data.rows.packing import is_truncated
from meshtrain.language import Tensor
from meshtrain.models import Batch, LanguageModel
from meshtrain.training.inference.batches import Inference
from meshtrain.training.inference.bits_per_byte import BitsPerByte
from meshtrain.training.inference.task_metrics import TaskMetrics
from meshtrain.training.run.run import Run
from meshtrain.training.step.interface import Arrays
from meshtrain.training.step.terms import Terms, has_a_loss, scalars, terms_of
from meshtrain.training.storage.journal import Row

logger = logging.getLogger(__name__)


class Evaluator:
    """Evaluates on one set, as often as asked, with one compilation."""

    def __init__(self, run: Run, eval_set: EvalSet) -> None:
        self._run, self._set = run, eval_set
        self._loss = Inference(run, "loss", self._terms, eval_set.examples, run.features)
        self._task_metrics = TaskMetrics(run, eval_set)
        is_language_model = isinstance(run.model, LanguageModel)
        self._bits_per_byte = BitsPerByte(run, eval_set) if is_language_model else None
        self._truncated = sum(is_truncated(x, run.features) for x in eval_set.examples)
        if self._truncated:
            logger.warning(
                "%d of the %d examples of %s are longer than TASK_FEATURE_LENGTHS and will be cut.",
                self._truncated,
                len(eval_set.examples),
                eval_set.name,
            )

    def __call__(self, variables: Arrays, step: int) -> Row:
        """The row of metrics for these variables, which are those of `step`."""
        terms = functools.reduce(_add_in_float64, self._loss.batches(variables))
        means = {name: float(value) for name, value in scalars(terms).items()}
        return {
            "step": step,
            "split": "eval",
            "task": self._set.name,
            "examples": len(self._set.examples),
            "truncated": self._truncated,
            **(means | self._run.model.metrics(means) if has_a_loss(terms) else {"loss": None}),
            **(self._bits_per_byte(terms) if self._bits_per_byte else {}),
            **self._task_metrics(variables),
        }

    def _terms(self, batch: Batch, is_real: Tensor) -> Terms:
        self._run.model.loss(batch)
        return terms_of(is_real.graph, is_real)


def _add_in_float64(first: Terms, second: Terms) -> Terms:
    """A float32 sum over a large set would lose digits."""
    return jax.tree.map(functools.partial(np.add, dtype=np.float64), first, second)


def describe_evaluation(row: Row) -> str:
    """An evaluation's row as a line of the log."""
    figures = "  ".join(f"{name} {x:.4f}" for name, x in row.items() if isinstance(x, float))
    return f"step {row['step']}  eval on {row['examples']} examples of {row['task']}  {figures}"
