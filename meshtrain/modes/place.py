"""The `place` mode: finds a device for each operation, and times the finalists."""

import json
import logging
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from meshtrain.data.synthetic import SyntheticReader
from meshtrain.language import UserError
from meshtrain.placement.learning import Controller, Learner
from meshtrain.placement.list_scheduler import list_schedule
from meshtrain.placement.simulator import Simulator
from meshtrain.placement.submeshes import Placement
from meshtrain.placement.units import fingerprint, units_of
from meshtrain.planning.hardware.measuring import dispatch_seconds
from meshtrain.planning.report import text as report
from meshtrain.planning.search.planner import Planner
from meshtrain.training import hosts
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.run.run import Run
from meshtrain.training.run.setup import Setup
from meshtrain.training.run.solving import hardware_at_hand, workload_of

_TIMED_STEPS, _TIMED_SECONDS = 20, 2.0
_PROGRESS_SECONDS = 3.0

logger = logging.getLogger(__name__)


def place(experiment: Experiment, devices: Sequence[Any]) -> None:
    deadline = time.monotonic() + experiment.placement_seconds
    if len(devices) < 2:
        raise UserError("a placement needs at least two devices; simulate some with --cpu_devices")
    experiment.parallelism.check_is_for_placement()
    finalists = _Finalists(experiment, devices)
    simulator = finalists.simulator
    costs = [finalists.add("original", [0] * len(simulator.units))]
    costs.append(finalists.add("list_scheduling", list_schedule(simulator)))

    # The last finalist has to be compiled too, and may have more segments than the others.
    stop = deadline - max(2 * max(costs), experiment.placement_seconds / 4)
    learner = Learner(simulator, Controller(simulator), experiment.seed)
    reported = time.monotonic()
    while not learner.samples or time.monotonic() < stop:
        learner.step()
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported, best = time.monotonic(), learner.outcome
            state = report.duration(best.seconds) if best.fits else "none that fits"
            left = max(0, stop - reported)
            logger.info(
                "%7d placements simulated; best %s; %.0f s left", learner.samples, state, left
            )
    finalists.add("learned", learner.best)
    finalists.write(learner.samples)


class _Finalists:
    def __init__(self, experiment: Experiment, devices: Sequence[Any]) -> None:
        self._experiment, self._devices = experiment, devices
        self._setup = setup = Setup(experiment, devices[0].platform, starts_over=True)
        hardware = hardware_at_hand(devices, experiment)
        rows = experiment.batch_size // int(experiment.parallelism.microbatches)
        graph, _ = setup.build(setup.model.loss, setup.features, rows, True)
        self._fingerprint, workload = fingerprint(graph), workload_of(graph, experiment)
        planner = Planner(workload, hardware, attention=experiment.parallelism.attention)
        units = units_of(workload, planner.trace(experiment.parallelism.remat), hardware.chip)
        limit, bandwidth = hardware.chip.memory_bytes, hardware.chip.link_bandwidth
        self.simulator = Simulator(units, len(devices), limit, bandwidth, dispatch_seconds(devices))
        self._placements: dict[str, Sequence[int]] = {}
        self._measured: dict[tuple[int, ...], float | None] = {}

    def add(self, name: str, placement: Sequence[int]) -> float:
        """Times the placement if it fits, and returns how long that took."""
        started, outcome = time.monotonic(), self.simulator(placement)
        self._placements[name] = key = tuple(placement)
        if key not in self._measured:
            self._measured[key] = self._time(placement) if outcome.fits else None
        seconds = self._measured[key]
        logger.info(
            "%-16s %d device(s), %s on the fullest, %s simulated, %s",
            *(name, len(set(placement)), report.size(outcome.peak_bytes)),
            report.duration(self._simulated_seconds(placement)),
            f"{report.duration(seconds)} measured" if seconds else "does not fit",
        )
        return time.monotonic() - started

    def write(self, samples: int) -> None:
        measured = {name: self._measured[tuple(each)] for name, each in self._placements.items()}
        if not (fitting := {name: seconds for name, seconds in measured.items() if seconds}):
            least = min(self.simulator(each).peak_bytes for each in self._placements.values())
            raise UserError(
                f"no placement was found that fits in {report.size(self.simulator.memory_bytes)} a "
                f"device; the least needs {report.size(least)}. An operation, and a stack of "
                "layers, goes to one device whole: to split those, use MESH_SHAPE='auto'."
            )
        chosen, each = min(fitting, key=fitting.__getitem__), self._placements.items()
        result = {
            "chosen": chosen,
            "measured_step_seconds": measured,
            "simulated_step_seconds": {name: self._simulated_seconds(x) for name, x in each},
            "estimated_peak_bytes": {name: round(self.simulator(x).peak_bytes) for name, x in each},
            "samples": samples,
            **self._placement(self._placements[chosen]).model_dump(),
        }
        folder = self._setup.folder
        folder.write("placement.json", json.dumps(result, indent=2) + "\n")
        print(f"Chose {chosen}. Train with --gin.PLACEMENT={folder.path / 'placement.json'}")

    def _simulated_seconds(self, placement: Sequence[int]) -> float:
        return self.simulator(placement).seconds * int(self._experiment.parallelism.microbatches)

    def _placement(self, devices: Sequence[int]) -> Placement:
        return Placement(
            graph=self._fingerprint, assignment=self.simulator.units.assignment(devices)
        )

    def _time(self, devices: Sequence[int]) -> float | None:
        """The median of some real steps, on random data; or None if a device runs out of memory."""
        run = Run(self._experiment, True, self._devices, True, self._placement(devices))
        reader = SyntheticReader(run.features, run.corpus.token_ids, run.experiment.batch_size)
        shardings = {name: x.sharding for name, x in run.train_step.abstract_batch.items()}
        batch = hosts.place(run.corpus.rows(reader.read(np.random.default_rng(0))), shardings)
        seconds: list[float] = []
        try:
            step = run.train_step.executable()
            state = jax.block_until_ready(
                step(run.train_step.initial_state(run.lowering.initialize()), batch)
            )[0]
            while len(seconds) < _TIMED_STEPS and (
                len(seconds) < 3 or sum(seconds) < _TIMED_SECONDS
            ):
                started = time.perf_counter()
                state = jax.block_until_ready(step(state, batch))[0]
                seconds.append(time.perf_counter() - started)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return None
        return statistics.median(seconds)
