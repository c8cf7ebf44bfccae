"""The training loop: steps, with logs, evaluations and saves between them."""

import contextlib
import functools
import logging
import math
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
from etils import epath

from meshtrain.data.files.buckets import is_bucket_error
from meshtrain.language.errors import TrainingFailed, UserError, suggest
from meshtrain.training import hosts
from meshtrain.training.failures import CannotSave, Diverged, Terminated
from meshtrain.training.inference.evaluation import Evaluator
from meshtrain.training.loop import reporting, resuming
from meshtrain.training.loop.monitor import Meter, Outcomes
from meshtrain.training.loop.prefetch import Prefetcher
from meshtrain.training.loop.profiling import Profiler
from meshtrain.training.loop.stopping import Stops
from meshtrain.training.run.run import Run
from meshtrain.training.run.weights import initial_variables
from meshtrain.training.signals import deferred_signals
from meshtrain.training.step.train_step import State
from meshtrain.training.storage.checkpoints import Checkpoints
from meshtrain.training.storage.journal import Journal, open_journal
from meshtrain.training.storage.retention import Scores, saves_in
from meshtrain.training.storage.run_folder import CONFIG_FILE, MODEL_INFO_FILE
from meshtrain.training.storage.saving import Saver

logger = logging.getLogger(__name__)


def train(run: Run, config_text: str) -> None:
    """Trains up to `TRAIN_STEPS`, from the run's latest checkpoint if it has one."""
    start = max(run.checkpoints.steps, default=0)
    if start >= run.experiment.train_steps:
        logger.info("%s is at step %d already; raise TRAIN_STEPS to go on.", run.folder.path, start)
        return
    run.corpus.check_files(training=True)
    run.folder.check_is_ours()
    resuming.check_renamed_checkpoints(run)
    try:
        with contextlib.ExitStack() as stack:
            trainer = _Trainer(run, start, config_text, stack)
            with deferred_signals() as check_signals:
                trainer.train(check_signals)
    except CannotSave as error:
        raise TrainingFailed(f"{error} Once that is mended, {_how_to_resume(run)}.") from error
    except OSError as error:
        if is_bucket_error(error):
            raise
        raise TrainingFailed(
            f"cannot write the run {run.folder.path}: {error}. Its checkpoints are whole. Once "
            f"that is mended, {_how_to_resume(run)}."
        ) from error


def _how_to_resume(run: Run) -> str:
    command = "this command without --start_over" if run.starts_over else "the same command"
    return f"{command} goes on from the latest checkpoint"


class _Trainer:
    """Making one checks all that can be checked, and only then writes to the run's folder."""

    def __init__(self, run: Run, start: int, config_text: str, stack: contextlib.ExitStack) -> None:
        self._run, self._experiment = run, run.experiment
        self._step = self._saved_step = start  # The steps taken, and those saved.
        self._save_is_due = False
        journal = stack.enter_context(open_journal(run.folder)) if hosts.is_first() else None
        if journal and not run.starts_over:
            self._check_still_the_latest()
        hosts.check_shared(run.folder.path)
        self._metadata = resuming.run_metadata(run, start)
        stream, self._saved_shards = resuming.own_stream(run, start, self._metadata["data"])
        self._evaluators = [Evaluator(run, eval_set) for eval_set in run.corpus.eval_sets()]
        self._best_merit = self._best_merit_so_far()
        self._state = self._initial_state()
        self._batches = Prefetcher(stream, run.train_step.abstract_batch)
        stack.callback(self._batches.close)
        self._batches.wait()
        compiled = functools.cache(run.train_step.executable)
        if run.starts_over:
            logger.info("Compiling the step, before anything is removed.")
            compiled()
        hosts.wait()

        if journal:
            self._describe(journal, config_text)
        self._reporter = stack.enter_context(reporting.reporter(run, journal, start, config_text))
        if not self._evaluators:
            logger.info("There is no evaluation data; give some with EVAL_FILE.")
        profile_steps = self._experiment.profile_steps if journal else None
        traces = (journal.local if journal else run.folder).tensorboard
        self._profiler = stack.enter_context(Profiler(profile_steps, start, traces))
        self._train_step = compiled()
        self._publish = journal.publish if journal else None
        self._saver = self._saver_for(run.folder.checkpoints)
        self._saver.prepare(self._state)
        self._weights_are_finite()  # Compiled now, so that the first save does not stall for it.
        self._outcomes = Outcomes(self._experiment.max_skipped_steps)
        self._meter = Meter(self._experiment.batch_size, run.peak_seconds)

    def train(self, check_signals: Callable[[], None]) -> None:
        """Takes the remaining steps. Whatever stops them, what was learned is saved first."""
        stops = Stops()
        try:
            while self._step < self._experiment.train_steps:
                self._meter.wait_for(self._batches, self._state)
                self._saver.check()
                self._reporter.check()
                check_signals()
                stops.check_others(self._step)
                self._take_step()
            stops.check_others(self._step)
        except CannotSave:
            raise
        except Exception as error:
            if stops.agree(self._step, error):
                self._save_before_stopping(error)
            raise
        self._saver.close()
        self._reporter.check()
        logger.info("Trained to step %d. The run is in %s.", self._step, self._run.folder.path)

    def _take_step(self) -> None:
        experiment, step = self._experiment, self._step + 1
        self._profiler.before(step, self._state)
        batch = self._meter.count(self._batches.next())
        self._state, metrics = self._train_step(self._state, batch)
        self._step = step
        self._profiler.after(step, self._state)
        self._reporter.advance()

        logs, evaluates = self._is_due(experiment.log_period), self._is_due(experiment.eval_period)
        self._save_is_due |= self._is_due(experiment.checkpoint_period)
        self._outcomes.add(step, metrics)
        for row in self._outcomes.ended(wait=logs or evaluates or self._save_is_due):
            if logs and row["step"] == step:
                self._reporter.record(row | self._meter.read())
            elif "skipped" in row:
                self._reporter.record(row)
        with self._meter.paused():
            scores = self._evaluate() if evaluates else {}
            self._save_is_due |= self._improves(scores)
            # Weights that have just given a NaN are not saved, unless it is now or never.
            is_last = step == experiment.train_steps
            if self._save_is_due and (is_last or not self._outcomes.skipped_in_a_row):
                self._save(self._saver, scores)

    def _is_due(self, period: int) -> bool:
        is_last = self._step == self._experiment.train_steps
        return is_last or (period > 0 and self._step % period == 0)

    def _evaluate(self) -> Scores:
        """Records each set's row, and returns each metric's mean over the sets that have it."""
        rows = [evaluator(self._state.variables, self._step) for evaluator in self._evaluators]
        for row in rows:
            self._reporter.record(row)
        names = {name for row in rows for name, value in row.items() if isinstance(value, float)}
        return {name: statistics.fmean(row[name] for row in rows if name in row) for name in names}

    def _improves(self, scores: Scores) -> bool:
        retention = self._experiment.retention
        if not (retention.best_metric and scores):
            return False
        if retention.best_metric not in scores:
            hint = suggest(retention.best_metric, scores)
            raise UserError(f"BEST_METRIC: evaluation gives no {retention.best_metric}. {hint}")
        before, self._best_merit = self._best_merit, max(self._best_merit, retention.merit(scores))
        return self._best_merit > before

    def _save(self, saver: Saver, scores: Scores) -> None:
        if not self._weights_are_finite():
            raise TrainingFailed(
                f"the weights are not finite at step {self._step}, and are not saved. "
                "Try a lower LEARNING_RATE."
            )
        positions = self._batches.positions()
        own_positions = {shard: positions[shard] for shard in self._saved_shards}
        saver.save(self._step, self._state, own_positions, scores, is_interim=not self._save_is_due)
        self._saved_step, self._save_is_due = self._step, False

    def _save_before_stopping(self, reason: Exception) -> None:
        """Saves the steps since the last checkpoint. Every host calls this, at the same step."""
        has_news = self._step > self._saved_step and self._weights_are_usable()
        if has_news and isinstance(reason, Diverged):
            self._set_aside()
        elif has_news:
            with contextlib.suppress(Diverged):
                for row in self._outcomes.ended(wait=True):
                    if "skipped" in row:
                        self._reporter.record(row)
            self._save(self._saver, {})
        self._saver.close()
        advice = _how_to_resume(self._run)
        if isinstance(reason, Terminated):
            deed = "saved step" if has_news else "stopped at step"
            raise Terminated(f"{deed} {self._step} on {reason}; {advice}", reason.signal)
        if self._saved_step == self._step > 0 and not isinstance(reason, Diverged):
            logger.warning(
                "Step %d is saved. Once the fault below is mended, %s.", self._step, advice
            )

    def _set_aside(self) -> None:
        """Saves weights that give a NaN where no resume will find them, as they may be ruined."""
        folder = self._run.folder.diverged
        self._saver.wait()
        if hosts.is_first():
            Checkpoints(folder).remove_all()
        saver = self._saver_for(folder)
        self._save(saver, {})
        saver.close()
        logger.warning(
            "The last weights are set aside in %s. If bad data was the cause, move that into %s "
            "to go on from it.",
            folder / str(self._step),
            self._run.folder.checkpoints,
        )

    def _weights_are_usable(self) -> bool:
        """False too after a step that failed on the devices, as it took the old state with it."""
        try:
            return self._weights_are_finite()
        except (RuntimeError, ValueError):
            return False

    def _weights_are_finite(self) -> bool:
        variables, parts = self._state.variables, self._run.lowering.parts
        return all(_are_finite([variables[n] for n in part.graph.variables]) for part in parts)

    def _check_still_the_latest(self) -> None:
        if Checkpoints(self._run.folder.checkpoints).steps != self._run.checkpoints.steps:
            raise UserError(f"another process has just written to {self._run.folder.path}")

    def _best_merit_so_far(self) -> float:
        retention = self._experiment.retention
        if not retention.best_metric:
            return -math.inf
        if not self._evaluators:
            raise UserError("BEST_METRIC needs evaluation data; give some with EVAL_FILE")
        best = retention.best(saves_in(self._run.checkpoints))
        return retention.merit(best.scores) if best else -math.inf

    def _initial_state(self) -> State:
        if not self._step:
            return self._run.train_step.initial_state(initial_variables(self._run))
        logger.info("Resuming from step %d.", self._step)
        return resuming.restored_state(self._run, self._step)

    def _describe(self, journal: Journal, config_text: str) -> None:
        run = self._run
        if run.starts_over:
            run.folder.remove_run()
        if not (self._step and run.folder.read_vocabulary()):
            run.folder.write_vocabulary(run.corpus.vocabulary_files())
        run.folder.write(CONFIG_FILE, config_text)
        run.folder.write(MODEL_INFO_FILE, reporting.model_info(run))
        journal.resume(last_step=self._step)

    def _saver_for(self, folder: epath.Path) -> Saver:
        masters = {v.name: v.dtype.master for v in self._run.lowering.graph.all_variables}
        # The rows of a step must be in a bucket before its checkpoint is, or a kill loses them.
        return Saver(folder, self._experiment.retention, masters, self._metadata, self._publish)


@jax.jit
def _are_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
