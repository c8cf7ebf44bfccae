"""The planner: estimates one plan for a workload, or searches for the best."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np

from meshtrain.language.errors import UserError, check_choice, refuse
from meshtrain.lowering.kernels.attention import KernelName
from meshtrain.lowering.kernels.heavy import Target
from meshtrain.lowering.sharding.checks import split_faults
from meshtrain.planning.cost.costs import Costs
from meshtrain.planning.cost.layout_arrays import Splits
from meshtrain.planning.cost.parts import MEMORY_KINDS, Buffer
from meshtrain.planning.cost.schedules import ScheduleName
from meshtrain.planning.cost.tracing.trace import Trace
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.search.best_first import BestFirstSearch, CostModels
from meshtrain.planning.search.kernels import KernelChooser
from meshtrain.planning.search.plans import Choices, Plan, PlanObjective
from meshtrain.planning.search.space import Candidate, Space

BUDGET = 40_000  # The candidates that a search looks at. A space with fewer is searched whole.
_LARGEST_TENSOR_COUNT = 5


class Planner:
    """Plans one workload on given hardware. All its figures are estimates.

    Args:
        schedule: The order in which operations are taken to run.
        attention, expert_kernel, unroll: What the step will be lowered with.
    """

    def __init__(
        self,
        workload: Workload,
        hardware: Hardware,
        schedule: ScheduleName = "list",
        attention: KernelName = "auto",
        expert_kernel: str = "auto",
        unroll: bool | None = None,
    ) -> None:
        self.workload, self.hardware, self._schedule = workload, hardware, schedule
        chip = hardware.chip
        self._unsplit = Target(
            chip.platform,
            device_kind=chip.device_kind,
            compute_capability=chip.compute_capability if chip.platform == "gpu" else 0,
            attention=attention,
            experts=expert_kernel,
            unroll=unroll,
        )
        self._kernels = KernelChooser(workload.graph, self._unsplit)
        self._traces: dict[tuple[str, Target], Trace] = {}
        programs = workload.sampling.programs if workload.sampling else ()
        self._sampling = [(Trace(x, "none", schedule, self._unsplit), runs) for x, runs in programs]

    def trace(self, remat: str, target: Target | None = None) -> Trace:
        """The step's trace under a remat policy, with the kernels of `target` or of one device."""
        target = target or self._unsplit
        if (remat, target) not in self._traces:
            self._traces[remat, target] = Trace(self.workload, remat, self._schedule, target)
        return self._traces[remat, target]

    def on(self, hardware: Hardware) -> "Planner":
        """A planner for another number of the same chips. It shares this one's traces."""
        other = copy.copy(self)
        other.hardware = hardware
        return other

    def estimate(self, choices: Choices) -> Plan:
        """The figures of one plan, all of whose settings are given."""
        space = Space(self.workload, self.hardware.count, choices, max_axes=1)
        candidate = next(space.seeds())  # With nothing free, the space has just this one.
        if not space.legal([candidate]):
            raise UserError(
                f"mesh {choices.mesh_shape} and layout {choices.layout} do not divide the model"
            )
        return self._plan(space, candidate, self._cost_models(space))

    def search(
        self,
        fixed: Choices,
        objective: PlanObjective = "time",
        max_axes: int = 3,
        count: int = 10,
        budget: int = BUDGET,
    ) -> list[Plan]:
        """Up to `count` plans, best first, no two of them alike. Those that fit come first.

        Args:
            fixed: The settings to keep. Those that are None are searched.
            max_axes: The most axes that a mesh may have.
            budget: About how many candidates to look at.
        """
        check_choice("objective", objective, get_args(PlanObjective))
        if fixed.offload is None and not self.hardware.chip.has_host:
            fixed = dataclasses.replace(fixed, offload="none")
        space = Space(self.workload, self.hardware.count, fixed, max_axes)
        cost_models = self._cost_models(space)
        search = BestFirstSearch(space, cost_models, objective, self.hardware)
        ranked = search.run(budget)
        if not ranked:
            raise UserError(
                f"no layout divides this model over {self.hardware.count} devices with at most "
                f"{max_axes} mesh axes. Make BATCH_SIZE a multiple of {self.hardware.count}, or "
                "leave more of the settings as 'auto'."
            )
        plans = [self._plan(space, x, cost_models) for x in ranked[:count]]

        # The space makes only legal rules, but it takes the user's as they are.
        faults = {plan: list(split_faults(self.workload.graph, plan.rules)) for plan in plans}
        if all(faults.values()):
            refuse(faults[plans[0]])
        return [plan for plan in plans if not faults[plan]]

    def _cost_models(self, space: Space) -> CostModels:
        batch_dims = frozenset(self.workload.graph.row_dimensions)
        shared = space.bits, batch_dims, self.hardware
        sampling = [(Costs(trace, *shared, "none"), runs) for trace, runs in self._sampling]

        @functools.cache
        def costs(remat: str, offload: str, target: Target) -> Costs:
            return Costs(self.trace(remat, target), *shared, offload, sampling)

        def groups(candidates: Sequence[Candidate]) -> Iterator[tuple[Costs, list[Candidate]]]:
            splits = Splits(space.arrays(candidates), space.bits, batch_dims)
            for target, indices in self._kernels.groups(splits).items():
                by_policy = collections.defaultdict(list)
                for candidate in map(candidates.__getitem__, indices):
                    by_policy[candidate.remat, candidate.offload].append(candidate)
                for (remat, offload), alike in by_policy.items():
                    yield costs(remat, offload, target), alike

        return groups

    def _plan(self, space: Space, candidate: Candidate, cost_models: CostModels) -> Plan:
        """A candidate with its estimates in detail, for a report."""
        ((costs, _),) = cost_models([candidate])
        layout, trace = space.arrays([candidate]), costs.trace

        buffer_bytes = costs.buffer_bytes(layout)
        memory = {kind: np.zeros(len(trace.events)) for kind in MEMORY_KINDS}  # Each [event].
        for buffer, (start, end) in trace.lives.items():
            memory[buffer.kind][start:end] += buffer_bytes[buffer]
        total = np.sum(list(memory.values()), 0)  # [event]
        peak_event, peak_bytes = int(total.argmax()), round(total.max())
        host_bytes = round(costs.host_bytes(layout)[0])
        shortage = None
        if peak_bytes > self.hardware.memory_bytes:
            shortage = "memory size"
        elif host_bytes > self.hardware.chip.host_memory_bytes:
            shortage = "host memory size"

        times = costs.times(layout)  # Each array has one entry, for the one layout.
        seconds = {"compute": float(times.compute[0])}
        seconds |= {name: float(x[0]) for name, x in times.collectives.items() if x[0]}
        if times.offload[0]:
            seconds["offload"] = float(times.offload[0])
        if self._sampling:
            seconds["sampling"] = float(times.sampling[0])
        slowest_part = _slowest_part(seconds, float(times.memory_bound[0]))
        collective_bytes = {name: round(x[0]) for name, x in times.collective_bytes.items() if x[0]}

        return Plan(
            **vars(space.choices(candidate)),
            estimated_step_seconds=float(times.step[0]),
            estimated_peak_bytes=peak_bytes,
            estimated_host_bytes=host_bytes,
            fits=shortage is None,
            limiting_factor=shortage or slowest_part,
            seconds=seconds,
            collective_bytes=collective_bytes,
            peak_bytes_by_kind={kind: round(x[peak_event]) for kind, x in memory.items()},
            largest_tensors=_largest_tensors(trace, buffer_bytes, peak_event),
            memory_over_step={kind: x.round().astype(int).tolist() for kind, x in memory.items()},
        )


def _slowest_part(seconds: dict[str, float], memory_bound_seconds: float) -> str:
    """What takes the longest: compute, memory traffic, offload or one of the collectives."""
    parts = dict(seconds)
    parts["compute"] -= memory_bound_seconds
    parts["memory traffic"] = memory_bound_seconds
    return max(parts, key=lambda name: parts[name])


def _largest_tensors(
    trace: Trace, buffer_bytes: dict[Buffer, float], event: int
) -> list[tuple[str, int]]:
    """The names and bytes of the largest buffers that are live at an event."""
    live = []
    for buffer, (start, end) in trace.lives.items():
        if start <= event < end:
            name = f"slots of {buffer.name}" if buffer.kind == "slots" else buffer.name
            live.append((name, round(buffer_bytes[buffer])))
    live.sort(key=lambda name_and_bytes: name_and_bytes[1], reverse=True)
    return live[:_LARGEST_TENSOR_COUNT]
