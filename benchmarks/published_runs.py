"""Fits the chips' rates to published runs on XLA, and estimates each run with it left out.

Usage: python benchmarks/published_runs.py [--picks | --others]

It prints the errors, and then the figures for `chips.py` and `evidence.py` in `meshtrain/planning`.
With `--picks` it also prints the plan that the planner would choose for each run. With `--others`
it estimates the runs of trainers with kernels of their own, to which nothing is fitted.

Each run has the plan of ours that is nearest to the expert's. It needs no accelerator.
"""

import collections
import dataclasses
import functools
import json
import os
import pathlib
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np
from scipy import optimize
from settings import experiment_of

from meshtrain.planning.hardware.chips import Chip
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.search.plans import Choices
from meshtrain.planning.search.space import Space
from meshtrain.training.run.solving import Solver

# What is expected before any run is seen, and the factor by which that may be off. A platform's
# chips share a value, but those with a larger matrix unit have their own for products. A GPU's
# overlap is not fitted, since its compiler shows it. Nor is its memory's rate, which these large
# models would hardly tell.
PRIORS = {
    ("tpu", "efficiency"): (0.85, 1.15),
    ("v6e", "efficiency"): (0.8, 1.15),
    ("tpu7x", "efficiency"): (0.8, 1.15),
    ("tpu", "attention_efficiency"): (0.5, 1.25),
    ("tpu", "memory_efficiency"): (0.7, 1.5),
    ("tpu", "exposed_fraction"): (0.2, 2),
    ("tpu", "island_seconds"): (1e-3, 2),
    ("gpu", "efficiency"): (0.7, 1.15),
    ("b200", "efficiency"): (0.6, 1.15),
    ("gpu", "attention_efficiency"): (0.5, 1.25),
    ("gpu", "eight_bit_efficiency"): (0.9, 1.15),
    ("gpu", "link_efficiency"): (0.7, 1.25),
}
RUN_SPREAD = 1.05  # The same for a run, whose settings are only near ours.

Values = Mapping[tuple[str, str], float]


class Published(NamedTuple):
    name: str
    hardware: str
    settings: str
    seconds: float
    source: str


class Case:
    """One run, traced once and then estimated under any values."""

    def __init__(self, run: Published) -> None:
        self.run, self.hardware = run, Hardware.named(run.hardware)
        self.solver = Solver(experiment_of(run.settings), self.hardware, starts_over=True)
        (self.plan,) = self.solver.search().plans
        space = Space(self.solver.workload, self.hardware.count, self.plan.choices, 1)
        candidates = [next(space.seeds())]
        self._layout = space.arrays(candidates)
        ((self._costs, _),) = self.solver.planner._cost_models(space)(candidates)
        self._seconds_on = functools.cache(self._estimate)

    def seconds(self, values: Values) -> float:
        return self._seconds_on(with_values(self.hardware.chip, values))

    def _estimate(self, chip: Chip) -> float:
        self._costs._hardware = dataclasses.replace(self.hardware, chip=chip)
        return float(self._costs.times(self._layout).step[0])


def with_values(chip: Chip, values: Values) -> Chip:
    for owner in chip.platform, chip.name:
        chip = dataclasses.replace(chip, **{k: x for (o, k), x in values.items() if o == owner})
    return chip


def fitted(cases: Sequence[Case]) -> Values:
    """The values whose estimates are nearest to the runs, by least squares of their logarithms."""
    priors, spreads = np.log(list(PRIORS.values())).T

    def residuals(logs: np.ndarray) -> list[float]:
        values = dict(zip(PRIORS, np.exp(logs), strict=True))
        errors = [np.log(case.seconds(values) / case.run.seconds) for case in cases]
        return [*errors, *(np.log(RUN_SPREAD) * (logs - priors) / spreads)]

    solution = optimize.least_squares(residuals, priors, bounds=(-9, 0), xtol=1e-3, ftol=1e-3)
    return dict(zip(PRIORS, np.exp(solution.x), strict=True))


def runs_in(name: str) -> list[Published]:
    return [Published(**x) for x in json.loads(pathlib.Path(__file__).with_name(name).read_text())]


def others() -> None:
    errors = []
    for run in runs_in("other_trainers_runs.json"):
        errors.append(Case(run).plan.estimated_step_seconds / run.seconds - 1)
        print(f"| {run.name} | {run.hardware} | {run.seconds} s | {errors[-1]:+.0%} |", flush=True)
    least, low, high, most = np.quantile(errors, [0, 0.05, 0.95, 1])
    print(f"From {least:+.0%} to {most:+.0%}; 90% from {low:+.0%} to {high:+.0%}.")
    print(f"The median size of the errors is {np.median(np.abs(errors)):.1%}.")


def main() -> None:
    cases, errors = [Case(run) for run in runs_in("published_runs.json")], []
    print("| Run | Hardware | Measured | Estimated, left out | Error | As shipped |")
    for case in cases:
        run, estimate = case.run, case.seconds(fitted([x for x in cases if x is not case]))
        errors.append(estimate / run.seconds - 1)
        shipped = case.plan.estimated_step_seconds / run.seconds - 1
        row = f"| {run.name} | {run.hardware} | {run.seconds} s | {estimate:.3g} s "
        row += f"| {errors[-1]:+.0%} | {shipped:+.0%} |"
        if "--picks" in sys.argv:
            (pick,) = case.solver.planner.search(Choices(offload=None), count=1)
            ratio = pick.estimated_step_seconds / case.plan.estimated_step_seconds
            row += f" {pick.mesh_shape}, {pick.remat}, {pick.microbatches}, {pick.offload} "
            row += f"| {ratio:.2f}{'' if pick.fits else ', does not fit'} |"
            if not case.plan.fits:
                gigabytes = case.plan.estimated_peak_bytes / 1e9
                row += f" The expert's needs {gigabytes:.1f} GB, and does not fit."
        print(row, flush=True)
    print(f"From {min(errors):+.1%} to {max(errors):+.1%}; median {np.median(np.abs(errors)):.1%}.")
    for (owner, field), value in fitted(cases).items():
        print(f"{owner:<6}{field} = {value:.2g}")
    print(dict(collections.Counter((x.hardware.chip.name, x.solver.kind) for x in cases)))


if __name__ == "__main__":
    others() if "--others" in sys.argv else main()
