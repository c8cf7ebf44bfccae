"""A best-first search of a space of plans.

It rates the seeds. Then it takes the most promising candidates in turn and rates their neighbours
(it *expands* them), until the budget is spent or nothing is left. The budget counts candidates and
not seconds, and nothing is random, so every host finds the same plans.
"""

import collections
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from meshtrain.lowering.offload import OFFLOADS
from meshtrain.planning.cost.costs import Costs
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.search.plans import PlanObjective
from meshtrain.planning.search.space import Candidate, Family, Space

_EXPANDED_TOGETHER = 24  # The cost model is fastest on many layouts at once.
# Each expansion in a family makes the rest of that family look this much worse. Otherwise the
# budget would go on small variations of one good plan.
_CROWDING_PENALTY = 0.05
_RESOLUTION = 1e-3  # Costs are rounded to this relative step.

# Sorts candidates into groups with one cost model: those with the same policies and kernels.
CostModels = Callable[[Sequence[Candidate]], Iterable[tuple[Costs, list[Candidate]]]]


class _Rating(NamedTuple):
    """How good a candidate is. Ratings compare field by field, and less is better."""

    overflow: float  # The peak bytes if it does not fit, and else 0.
    cost: float  # Seconds or bytes, whichever is the objective.
    rule_count: int  # Of two that are as good, the simpler wins.
    other_cost: float


class _Waiting(NamedTuple):
    """A candidate that is yet to be expanded. The lowest `priority` goes first."""

    priority: float  # `base_priority` with the penalty for `expansions`.
    base_priority: float
    expansions: int  # Those of its family, when `priority` was worked out.
    candidate: Candidate


class BestFirstSearch:
    """One search."""

    def __init__(
        self, space: Space, cost_models: CostModels, objective: PlanObjective, hardware: Hardware
    ) -> None:
        self._space, self._cost_models = space, cost_models
        self._objective, self._hardware = objective, hardware
        self._seen: set[Candidate] = set()
        self._frontier: list[_Waiting] = []  # A heap.
        self._best: dict[Family, tuple[_Rating, Candidate]] = {}
        self._expansions: collections.Counter[Family] = collections.Counter()

    def run(self, budget: int) -> list[Candidate]:
        """Looks at about `budget` candidates. Returns the best of each family, best first."""
        self._rate(itertools.islice(self._space.seeds(), budget // 2))
        while self._frontier and len(self._seen) < budget:
            promising = self._pop_most_promising()
            self._rate(itertools.chain.from_iterable(map(self._space.neighbours, promising)))
        return [candidate for _, candidate in sorted(self._best.values())]

    def _pop_most_promising(self) -> list[Candidate]:
        """Takes the next candidates to expand off the frontier."""
        chosen: list[Candidate] = []
        while self._frontier and len(chosen) < _EXPANDED_TOGETHER:
            _, base_priority, known_expansions, candidate = heapq.heappop(self._frontier)
            family = self._space.family(candidate)
            expansions = self._expansions[family]
            if known_expansions < expansions:  # Its priority is out of date, so it queues again.
                priority = base_priority * (1 + _CROWDING_PENALTY * expansions)
                waiting = _Waiting(priority, base_priority, expansions, candidate)
                heapq.heappush(self._frontier, waiting)
            else:
                self._expansions[family] += 1
                chosen.append(candidate)
        return chosen

    def _rate(self, candidates: Iterable[Candidate]) -> None:
        """Estimates the time and memory of the candidates that are new and legal."""
        unseen = [x for x in dict.fromkeys(candidates) if x not in self._seen]
        self._seen.update(unseen)
        legal = self._space.legal(unseen)
        for costs, alike in self._cost_models(legal) if legal else ():
            layouts = self._space.arrays(alike)
            peaks, seconds = costs.peak_bytes(layouts), costs.times(layouts).step  # [candidate]
            # What the host has no room for would have to stay on the device.
            excess = np.maximum(
                costs.host_bytes(layouts) - self._hardware.chip.host_memory_bytes, 0
            )
            fits = (peaks <= self._hardware.memory_bytes) & (excess == 0)
            peaks += excess
            for row in zip(alike, _rounded(seconds), _rounded(peaks), fits, strict=True):
                self._record(*row)

    def _record(self, candidate: Candidate, seconds: float, peak: float, fits: bool) -> None:
        """Puts a rated candidate on the frontier, and keeps it if it is its family's best."""
        cost, other_cost = (seconds, peak) if self._objective == "time" else (peak, seconds)
        rule_count = sum(x.dims.bit_count() + x.stored_dims.bit_count() for x in candidate.axes)
        rule_count += len(OFFLOADS[candidate.offload])
        rated = _Rating(0 if fits else peak, cost, rule_count, other_cost), candidate
        family = self._space.family(candidate)
        if family not in self._best or rated < self._best[family]:
            self._best[family] = rated

        # One that does not fit may lead to one that does, so it is only put back, by its excess.
        priority = cost * max(1, peak / self._hardware.memory_bytes)
        heapq.heappush(self._frontier, _Waiting(priority, priority, 0, candidate))


def _rounded(costs: np.ndarray) -> list[float]:
    """Rounds costs, so that plans which differ only by noise tie.

    The last bits differ between processors, and all hosts must choose the same plan.
    """
    steps = np.round(np.log(costs + 1e-30) / _RESOLUTION)
    return np.exp(steps * _RESOLUTION).tolist()
