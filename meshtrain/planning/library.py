"""The planner under the names that Mesh TensorFlow's users know.

`hardware` is a name such as `"v5e-64"` or a `Chip`. By default it is the kind of device at hand.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import get_args

import jax

from meshtrain.language import Graph, Shape, Tensor, UserError
from meshtrain.language.errors import check_choice, refuse
from meshtrain.language.shapes import Pairs
from meshtrain.lowering.sharding.checks import split_faults
from meshtrain.lowering.sharding.layout import Layout, LayoutRules
from meshtrain.planning.cost.schedules import ScheduleName
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.hardware.chips import Chip, Hardware, chip_of
from meshtrain.planning.hardware.measuring import measure
from meshtrain.planning.search.planner import Planner, PlanObjective
from meshtrain.planning.search.plans import Choices, Plan

_measured = functools.cache(lambda: measure(jax.local_devices()))


def _planner(
    graph: Graph,
    outputs: Iterable[Tensor],
    count: int,
    hardware: str | Chip | None,
    slots: float = 0,
    schedule: ScheduleName = "list",
) -> Planner:
    if isinstance(hardware, str):
        named = Hardware.named(hardware)
        if named.count != count:
            raise UserError(f"{hardware} has {named.count} devices, and the mesh has {count}")
        hardware = named.chip
    chip = (
        hardware or chip_of(jax.devices()[0]) or dataclasses.replace(_measured(), island_size=count)
    )
    workload = Workload.of(graph, outputs, slots)
    if not (workload.outputs or workload.losses):
        raise UserError("there is nothing to plan for: give outputs, or call add_loss")
    return Planner(workload, Hardware(chip, count), schedule)


class MemoryEstimator:
    """The step that computes `outputs` and, if there is a loss, every variable's gradient.

    Args:
        slots: The optimizer's state, in copies of the variables: 2 for Adam.
        schedule: `"creation"` runs operations as they were made; `"list"` frees memory first.
    """

    def __init__(
        self,
        graph: Graph,
        mesh_shape: Pairs,
        outputs: Iterable[Tensor] = (),
        *,
        hardware: str | Chip | None = None,
        slots: float = 0,
        schedule: ScheduleName = "list",
    ) -> None:
        self.graph, self.mesh_shape = graph, Shape(mesh_shape)
        self._planner = _planner(graph, outputs, self.mesh_shape.size, hardware, slots, schedule)

    def estimate(
        self,
        layout: Pairs = "",
        storage_layout: Pairs = "",
        remat: str = "none",
        microbatches: int = 1,
    ) -> Plan:
        rules = Layout(self.mesh_shape, LayoutRules(layout), LayoutRules(storage_layout))
        refuse(list(split_faults(self.graph, rules)))
        choices = Choices(self.mesh_shape, layout, storage_layout, remat, microbatches)
        return self._planner.estimate(choices)


class LayoutOptimizer:
    """Finds the layout with the least step time that fits or, if asked, the least peak memory."""

    def __init__(
        self, memory_estimator: MemoryEstimator, objective: PlanObjective = "time"
    ) -> None:
        check_choice("objective", objective, get_args(PlanObjective))
        self._estimator, self._objective = memory_estimator, objective

    def solve(self) -> LayoutRules:
        fixed = Choices(self._estimator.mesh_shape, None, "", "none", 1)
        return LayoutRules(
            self._estimator._planner.search(fixed, self._objective, count=1)[0].layout
        )

    def evaluate_layout(self, layout: Pairs) -> float:
        """The objective: estimated seconds a step, or peak bytes a device."""
        plan = self._estimator.estimate(layout)
        return (
            plan.estimated_step_seconds if self._objective == "time" else plan.estimated_peak_bytes
        )


def layout(
    graph: Graph,
    mesh_shape: Pairs,
    outputs: Iterable[Tensor] = (),
    *,
    objective: PlanObjective = "time",
    hardware: str | Chip | None = None,
) -> LayoutRules:
    return LayoutOptimizer(
        MemoryEstimator(graph, mesh_shape, outputs, hardware=hardware), objective
    ).solve()


def layout_and_mesh_shape(
    graph: Graph,
    num_devices: int,
    outputs: Iterable[Tensor] = (),
    max_mesh_shape_dimensions: int = 2,
    *,
    objective: PlanObjective = "time",
    hardware: str | Chip | None = None,
) -> tuple[LayoutRules, Shape]:
    planner = _planner(graph, outputs, num_devices, hardware)
    fixed = Choices(None, None, "", "none", 1)
    (best,) = planner.search(fixed, objective, max_mesh_shape_dimensions, count=1)
    return LayoutRules(best.layout), Shape(best.mesh_shape)
