"""What the benchmarks share: an experiment from a line of settings, and its steps."""

import time
from collections.abc import Iterator

import jax

from meshtrain.cli.config import load_experiment
from meshtrain.cli.flags import parse_flags
from meshtrain.training import hosts
from meshtrain.training.experiment import Experiment
from meshtrain.training.run import Run
from meshtrain.training.step import State


def experiment_of(line: str) -> Experiment:
    words = ["MIXTURE_OR_TASK_NAME=synthetic", *line.split()]
    flags = [f"--gin.{word}" if "=" in word else f"--gin_file={word}" for word in words]
    return load_experiment(parse_flags(flags))[0]


def stepper(run: Run) -> Iterator[tuple[float, State]]:
    """Takes steps on one batch, and yields the seconds of each and the state after it."""
    step, rows = run.train_step, run.corpus.stream(run.experiment.batch_size, shards=1).read()[0]
    batch = hosts.place(rows, {name: x.sharding for name, x in step.abstract_batch.items()})
    function = step.executable()
    state, _ = jax.block_until_ready(function(step.initial_state(run.lowering.initialize()), batch))
    while True:
        start = time.perf_counter()
        state, _ = jax.block_until_ready(function(state, batch))
        yield time.perf_counter() - start, state
