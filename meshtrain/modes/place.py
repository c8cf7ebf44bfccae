"""The `place` mode: finds a device for each operation, and writes `placement.json`.

There are three finalists: everything on one device, the list scheduler's placement, and the best
that the controller learns on the simulator. Each that fits is timed on the real devices, and the
fastest is chosen.
"""

import json
import logging
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from meshtrain.data.rows.synthetic import RandomRows
from meshtrain.language import UserError
from meshtrain.modes.job import Job
from meshtrain.placement.learning import Controller, Learner
from meshtrain.placement.list_scheduler import list_schedule
from meshtrain.placement.simulator import Outcome, Simulator
from meshtrain.placement.submeshes import Placement
from meshtrain.placement.units import fingerprint, units_of
from meshtrain.planning.hardware.measuring import dispatch_seconds
from meshtrain.planning.report import text as report
from meshtrain.planning.search.planner import Planner
from meshtrain.training import hosts
from meshtrain.training.run.at_hand import hardware_at_hand
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.run.run import Run
from meshtrain.training.run.setup import Setup
from meshtrain.training.run.solving import workload_of

_MIN_TIMED_STEPS = 3
_MAX_TIMED_STEPS = 20
_TIMED_SHARE = 1 / 30  # Of PLACEMENT_SECONDS, for each finalist.
_SECONDS_TO_COMPILE_THE_CONTROLLER = 5.0
_PROGRESS_SECONDS = 3.0

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    """Searches for about `PLACEMENT_SECONDS`, and writes the result to the run's folder."""
    experiment, devices = job.experiment, job.devices
    deadline = time.monotonic() + experiment.placement_seconds
    if len(devices) < 2:
        raise UserError("a placement needs at least two devices; simulate some with --cpu_devices")
    experiment.parallelism.check_is_for_placement()
    finalists = _Finalists(experiment, devices)
    simulator = finalists.simulator
    listed = list_schedule(simulator)
    timing_seconds = [
        finalists.add("original", [0] * len(simulator.units)),
        finalists.add("list_scheduling", listed),
    ]

    # The last finalist has to be compiled too, and may have more segments than the others.
    stop_at = deadline - max(2 * max(timing_seconds), experiment.placement_seconds / 4)
    if time.monotonic() + _SECONDS_TO_COMPILE_THE_CONTROLLER < stop_at:
        learner = _learn(simulator, listed, experiment.seed, stop_at)
        finalists.add("learned", learner.best)
        finalists.write(learner.samples)
    else:
        logger.warning(
            "PLACEMENT_SECONDS leaves no time to learn, so the scheduler's answer stands."
        )
        finalists.add("learned", listed)
        finalists.write(samples=0)


def _learn(simulator: Simulator, start: Sequence[int], seed: int, stop_at: float) -> Learner:
    """Trains the controller until `time.monotonic()` reaches `stop_at`."""
    learner = Learner(simulator, Controller(simulator), start, seed)
    logged_at = time.monotonic()
    while time.monotonic() < stop_at:
        learner.step()
        if time.monotonic() - logged_at > _PROGRESS_SECONDS:
            logged_at = time.monotonic()
            outcome = learner.outcome
            best = report.duration(outcome.seconds) if outcome.fits else "none that fits"
            seconds_left = max(0, stop_at - logged_at)
            logger.info(
                "%7d placements simulated; best %s; %.0f s left",
                learner.samples,
                best,
                seconds_left,
            )
    return learner


class _Finalists:
    """The placements to choose from, by name. Each is a device's number for each unit."""

    def __init__(self, experiment: Experiment, devices: Sequence[Any]) -> None:
        self._experiment = experiment
        self._devices = devices
        self._microbatches = int(experiment.parallelism.microbatches or 1)
        self._setup = setup = Setup(experiment, devices[0].platform, starts_over=True)
        self._placements: dict[str, tuple[int, ...]] = {}
        # By placement, since two finalists may be the same. None is for one that does not fit.
        self._measured_seconds: dict[tuple[int, ...], float | None] = {}

        hardware = hardware_at_hand(devices, experiment)
        microbatch_size = experiment.batch_size // self._microbatches
        graph = setup.training_graph(microbatch_size)
        self._fingerprint = fingerprint(graph)
        workload = workload_of(graph, experiment)
        planner = Planner(workload, hardware, **experiment.parallelism.unplanned)
        self.simulator = Simulator(
            units=units_of(workload, planner.trace(experiment.parallelism.remat), hardware.chip),
            devices=len(devices),
            memory_bytes=hardware.memory_bytes,
            bandwidth=hardware.chip.link_bandwidth,
            dispatch_seconds=dispatch_seconds(devices),
        )

    def add(self, name: str, placement: Sequence[int]) -> float:
        """Adds a finalist, and times it if it fits. Returns the seconds that all this took."""
        started = time.monotonic()
        placement = tuple(placement)
        outcome = self.simulator(placement)
        self._placements[name] = placement
        if placement not in self._measured_seconds:
            self._measured_seconds[placement] = self._measure(placement) if outcome.fits else None
        measured = self._measured_seconds[placement]
        logger.info(
            "%-16s %d device(s), %s on the fullest, %s simulated, %s",
            name,
            len(set(placement)),
            report.size(outcome.peak_bytes),
            report.duration(self._step_seconds(outcome)),
            f"{report.duration(measured)} measured" if measured else "does not fit",
        )
        return time.monotonic() - started

    def write(self, samples: int) -> None:
        """Writes the fastest finalist, with the figures of all of them."""
        measured, outcomes = {}, {}
        for name, placement in self._placements.items():
            measured[name] = self._measured_seconds[placement]
            outcomes[name] = self.simulator(placement)
        fitting = {name: seconds for name, seconds in measured.items() if seconds}
        if not fitting:
            least = min(outcome.peak_bytes for outcome in outcomes.values())
            raise UserError(
                f"no placement was found that fits in {report.size(self.simulator.memory_bytes)} a "
                f"device; the least needs {report.size(least)}. An operation, and a stack of "
                "layers, goes to one device whole: to split those, use MESH_SHAPE='auto'."
            )

        chosen = min(fitting, key=lambda name: fitting[name])
        result = {
            "chosen": chosen,
            "measured_step_seconds": measured,
            "simulated_step_seconds": {name: self._step_seconds(x) for name, x in outcomes.items()},
            "estimated_peak_bytes": {name: round(x.peak_bytes) for name, x in outcomes.items()},
            "samples": samples,
            **self._by_operation(self._placements[chosen]).model_dump(),
        }
        folder = self._setup.folder
        folder.write("placement.json", json.dumps(result, indent=2) + "\n")
        print(f"Chose {chosen}. Train with --gin.PLACEMENT={folder.path / 'placement.json'}")

    def _step_seconds(self, outcome: Outcome) -> float:
        """The simulated time of a whole step. The simulator is given one microbatch."""
        return outcome.seconds * self._microbatches

    def _by_operation(self, placement: Sequence[int]) -> Placement:
        """The placement as training reads it: a device for each operation's name."""
        assignment = self.simulator.units.assignment(placement)
        return Placement(graph=self._fingerprint, assignment=assignment)

    def _measure(self, placement: Sequence[int]) -> float | None:
        """The seconds of a real step on random data, or None if a device runs out of memory."""
        run = Run(self._experiment, True, self._devices, True, self._by_operation(placement))
        size, token_ids = run.experiment.batch_size, run.corpus.encoder.token_ids
        rows = RandomRows(run.loss.features, token_ids, seed=0, batch_size=size).read(
            np.arange(size)
        )
        shardings = {name: x.sharding for name, x in run.train_step.abstract_batch.items()}
        batch = hosts.place(rows, shardings)
        try:
            return _median_step_seconds(run, batch)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return None


def _median_step_seconds(run: Run, batch: Any) -> float:
    step = run.train_step.executable()
    state = run.train_step.initial_state(run.lowering.initialize())
    state, _ = jax.block_until_ready(step(state, batch))  # The first step compiles.
    seconds: list[float] = []
    enough_seconds = _TIMED_SHARE * run.experiment.placement_seconds
    for _ in range(_MAX_TIMED_STEPS):
        started = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, batch))
        seconds.append(time.perf_counter() - started)
        if len(seconds) >= _MIN_TIMED_STEPS and sum(seconds) >= enough_seconds:
            break
    return statistics.median(seconds)
