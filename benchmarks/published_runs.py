"""Fits the planner's efficiencies to published runs, and estimates each run with it left out.

Usage: python benchmarks/published_runs.py [--picks]

It prints the errors, and then the values for `meshtrain/planning/hardware/chips.py`. With `--picks`
it also prints the plan that the planner would choose for each run. It needs no accelerator.

The runs are in published_runs.json. Each has the plan of ours that is nearest to the expert's.
"""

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

# What is expected before any run is seen. A platform's chips share a value, but for the two with
# the larger matrix unit, whose products have their own.
PRIORS = {
    ("tpu", "efficiency"): 0.85,
    ("v6e", "efficiency"): 0.8,
    ("tpu7x", "efficiency"): 0.8,
    ("gpu", "efficiency"): 0.7,
    **{(platform, "attention_efficiency"): 0.5 for platform in ("tpu", "gpu")},
    **{(platform, "memory_efficiency"): 0.7 for platform in ("tpu", "gpu")},
    **{(platform, "exposed_fraction"): 0.2 for platform in ("tpu", "gpu")},
}
PRIOR_WEIGHT = 0.05  # A value at e times its prior costs as much as a run that is 5% off.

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
        self._costs._hardware = Hardware(chip, self.hardware.count)
        return float(self._costs.times(self._layout).step[0])


def with_values(chip: Chip, values: Values) -> Chip:
    for owner in chip.platform, chip.name:
        chip = dataclasses.replace(chip, **{k: x for (o, k), x in values.items() if o == owner})
    return chip


def fitted(cases: Sequence[Case]) -> Values:
    """The values whose estimates are nearest to the runs, by least squares of their logarithms."""
    priors = np.log(list(PRIORS.values()))

    def residuals(logs: np.ndarray) -> list[float]:
        values = dict(zip(PRIORS, np.exp(logs), strict=True))
        errors = [np.log(case.seconds(values) / case.run.seconds) for case in cases]
        return [*errors, *(PRIOR_WEIGHT * (logs - priors))]

    solution = optimize.least_squares(residuals, priors, bounds=(-5, 0), xtol=1e-3, ftol=1e-3)
    return dict(zip(PRIORS, np.exp(solution.x), strict=True))


def main() -> None:
    runs = json.loads(pathlib.Path(__file__).with_suffix(".json").read_text())
    cases, errors = [Case(Published(**run)) for run in runs], []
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
        print(f"{owner:<6}{field} = {value:.2f}")


if __name__ == "__main__":
    main()
