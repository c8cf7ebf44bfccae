"""The training loop."""

import contextlib
import functools
import logging
import statistics
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp

from meshtrain.language.errors import Terminated, TrainingFailed, UserError, suggest
from meshtrain.training import hosts, reporting
from meshtrain.training.checkpoints import Checkpoints, Saver, Scores
from meshtrain.training.evaluation import Evaluator
from meshtrain.training.monitor import Meter, Outcomes
from meshtrain.training.prefetch import Prefetcher
from meshtrain.training.profiling import profiled
from meshtrain.training.resuming import own_stream, run_metadata
from meshtrain.training.run import Run
from meshtrain.training.run_folder import CONFIG_FILE, MODEL_INFO_FILE, Journal, Row
from meshtrain.training.step import State
from meshtrain.training.weights import initial_variables

logger = logging.getLogger(__name__)


def train(run: Run, config_text: str) -> None:
    """Trains up to `TRAIN_STEPS`, from the run's latest checkpoint if it has one."""
    start = max(run.checkpoints.steps, default=0)
    if start >= run.experiment.train_steps:
        logger.info("%s is at step %d already; raise TRAIN_STEPS to go on.", run.folder.path, start)
        return
    run.corpus.check_files(training=True)
    run.folder.check_is_ours()
    try:
        with contextlib.ExitStack() as stack:
            trainer = _Trainer(run, start, config_text, stack)
            with hosts.termination() as is_terminated:
                trainer.loop(is_terminated)
    except OSError as error:
        raise TrainingFailed(
            f"cannot write to {run.folder.path}: {error}. Its checkpoints are whole, and the same "
            "command goes on from the latest."
        ) from error


class _Trainer:
    def __init__(self, run: Run, start: int, config_text: str, stack: contextlib.ExitStack) -> None:
        self._run, self._experiment, self._start = run, run.experiment, start
        journal = stack.enter_context(run.folder.open_journal()) if hosts.is_first() else None
        if (
            not run.starts_over
            and Checkpoints(run.folder.checkpoints).steps != run.checkpoints.steps
        ):
            raise UserError(f"another process has just written to {run.folder.path}")
        hosts.check_shared(run.folder.path)
        metadata = run_metadata(run, start)
        stream, self._saved_shards = own_stream(run, start, metadata["data"])
        self._evaluators = [Evaluator(run, eval_set) for eval_set in run.corpus.eval_sets()]
        if self._experiment.retention.best_metric and not self._evaluators:
            raise UserError("BEST_METRIC needs evaluation data; give some with EVAL_FILE")
        self._best_merit, _ = run.checkpoints.best(self._experiment.retention)
        self._state = self._initial_state()
        self._batches = Prefetcher(stream, run.train_step.abstract_batch)
        stack.callback(self._batches.close)
        self._batches.wait()
        compiled = functools.cache(run.train_step.executable)
        if run.starts_over:
            logger.info("Compiling the step, before anything is removed.")
            compiled()

        # Every check has passed, so only now is an existing run written to.
        if journal:
            self._describe(journal, config_text)
        self._reporter = stack.enter_context(reporting.reporter(run, journal, start, config_text))
        if not self._evaluators:
            logger.info("There is no evaluation data; give some with EVAL_FILE.")
        self._train_step = compiled()
        self._weights_are_finite()  # Compiled now, so that the first save does not stall for it.
        hosts.wait()
        masters = {v.name: v.dtype.master for v in run.lowering.graph.all_variables}
        self._saver = Saver(run.folder.checkpoints, self._experiment.retention, masters, metadata)
        if jax.process_count() == 1:  # With a host gone, a save would never end.
            stack.callback(self._saver.close)

    def loop(self, is_terminated: Callable[[int], bool]) -> None:
        e, reporter = self._experiment, self._reporter
        meter, outcomes = Meter(e.batch_size, self._run.peak_seconds), Outcomes(e.max_skipped_steps)
        save_is_due = False
        for step in profiled(
            range(self._start + 1, e.train_steps + 1), self._run, lambda: self._state
        ):
            self._state, metrics = self._train_step(
                self._state, meter.fetch(self._batches, self._state)
            )
            reporter.advance()
            log, evaluate, save = (
                step == e.train_steps or bool(period and step % period == 0)
                for period in (e.log_period, e.eval_period, e.checkpoint_period)
            )
            terminated = is_terminated(step) and step < e.train_steps
            save_is_due |= save or terminated
            wait = log or evaluate or save_is_due
            for row in outcomes.add(step, metrics, wait):
                if log and row["step"] == step:
                    reporter.record(row | meter.read())
                elif "skipped" in row:
                    reporter.record(row)
            if not wait:
                continue
            with meter.paused():
                self._saver.check()
                with self._saving_on_error(step):
                    scores = self._evaluate(step) if evaluate else {}
                    save_is_due |= self._improves(scores)
                # Weights that have just given a NaN are not saved, unless it is now or never.
                if save_is_due and (
                    terminated or step == e.train_steps or not outcomes.skipped_in_a_row
                ):
                    self._save(step, scores)
                    save_is_due = False
            if terminated:
                self._saver.close()
                raise Terminated(
                    f"saved step {step} on SIGTERM; the same command goes on from there"
                )
        self._saver.close()
        logger.info("Trained to step %d. The run is in %s.", e.train_steps, self._run.folder.path)

    def _initial_state(self) -> State:
        run = self._run
        if not self._start:
            return run.train_step.initial_state(initial_variables(run))
        logger.info("Resuming from step %d.", self._start)
        return run.checkpoints.restore_state(self._start, run.train_step.abstract_state)

    def _describe(self, journal: Journal, config_text: str) -> None:
        run = self._run
        if run.starts_over:
            run.folder.remove_run()
        if not self._start:
            run.folder.write_vocabulary(
                run.corpus.vocabulary.files() if run.corpus.token_ids else {}
            )
        run.folder.write(CONFIG_FILE, config_text)
        run.folder.write(MODEL_INFO_FILE, reporting.model_info(run))
        journal.start(keep=lambda row: row["step"] <= self._start)

    @contextlib.contextmanager
    def _saving_on_error(self, step: int) -> Iterator[None]:
        """A faulty metric or evaluation example must not cost the steps since the last save."""
        try:
            yield
        except (OSError, jax.errors.JaxRuntimeError):
            raise  # These may strike one host alone, and a save needs them all.
        except Exception:
            self._save(step, {})
            self._saver.close()
            logger.warning("The evaluation failed. Step %d is saved.", step)
            raise

    def _evaluate(self, step: int) -> Scores:
        """Records each set's row, and returns each metric's mean over the sets that have it."""
        rows: list[Row] = [evaluator(self._state.variables, step) for evaluator in self._evaluators]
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

    def _weights_are_finite(self) -> bool:
        variables, parts = self._state.variables, self._run.lowering.parts
        return all(_are_finite([variables[n] for n in part.graph.variables]) for part in parts)

    def _save(self, step: int, scores: Scores) -> None:
        if not self._weights_are_finite():
            raise TrainingFailed(
                f"the weights are not finite at step {step}, and are not saved. "
                "Try a lower LEARNING_RATE."
            )
        self._reporter.publish()
        positions = self._batches.positions()
        self._saver.save(step, self._state, {i: positions[i] for i in self._saved_shards}, scores)


@jax.jit
def _are_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(array).all() for array in arrays]).all()
