"""A best-first search of the plans, with a fixed budget, so that every host finds the same."""

import collections
import copy
import functools
import heapq
import itertools
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

import numpy as np

from meshtrain.language.errors import UserError, check_choice, refuse
from meshtrain.lowering.kernels.attention import KernelName
from meshtrain.lowering.sharding.checks import split_faults
from meshtrain.planning.cost.costs import Costs
from meshtrain.planning.cost.parts import MEMORY_KINDS
from meshtrain.planning.cost.schedules import ScheduleName
from meshtrain.planning.cost.trace import Trace
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.hardware.chips import Hardware
from meshtrain.planning.search.plans import Choices, Plan
from meshtrain.planning.search.space import Candidate, Space

PlanObjective = Literal["time", "memory"]

BUDGET = 40_000  # Candidates rated. A space with fewer is searched whole.
_WAVE = 24  # Candidates whose neighbours are rated together.
_CROWDING = 0.05  # Each look at a family of like plans puts its others this much further back.
_LARGEST_TENSORS = 5
_RESOLUTION = 1e-3


class _Rating(NamedTuple):
    overflow: float  # The peak, if it does not fit.
    objective: float
    rules: int  # Of two that are as good, the simpler.
    other_objective: float


class Planner:
    def __init__(
        self,
        workload: Workload,
        hardware: Hardware,
        schedule: ScheduleName = "list",
        attention: KernelName = "auto",
    ) -> None:
        self.workload, self.hardware = workload, hardware
        options = schedule, hardware.chip.platform, attention
        self.trace = functools.cache(lambda remat: Trace(workload, remat, *options))

    def on(self, hardware: Hardware) -> "Planner":
        """For another number of the same chips."""
        other = copy.copy(self)
        other.hardware = hardware
        return other

    def estimate(self, choices: Choices) -> Plan:
        """The figures of one plan, all of whose settings are given."""
        space = Space(self.workload, self.hardware.count, choices, 1)
        candidate = next(space.seeds())
        if not space.legal([candidate]):
            raise UserError(
                f"mesh {choices.mesh_shape} and layout {choices.layout} do not divide the model"
            )
        return self._plan(space, candidate, self._costs(space, candidate.remat))

    def search(
        self,
        fixed: Choices,
        objective: PlanObjective = "time",
        max_axes: int = 3,
        count: int = 10,
        budget: int = BUDGET,
    ) -> list[Plan]:
        """The best plan of each of the best `count` families. Those that fit come first."""
        check_choice("objective", objective, get_args(PlanObjective))
        space = Space(self.workload, self.hardware.count, fixed, max_axes)
        costs = {remat: self._costs(space, remat) for remat in space.remats}
        limit = self.hardware.chip.memory_bytes
        seen: set[Candidate] = set()
        best: dict[object, tuple[_Rating, Candidate]] = {}
        looks: collections.Counter[object] = collections.Counter()
        frontier: list[tuple[float, float, int, Candidate]] = []

        def rate(candidates: Iterable[Candidate]) -> None:
            fresh = [c for c in dict.fromkeys(candidates) if c not in seen]
            seen.update(fresh)
            for remat, cost in costs.items():
                if group := space.legal([c for c in fresh if c.remat == remat]):
                    layouts = space.arrays(group)
                    peaks, seconds = cost.peak_bytes(layouts), cost.times(layouts).step
                    rounded = _rounded(seconds), _rounded(peaks)
                    for figures in zip(group, *rounded, peaks > limit, strict=True):
                        admit(*figures)

        def admit(candidate: Candidate, seconds: float, peak: float, overflows: bool) -> None:
            overflow = peak if overflows else 0
            figures = (seconds, peak) if objective == "time" else (peak, seconds)
            rules = sum(a.dims.bit_count() + a.stored_dims.bit_count() for a in candidate.axes)
            entry = _Rating(overflow, figures[0], rules, figures[1]), candidate
            family = space.family(candidate)
            best[family] = min(entry, best.get(family, entry))
            # One that does not fit may still lead to one that does.
            promise = figures[0] * max(1, peak / limit)
            heapq.heappush(frontier, (promise, promise, 0, candidate))

        rate(itertools.islice(space.seeds(), budget // 2))
        while frontier and len(seen) < budget:
            wave: list[Candidate] = []
            while frontier and len(wave) < _WAVE:
                _, promise, known, candidate = heapq.heappop(frontier)
                family = space.family(candidate)
                if known < looks[family]:
                    later = promise * (1 + _CROWDING * looks[family])
                    heapq.heappush(frontier, (later, promise, looks[family], candidate))
                else:
                    looks[family] += 1
                    wave.append(candidate)
            rate(other for candidate in wave for other in space.neighbours(candidate))
        if not best:
            raise UserError(
                f"no layout divides this model over {self.hardware.count} devices with at most "
                f"{max_axes} mesh axes. Make BATCH_SIZE a multiple of {self.hardware.count}, or "
                "leave more of the settings as 'auto'."
            )
        ranked = [candidate for *_, candidate in sorted(best.values())[:count]]
        plans = [self._plan(space, candidate, costs[candidate.remat]) for candidate in ranked]
        # The space makes only legal rules, but it takes the given ones as they are.
        faults = {plan: list(split_faults(self.workload.graph, plan.rules)) for plan in plans}
        refuse(faults[plans[0]] if all(faults.values()) else [])
        return [plan for plan in plans if not faults[plan]]

    def _costs(self, space: Space, remat: str) -> Costs:
        rows = self.workload.graph.row_dimensions
        return Costs(self.trace(remat), space.bits, rows, self.hardware)

    def _plan(self, space: Space, candidate: Candidate, costs: Costs) -> Plan:
        layout, choices = space.arrays([candidate]), space.choices(candidate)
        times, sizes = costs.times(layout), costs.buffer_bytes(layout)
        over_step = {kind: np.zeros(len(costs.events)) for kind in MEMORY_KINDS}
        for buffer, (start, end) in costs.lives.items():
            over_step[buffer.kind][start:end] += sizes[buffer]
        total = np.sum(list(over_step.values()), 0)
        moment, peak = total.argmax(), round(total.max())
        at_peak = [
            (b.name if b.kind != "slots" else f"slots of {b.name}", round(sizes[b]))
            for b, (start, end) in costs.lives.items()
            if start <= moment < end
        ]

        seconds = {"compute": float(times.compute[0])}
        seconds |= {kind: float(x[0]) for kind, x in times.collectives.items() if x[0]}
        waiting = float(times.memory_bound[0])
        factors = seconds | {"compute": seconds["compute"] - waiting, "memory traffic": waiting}
        fits = peak <= self.hardware.chip.memory_bytes
        return Plan(
            **vars(choices),
            estimated_step_seconds=float(times.step[0]),
            estimated_peak_bytes=peak,
            fits=fits,
            limiting_factor=max(factors, key=factors.__getitem__) if fits else "memory size",
            seconds=seconds,
            collective_bytes={
                kind: round(x[0]) for kind, x in times.collective_bytes.items() if x[0]
            },
            peak_bytes_by_kind={kind: round(x[moment]) for kind, x in over_step.items()},
            largest_tensors=sorted(at_peak, key=lambda pair: -pair[1])[:_LARGEST_TENSORS],
            memory_over_step={
                kind: x.round().astype(int).tolist() for kind, x in over_step.items()
            },
        )


def _rounded(figures: np.ndarray) -> list[float]:
    """A finer difference means nothing, and its last bits differ between processors."""
    return np.exp(np.round(np.log(figures + 1e-30) / _RESOLUTION) * _RESOLUTION).tolist()
