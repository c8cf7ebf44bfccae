"""Evaluation: the loss and the metrics over whole sets, each example counted once."""

import functools
import logging
import math

import jax
import numpy as np

from meshtrain.data.corpus import EvalSet
from meshtrain.data.files.buckets import explained_bucket_errors
from meshtrain.data.text.packing import is_truncated
from meshtrain.language import Tensor, UserError
from meshtrain.language.errors import TrainingFailed
from meshtrain.models import Batch
from meshtrain.training import hosts
from meshtrain.training.inference.batches import Inference
from meshtrain.training.inference.task_metrics import TaskMetrics
from meshtrain.training.run.run import Run
from meshtrain.training.run.weights import chosen_variables
from meshtrain.training.step.terms import Terms, scalars, terms_of
from meshtrain.training.step.train_step import Arrays
from meshtrain.training.storage.journal import Row, json_line, open_journal

logger = logging.getLogger(__name__)


class Evaluator:
    """Evaluates on one set, as often as asked, with one compilation."""

    def __init__(self, run: Run, eval_set: EvalSet) -> None:
        self._run, self._set = run, eval_set
        self._loss = Inference(run, self._terms, eval_set.examples, run.features)
        self._task_metrics = TaskMetrics(run, eval_set)
        self._truncated = sum(is_truncated(x, run.features) for x in eval_set.examples)
        if self._truncated:
            logger.warning(
                "%d of the %d examples of %s are longer than TASK_FEATURE_LENGTHS and will be cut.",
                self._truncated,
                len(eval_set.examples),
                eval_set.name,
            )

    def __call__(self, variables: Arrays, step: int) -> Row:
        add = functools.partial(jax.tree.map, functools.partial(np.add, dtype=np.float64))
        terms = functools.reduce(add, self._loss.batches(variables))
        row = {"step": step, "split": "eval", "task": self._set.name}
        row |= {"examples": len(self._set.examples), "truncated": self._truncated}
        means = {name: float(value) for name, value in scalars(terms).items()}
        return row | means | self._run.model.metrics(means) | self._task_metrics(variables)

    def _terms(self, batch: Batch, is_real: Tensor) -> Terms:
        self._run.model.loss(batch)
        return terms_of(is_real.graph, is_real)


def describe_evaluation(row: Row) -> str:
    """An evaluation's row as a line of the log."""
    figures = "  ".join(f"{k} {v:.4f}" for k, v in row.items() if isinstance(v, float))
    return f"step {row['step']}  eval on {row['examples']} examples of {row['task']}  {figures}"


def evaluate(run: Run) -> None:
    """The `eval` mode. Prints a row for each set, and records it in the run's metrics."""
    run.corpus.check_files(training=False)
    evaluators = None
    for step, variables in chosen_variables(run):
        evaluators = evaluators or [Evaluator(run, each) for each in run.corpus.eval_sets()]
        if not evaluators:
            raise UserError(
                f"there is nothing to evaluate on: give EVAL_FILE, or a task that has the split "
                f"{run.experiment.data.eval_split!r} (Data.eval_split)"
            )
        rows = [evaluator(variables, step) for evaluator in evaluators]
        del variables  # Or two checkpoints would be in memory at once.
        for row in rows if hosts.is_first() else ():
            logger.info(describe_evaluation(row))
            print(json_line(row), flush=True)
            _record(run, row)


def _record(run: Run, row: Row) -> None:
    """Adds the row to the run's metrics, unless they have it already. None is ever replaced."""
    try:
        with explained_bucket_errors(), open_journal(run.folder) as journal:
            if not any(_is_same_result(old, row) for old in journal.resume()):
                journal.append(row)
    except (OSError, UserError, TrainingFailed) as error:
        logger.warning("The result is not recorded in the run's metrics: %s", error)


def _is_same_result(old: Row, new: Row) -> bool:
    """Whether two rows agree, up to the rounding that another mesh brings."""

    def agree(first: object, second: object) -> bool:
        if isinstance(first, float) and isinstance(second, float):
            return math.isclose(first, second, rel_tol=1e-4)
        return first == second

    return old.keys() == new.keys() and all(agree(old[name], new[name]) for name in new)
