"""The training loop: steps, with logs, evaluations and saves between them."""

import contextlib
import functools
import json
import logging
import math
from collections.abc import Callable

from meshtrain.language.errors import UserError
from meshtrain.planning.hardware.chips import chip_of
from meshtrain.planning.report.text import duration
from meshtrain.pretrained import hub
from meshtrain.training import hosts
from meshtrain.training.failures import CannotSave, Diverged, Terminated
from meshtrain.training.inference.evaluation import scores_of
from meshtrain.training.loop import reporting, resuming
from meshtrain.training.loop.checkpointing import Checkpointing
from meshtrain.training.loop.feeding import Feed
from meshtrain.training.loop.monitor import Meter, Outcomes
from meshtrain.training.loop.profiling import Profiler
from meshtrain.training.loop.progress import Progress
from meshtrain.training.loop.rate_jumps import warn_of_rate_jumps
from meshtrain.training.loop.stopping import Stops
from meshtrain.training.run.description import model_info, summary
from meshtrain.training.run.run import Run
from meshtrain.training.run.solving import estimated_step
from meshtrain.training.storage.journal import open_journal
from meshtrain.training.storage.retention import Scores
from meshtrain.training.storage.run_folder import COMMITS_FILE, CONFIG_FILE, MODEL_INFO_FILE
from meshtrain.training.storage.saving import PlaceInData

logger = logging.getLogger(__name__)


class Trainer:
    """A run that is ready for its next step. `stack` closes all that it opens.

    Making one checks everything that can be checked, and only then writes to the run's folder.
    """

    def __init__(
        self,
        run: Run,
        progress: Progress,
        config_text: str,
        early_log: reporting.EarlyLog,
        stack: contextlib.ExitStack,
    ) -> None:
        self._run, self._experiment, self._progress = run, run.experiment, progress
        self._last_step = run.train_steps
        self._step = run.checkpoints.latest_step  # The number of steps taken.

        # Take the folder. Only the first host writes the journal: the metrics and the log.
        journal = stack.enter_context(open_journal(run.folder)) if hosts.is_first() else None
        if journal:
            resuming.check_folder_is_unchanged(run)
        hosts.check_shared(run.folder.path)

        # Read the data and the weights.
        metadata = resuming.run_metadata(run) | {"config": config_text}
        self._feed = Feed(run)
        stack.callback(self._feed.prefetcher.close)
        self._evaluators = run.evaluators()
        if self._experiment.retention.best_metric and not self._evaluators:
            raise UserError("BEST_METRIC needs evaluation data; give EVAL_FILE or BENCHMARKS")
        self._state = resuming.starting_state(run)
        metadata["frozen_models"] = run.frozen_checksums(self._state.variables)
        self._feed.prefetcher.wait()
        compiled_step = functools.cache(lambda: run.compile_step(lambda step: step.executable()))
        if run.starts_over:
            logger.info("Compiling the step, before anything is removed.")
            compiled_step()
        hosts.wait()

        # Every host has passed every check, so the folder may now change.
        earlier_rows = []
        if journal:
            self._write_description(config_text)
            earlier_rows = journal.resume(last_step=self._step)
        self._reporter = stack.enter_context(
            reporting.reporter(
                journal,
                self._step,
                self._last_step,
                self._experiment.wandb_project,
                config_text,
                early_log,
            )
        )
        rows = self._feed.stream.rows_read_by(math.ceil(self._last_step / run.loss.steps_per_batch))
        logger.info(summary(run, rows or [progress.rows_read(self._last_step)]))
        if self._step == 0:
            run.corpus.warn()
        resuming.warn_of_corrections(run)
        run.warn_of_no_gain(chip_of(run.devices[0], self._experiment.chips))
        warn_of_rate_jumps(self._experiment.update, run.checkpoints, earlier_rows)
        if not self._evaluators:
            logger.info("There is no evaluation data; give some with EVAL_FILE.")
        profiler = Profiler(self._experiment.profile_steps, self._step, journal)
        self._profiler = stack.enter_context(profiler)
        self._train_step = compiled_step()
        publish = journal.publish if journal else None
        self._checkpointing = Checkpointing(
            run.loaded,
            run.train_step,
            run.folder,
            self._state,
            metadata,
            self._place_in_data,
            publish,
        )
        self._outcomes = Outcomes(self._experiment.max_skipped_steps)
        self._estimate = estimated_step(run)
        self._meter = Meter(self._experiment.batch_size, run.peak_seconds, self._step, progress)

    def train(self, check_signals: Callable[[], None]) -> None:
        """Takes the remaining steps. Whatever stops them, what was learned is saved first."""
        stops = Stops()
        try:
            while self._step < self._last_step:
                # Each of these five raises if there is a reason not to go on.
                self._meter.wait_for(self._feed.prefetcher, self._state)
                self._checkpointing.check()
                self._reporter.check()
                check_signals()
                stops.check_others(self._step)

                self._take_step()
                self._log_evaluate_and_save()
            stops.check_others(self._step)
        except CannotSave:
            raise
        except Exception as error:
            if stops.agree(self._step, error):
                self._save_before_stopping(error)
            raise
        self._checkpointing.close()
        self._reporter.check()
        logger.info("Trained to step %d. The run is in %s.", self._step, self._run.folder.path)

    def _take_step(self) -> None:
        """Starts a step on the devices, and does not wait for it."""
        self._profiler.before(self._step + 1, self._state)
        is_logged = self._is_due(self._experiment.log_period, self._step + 1)
        batch = self._feed.take(self._state.variables, self._step, is_logged)
        self._progress.add(batch)
        self._state, metrics = self._train_step(self._state, batch)
        self._step += 1
        self._profiler.after(self._step, self._state)
        self._reporter.advance()
        self._outcomes.add(self._step, metrics)

    def _log_evaluate_and_save(self) -> None:
        """Does whichever of the three is due after this step."""
        experiment, checkpointing = self._experiment, self._checkpointing
        logs = self._is_due(experiment.log_period, self._step)
        evaluates = self._is_due(experiment.eval_period, self._step)
        checkpointing.is_due |= self._is_due(experiment.checkpoint_period, self._step)

        for row in self._outcomes.ended(wait=logs or evaluates or checkpointing.is_due):
            if logs and row["step"] == self._step:
                for name, value in self._progress.row(self._step).items():
                    row.setdefault(name, value)  # The model's own summary of that name wins.
                speed = self._meter.read(self._step)
                self._reporter.record(row | speed)
                self._compare_with_the_estimate(speed["step_seconds"])
            elif "skipped" in row:
                self._reporter.record(row)

        with self._meter.paused():
            scores = self._evaluate() if evaluates else {}
            if scores:
                checkpointing.note_scores(scores)
            # Weights that have just given a NaN are not saved, unless it is now or never.
            is_last = self._step == self._last_step
            if checkpointing.is_due and (is_last or not self._outcomes.skipped_in_a_row):
                checkpointing.save(self._step, self._state, scores)

    def _compare_with_the_estimate(self, step_seconds: float) -> None:
        """Logs the first measured step beside the planner's."""
        estimate, self._estimate = self._estimate, None
        if estimate:
            logger.info(
                "A step takes %s. The planner estimated %s.", duration(step_seconds), estimate
            )

    def _is_due(self, period: int, step: int) -> bool:
        return step == self._last_step or (period > 0 and step % period == 0)

    def _evaluate(self) -> Scores:
        """Records the rows of each set and each benchmark."""
        variables = self._state.variables
        rows = [row for evaluator in self._evaluators for row in evaluator(variables, self._step)]
        for row in rows:
            self._reporter.record(row)
        return scores_of(rows)

    def _save_before_stopping(self, reason: Exception) -> None:
        """Saves the steps since the last checkpoint. Every host calls this, at the same step."""
        checkpointing, step = self._checkpointing, self._step
        has_progress = checkpointing.has_unsaved_progress(step, self._state)
        if has_progress and isinstance(reason, Diverged):
            checkpointing.set_aside(step, self._state)
        elif has_progress:
            self._record_last_skipped_steps()
            checkpointing.save(step, self._state, scores={})
        checkpointing.close()

        advice = how_to_resume(self._run)
        if isinstance(reason, Terminated):
            outcome = "saved step" if has_progress else "stopped at step"
            raise Terminated(f"{outcome} {step} on {reason}; {advice}", reason.signal)
        if step > 0 and checkpointing.saved_step == step:
            logger.warning("Step %d is saved. Once the fault below is mended, %s.", step, advice)

    def _record_last_skipped_steps(self) -> None:
        with contextlib.suppress(Diverged):  # The run is stopping anyway.
            for row in self._outcomes.ended(wait=True):
                if "skipped" in row:
                    self._reporter.record(row)

    def _place_in_data(self) -> PlaceInData:
        progress = self._progress.record() | {"holds_a_batch": self._feed.holds_a_batch}
        return PlaceInData(self._feed.positions(), progress)

    def _write_description(self, config_text: str) -> None:
        run = self._run
        if run.starts_over:
            run.folder.remove_run()
        run.folder.write_vocabulary(resuming.vocabulary_files(run))
        run.folder.write(CONFIG_FILE, config_text)
        if hub.commits:
            run.folder.write(COMMITS_FILE, json.dumps(hub.commits, indent=2))
        run.folder.write(MODEL_INFO_FILE, model_info(run))


def how_to_resume(run: Run) -> str:
    """Advice for a run that has stopped. It must never be a command that erases the run."""
    command = "this command without --start_over" if run.starts_over else "the same command"
    return f"{command} goes on from the latest checkpoint"
