"""Times the planner's pick beside nine other plans, in turns, on simulated CPU devices.

Usage: python benchmarks/planner_picks.py

The others are its next four, and five spread evenly over the rest of its best forty families.
"""

import dataclasses
import statistics

import jax
from settings import experiment_of, stepper

from meshtrain.cli.environment import prepare_process
from meshtrain.planning.search.plans import Choices
from meshtrain.training.run.at_hand import hardware_at_hand
from meshtrain.training.run.solving import Solver

DEVICES, ROUNDS = 4, 15
MODELS = {
    "perceptron": "configs/mnist.gin HIDDEN_SIZE=4096 BATCH_SIZE=64",
    "wide and deep": "configs/wide_deep.gin VOCAB_SIZE=100000 BATCH_SIZE=256",
    "language model": "configs/lm.gin",
}


def main() -> None:
    prepare_process(DEVICES)
    for name, settings in MODELS.items():
        experiment = experiment_of(f"{settings} MESH_SHAPE=auto")
        solver = Solver(experiment, hardware_at_hand(jax.devices(), experiment), starts_over=True)
        ranked = solver.planner.search(Choices(), count=40)
        rest = ranked[5:]
        plans = ranked[:5] + [rest[len(rest) * n // 5] for n in range(5)]
        timers = [stepper(solver.run(plan, jax.devices())) for plan in plans]
        rounds = [[next(steps)[0] for steps in timers] for _ in range(ROUNDS)]
        medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
        print(f"{name}: the pick takes {medians[0] / min(medians):.2f} times the best measured")
        for plan, seconds in zip(plans, medians, strict=True):
            figures = f"{1000 * plan.estimated_step_seconds:7.1f} ms estimated"
            figures += f"{1000 * seconds:7.1f} ms measured"
            print(figures, *dataclasses.astuple(plan.choices), sep="  ", flush=True)


if __name__ == "__main__":
    main()
