"""The `eval` mode: prints a row for each evaluation set, and records it in the run's metrics."""

import logging
import math

from meshtrain.language.errors import TrainingFailed, UserError
from meshtrain.modes.job import Job
from meshtrain.paths.buckets import explained_bucket_errors
from meshtrain.training import hosts
from meshtrain.training.inference.evaluation import Evaluator, describe_evaluation
from meshtrain.training.model.weights import chosen_variables
from meshtrain.training.run.run import Run
from meshtrain.training.storage.journal import Row, json_line, open_journal
from meshtrain.training.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    run = job.ready_run(training=False)
    run.corpus.check_files(training=False)
    evaluators: list[Evaluator] = []
    for step, variables in chosen_variables(run.loaded):
        # Made only now, so that a missing checkpoint is reported before any data is read.
        if not evaluators:
            evaluators, frozen = _evaluators(run), run.frozen_variables()
        rows = [row for evaluator in evaluators for row in evaluator(variables | frozen, step)]
        del variables  # Or two checkpoints would be in memory at once.
        if hosts.is_first():
            for row in rows:
                logger.info(describe_evaluation(row))
                print(json_line(row), flush=True)
                _record(run.folder, row)


def _evaluators(run: Run) -> list[Evaluator]:
    if not (evaluators := run.evaluators(training=False)):
        raise UserError(
            f"there is nothing to evaluate on: give EVAL_FILE, BENCHMARKS, or a task that has the "
            f"split {run.experiment.data.eval_split!r} (Data.eval_split)"
        )
    return evaluators


def _record(folder: RunFolder, row: Row) -> None:
    """Adds the row to the run's metrics, unless they have it already. None is ever replaced."""
    try:
        with explained_bucket_errors(), open_journal(folder) as journal:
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
