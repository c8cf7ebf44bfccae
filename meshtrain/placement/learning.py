"""Trains the controller with REINFORCE on the simulator, and keeps the best placement it draws."""

import functools
import math
from typing import Any

import jax
import numpy as np
import optax

from meshtrain import language as mt
from meshtrain.lowering import Lowering, Mesh
from meshtrain.placement.controller import SAMPLES, decide
from meshtrain.placement.simulator import Outcome, Simulator

_LEARNING_RATE = 0.02
_BASELINE_DECAY = 0.8
_ENTROPY_WEIGHT = 0.02  # Of the mean entropy of a choice, in units of the costs' spread.
_FAILURE = 3.0  # The cost of a placement that does not fit; all on one device costs 1.


class Controller:
    """The compiled networks. One serves any number of runs on the same units and devices."""

    def __init__(self, simulator: Simulator) -> None:
        mesh = Mesh("", jax.local_devices()[:1])
        with mt.Graph() as drawing:
            drawn = decide(simulator.units, simulator.devices, given=False)
        with mt.Graph() as scoring:
            scored = decide(simulator.units, simulator.devices, given=True)
        # The networks are so small that optimising them would take longer than running them.
        lowering = Lowering(drawing, mesh, compiler_options={"xla_backend_optimization_level": 0})
        self.initialize, self.draw = lowering.initialize, lowering.compile(drawn)
        self.score = Lowering(scoring, mesh).function(scored)
        self._optimizer, placed = optax.adam(_LEARNING_RATE), lowering.sharding_of_split({})
        self.first_slots = lowering.jit(self._optimizer.init, out_shardings=placed)
        self.update = lowering.jit(self._update, out_shardings=placed)

    def _update(self, weights: Any, slots: Any, sample: Any, advantages: jax.Array) -> Any:
        """The sample is fed back in, so the gradient is that of the very one that was simulated."""

        def loss(weights: Any) -> jax.Array:
            scored = self.score(weights, sample)
            choices = sample["groups"].shape[1] + sample["devices"].shape[1]
            bonus = _ENTROPY_WEIGHT * scored.entropy / choices**0.5
            return -(advantages * scored.log_probability + bonus).mean()

        changes, slots = self._optimizer.update(jax.grad(loss)(weights), slots)
        return optax.apply_updates(weights, changes), slots


class Learner:
    def __init__(self, simulator: Simulator, controller: Controller, seed: int = 0) -> None:
        self._simulate = functools.lru_cache(10_000)(simulator)
        self._controller, self._seed = controller, seed
        self._weights = controller.initialize(seed)
        self._slots = controller.first_slots(self._weights)
        self._unit = simulator([0] * len(simulator.units)).seconds
        self._baseline: float | None = None
        self.samples = 0
        self.best: tuple[int, ...] = ()
        self.outcome = Outcome(math.inf, math.inf, False)

    def step(self) -> None:
        drawn = jax.device_get(self._controller.draw(self._weights, {}, self.samples, self._seed))
        placements = list(map(tuple, np.take_along_axis(drawn.devices, drawn.groups, 1).tolist()))
        outcomes = list(map(self._simulate, placements))
        for placement, outcome in zip(placements, outcomes, strict=True):
            if outcome.rank < self.outcome.rank:
                self.best, self.outcome = placement, outcome
        costs = np.array(
            [math.sqrt(x.seconds / self._unit) if x.fits else _FAILURE for x in outcomes]
        )
        baseline = costs.mean() if self._baseline is None else self._baseline
        self._baseline = _BASELINE_DECAY * baseline + (1 - _BASELINE_DECAY) * costs.mean()
        advantages = (baseline - costs) / (np.sqrt(np.mean((baseline - costs) ** 2)) + 1e-3)
        sample = {"groups": drawn.groups, "devices": drawn.devices}
        self._weights, self._slots = self._controller.update(
            self._weights, self._slots, sample, advantages
        )
        self.samples += SAMPLES.size
