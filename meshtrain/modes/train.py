"""The `train` mode: trains to the run's end, from its latest checkpoint if it has one."""

import contextlib
import logging

from meshtrain.language.errors import TrainingFailed, UserError
from meshtrain.modes.job import Job
from meshtrain.paths.buckets import is_bucket_error
from meshtrain.paths.names import matches_anything
from meshtrain.training import hosts
from meshtrain.training.failures import CannotSave
from meshtrain.training.loop.progress import Progress
from meshtrain.training.loop.reporting import EarlyLog
from meshtrain.training.loop.resuming import (
    changes_in_data,
    check_keeps_its_first_weights,
    check_renamed_checkpoints,
)
from meshtrain.training.loop.train import Trainer, how_to_resume
from meshtrain.training.loop.writers import check_writers_are_installed
from meshtrain.training.run.run import Run
from meshtrain.training.signals import deferred_signals

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    with EarlyLog() as early_log:
        _train(job, early_log)


def _train(job: Job, early_log: EarlyLog) -> None:
    run = job.ready_run(training=True)
    if run.experiment.train_steps and _has_ended(job, run, run.experiment.train_steps):
        return
    run.corpus.check_files(training=True)
    run.folder.check_is_ours()
    check_writers_are_installed(run.experiment.wandb_project)
    check_renamed_checkpoints(run)
    check_keeps_its_first_weights(run)
    run.corpus.dataset.make_ready(hosts.for_data())
    progress = Progress(run, bool(changes_in_data(run)))
    if not run.experiment.train_steps:
        steps = progress.steps_to_train()
        if _has_ended(job, run, steps):
            return
        run.set_train_steps(steps)
    try:
        with contextlib.ExitStack() as stack:
            trainer = Trainer(run, progress, job.config_text, early_log, stack)
            with deferred_signals() as check_signals:
                trainer.train(check_signals)
    except CannotSave as error:
        raise TrainingFailed(f"{error} Once that is mended, {how_to_resume(run)}.") from error
    except OSError as error:
        if is_bucket_error(error):  # The command has better advice for those.
            raise
        raise TrainingFailed(
            f"cannot write the run {run.folder.path}: {error}. Its checkpoints are whole. Once "
            f"that is mended, {how_to_resume(run)}."
        ) from error


def _has_ended(job: Job, run: Run, last_step: int) -> bool:
    """Whether the run has taken all its steps, which the user is then told.

    Other settings are refused, or the old run's results would pass for theirs.
    """
    start, setting = run.checkpoints.latest_step, run.experiment.length_setting
    if start < last_step:
        return False
    is_of_an_old_release = not run.corpus.history.is_strict
    changes = job.changes_since(run.folder.read_config(), is_of_an_old_release)
    if start > last_step and not is_of_an_old_release:
        changes = changes or f"  {setting} would end it at step {last_step}"
    if changes := changes or _changes_in_files(run):
        raise UserError(
            f"{run.folder.path} has ended at step {start}, so these changes would have no effect:\n"
            f"{changes}\nGive a new run another --model_dir, replace this one with --start_over, "
            f"or raise {setting} to go on."
        )
    logger.info("%s is at step %d already; raise %s to go on.", run.folder.path, start, setting)
    return True


def _changes_in_files(run: Run) -> str:
    """How the content of `TRAIN_FILE` has changed. A run that has ended no longer needs it."""
    names = run.experiment.data.train_patterns
    if not names or not all(map(matches_anything, names)):
        return ""
    run.corpus.dataset.make_ready(hosts.for_data())
    return changes_in_data(run)
