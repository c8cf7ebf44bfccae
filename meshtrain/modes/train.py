"""The `train` mode: trains up to `TRAIN_STEPS`, from the run's latest checkpoint if it has one."""

import contextlib
import logging

from meshtrain.data.files.buckets import is_bucket_error
from meshtrain.language.errors import TrainingFailed
from meshtrain.modes.job import Job
from meshtrain.training.failures import CannotSave
from meshtrain.training.loop.resuming import check_renamed_checkpoints
from meshtrain.training.loop.train import Trainer, how_to_resume
from meshtrain.training.signals import deferred_signals

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    run = job.ready_run(training=True)
    start = run.checkpoints.latest_step
    if start >= run.experiment.train_steps:
        logger.info("%s is at step %d already; raise TRAIN_STEPS to go on.", run.folder.path, start)
        return
    run.corpus.check_files(training=True)
    run.folder.check_is_ours()
    check_renamed_checkpoints(run)
    try:
        with contextlib.ExitStack() as stack:
            trainer = Trainer(run, job.config_text, stack)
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
