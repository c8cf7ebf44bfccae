"""The training loop."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import jax

from meshtrain.data.stream import Stream
from meshtrain.language.errors import TrainingFailed, UserError
from meshtrain.training import reporting
from meshtrain.training.evaluation import Evaluator
from meshtrain.training.prefetch import Prefetcher
from meshtrain.training.run import Run, differences
from meshtrain.training.run_folder import CONFIG_FILE, Row
from meshtrain.training.step import Arrays, State
from meshtrain.training.weights import initial_variables

DEFAULT_SHARDS = 8

logger = logging.getLogger(__name__)


def train(run: Run, config_text: str) -> None:
    """Trains up to `TRAIN_STEPS`, from the run's latest checkpoint if it has one."""
    experiment, checkpoints = run.experiment, run.checkpoints
    start = checkpoints.steps[-1] if checkpoints.steps else 0
    if start >= experiment.train_steps:
        logger.info("%s is at step %d already; raise TRAIN_STEPS to go on.", run.folder.path, start)
        return
    run.corpus.check_files(training=True)
    if not start:
        run.folder.create()
    metadata = _metadata(run, start)
    stream = _stream(run, start, metadata["data"])
    evaluators = [Evaluator(run, eval_set) for eval_set in run.corpus.eval_sets()]
    state = _initial_state(run, start)

    with contextlib.ExitStack() as stack:
        # Every check has passed, so only now is an existing run written to.
        _write_description(run, start, config_text)
        stack.enter_context(reporting.log_file(run))
        stack.callback(checkpoints.close)
        logger.info(reporting.summary(run))
        if not evaluators:
            logger.info("There is no evaluation data; give some with EVAL_FILE.")
        batches = Prefetcher(stream, run.train_step.abstract_batch)
        stack.callback(batches.close)
        train_step = run.train_step.executable()
        reporter = stack.enter_context(reporting.Reporter(run, start, config_text))

        meter = _Meter(experiment.batch_size)
        for step in range(start + 1, experiment.train_steps + 1):
            state, metrics = train_step(state, meter.fetch(batches, state))
            reporter.advance()
            log, evaluate, save = (
                step == experiment.train_steps or (period and step % period == 0)
                for period in (
                    experiment.log_period,
                    experiment.eval_period,
                    experiment.checkpoint_period,
                )
            )
            if not (log or evaluate or save):
                continue
            row = _finite_row(metrics, step)
            with meter.paused():
                if log:
                    reporter.record(row | meter.read())
                for evaluator in evaluators if evaluate else ():
                    reporter.record(evaluator(state.variables, step))
                if save:
                    masters = {v.name: v.dtype.master for v in run.lowering.graph.all_variables}
                    checkpoints.save(step, state, masters, batches.positions(), metadata)
        checkpoints.close()
        logger.info(
            "Trained to step %d. The run is in %s.", experiment.train_steps, run.folder.path
        )


def _metadata(run: Run, start: int) -> dict[str, Any]:
    """What a checkpoint must say of this run, once that is checked against the latest one."""
    experiment = run.experiment
    saved = run.checkpoints.metadata(start) if start else {}
    slots = {name: str(slot.shape) for name, slot in run.train_step.abstract_state.slots.items()}
    if start and (changes := differences(saved["slots"], slots)):
        raise UserError(
            f"{run.folder.path} was trained with another optimizer:\n{changes}\n"
            "Go back to that one, or start a new run from here with INITIAL_CHECKPOINT_PATH."
        )
    inherited = saved.get("data", {}).get("DATA_SHARDS", DEFAULT_SHARDS)
    shards = experiment.data.shards or math.gcd(experiment.batch_size, inherited)
    if experiment.batch_size % shards:
        raise UserError(f"DATA_SHARDS = {shards} must divide BATCH_SIZE = {experiment.batch_size}")
    data = {"BATCH_SIZE": experiment.batch_size, "DATA_SHARDS": shards} | run.corpus.identity()
    return {"model": run.identity, "variables": run.variable_shapes, "slots": slots, "data": data}


def _stream(run: Run, start: int, identity: dict[str, Any]) -> Stream:
    changes = start and differences(run.checkpoints.metadata(start)["data"], identity)
    if changes and not run.experiment.restart_data:
        raise UserError(
            f"the data has changed since step {start}, so the run has lost its place in it:\n"
            f"{changes}\nUndo the change, or keep the weights and read the data from its start "
            "with --gin.RESTART_DATA=True."
        )
    shards = identity["DATA_SHARDS"]
    stream = run.corpus.stream(identity["BATCH_SIZE"], shards)
    if changes:
        logger.warning("The data has changed, and is read from its start:\n%s", changes)
    elif start:
        stream.restore(run.checkpoints.restore_positions(start, range(shards)))
    return stream


def _write_description(run: Run, start: int, config_text: str) -> None:
    run.folder.create()
    if not start:
        run.folder.write_vocabulary(run.corpus.vocabulary.files() if run.corpus.token_ids else {})
    run.folder.write(CONFIG_FILE, config_text)
    run.folder.write("model-info.txt", reporting.model_info(run))


def _initial_state(run: Run, start: int) -> State:
    if start:
        logger.info("Resuming from step %d.", start)
        return run.checkpoints.restore_state(start, run.train_step.abstract_state)
    return run.train_step.initial_state(initial_variables(run))


def _finite_row(metrics: Arrays, step: int) -> Row:
    """Waits for the step to end. This is the only place where the host does."""
    row = {name: float(value) for name, value in jax.device_get(metrics).items()}
    if not math.isfinite(row["loss"] + row["gradient_norm"]):
        raise TrainingFailed(
            f"the loss or its gradient is not finite at step {step}, and nothing more is saved. "
            "Try a lower LEARNING_RATE."
        )
    return {"step": step, "split": "train"} | row


@dataclasses.dataclass
class _Meter:
    """Times the steps since it was last read."""

    batch_size: int
    steps: int = 0
    tokens: int = 0
    waited: float = 0.0
    started: float = dataclasses.field(default_factory=time.perf_counter)

    def fetch(self, batches: Prefetcher, state: State) -> Arrays:
        asked = time.perf_counter()
        fetched = batches.next()
        # A wait costs nothing if the devices are still at work when it ends.
        if state.step.is_ready():
            self.waited += time.perf_counter() - asked
        self.steps += 1
        self.tokens += fetched.tokens
        return fetched.batch

    def read(self) -> Row:
        seconds = time.perf_counter() - self.started
        row = {
            "step_seconds": seconds / self.steps,
            "input_wait_seconds": self.waited / self.steps,
            "examples_per_second": self.steps * self.batch_size / seconds,
        }
        if self.tokens:
            row["tokens_per_second"] = self.tokens / seconds
        self.started += seconds
        self.steps, self.tokens, self.waited = 0, 0, 0.0
        return row

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        pause = time.perf_counter()
        yield
        self.started += time.perf_counter() - pause
