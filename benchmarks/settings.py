"""What the benchmarks share: an experiment from a line of settings, and its steps."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from meshtrain.cli.flags import parse_flags
from meshtrain.cli.settings.config import load_config
from meshtrain.training import hosts
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.run.run import Run
from meshtrain.training.step.interface import Arrays


def flags_of(line: str) -> list[str]:
    words = ["MIXTURE_OR_TASK_NAME=synthetic", *line.split()]
    return [f"--gin.{word}" if "=" in word else f"--gin_file={word}" for word in words]


def experiment_of(line: str) -> Experiment:
    return load_config(parse_flags(flags_of(line)))[0]


def first_batch(run: Run) -> Arrays:
    rows = run.corpus.stream(run.experiment.batch_size, shards=1).read()[0]
    return hosts.place(rows, {n: x.sharding for n, x in run.train_step.abstract_batch.items()})


def stepper(run: Run) -> Iterator[tuple[float, Any]]:
    state = run.train_step.initial_state(run.lowering.initialize())
    return timed_steps(run.train_step.executable(), state, first_batch(run))


def timed_steps(step: Callable[..., Any], state: Any, batch: Any) -> Iterator[tuple[float, Any]]:
    """Takes steps on one batch, and yields the seconds of each but the first, and its state."""
    state = jax.block_until_ready(step(state, batch))[0]
    while True:
        start = time.perf_counter()
        state = jax.block_until_ready(step(state, batch))[0]
        yield time.perf_counter() - start, state
