"""The planner as a library, under the names that Mesh TensorFlow's users know."""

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
from meshtrain.planning.hardware.chips import Chip, chip_of
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.hardware.measuring import measure
from meshtrain.planning.search.planner import Planner
from meshtrain.planning.search.plans import Choices, Plan, PlanObjective


class MemoryEstimator:
    """Estimates the memory and the time of one step under any layout, without running it.

    The step computes `outputs`. If there is a loss, it also computes every variable's gradient.
    A loss is a scalar float among `outputs`, or whatever was given to `mt.add_loss`.

    Example:
        >>> with mt.Graph() as graph:
        ...     x = mt.placeholder("x", "batch:64,io:1024")
        ...     loss = mt.reduce_mean(mt.layers.dense(x, "hidden:65536"))
        >>> estimator = mt.MemoryEstimator(graph, "all:8", [loss], hardware="v5e-8", slots=2)
        >>> estimator.estimate("hidden:all").fits
        True

    Args:
        mesh_shape: The mesh's axes and their sizes, such as `"x:4,y:2"`.
        hardware: A name such as `"v5e-64"`, with as many devices as the mesh, or a `Chip`. By
            default it is the kind of device at hand, which is measured if it is not a known one.
        slots: The optimizer state, in copies of the variables: 2 for Adam.
        schedule: The order of operations. `"creation"` is the order in which they were made.
            `"list"` runs first those that free the most memory.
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
        """The estimates for one layout. One that cannot split the graph raises `UserError`.

        The result has `estimated_peak_bytes` for one device, `estimated_step_seconds` and `fits`.
        Their parts are in `peak_bytes_by_kind`, `largest_tensors` and `seconds`.

        Example, with the class's `estimator`:
            >>> estimator.estimate("batch:all").peak_bytes_by_kind["variables"]
            268697600
            >>> fsdp = estimator.estimate("batch:all", storage_layout="hidden:all")
            >>> fsdp.peak_bytes_by_kind["variables"]
            33587200

        Args:
            layout: Which mesh axes split which dimensions, such as `"batch:x,hidden:y"`.
            storage_layout: Further rules for variables while they are stored (FSDP).
            remat: What a loop keeps for the backward pass. From the most to the least, it is
                `"none"`, `"projections"`, `"attention"`, `"qkv"` or `"full"`.
            microbatches: The number of parts in which the batch is run.
        """
        rules = Layout(self.mesh_shape, LayoutRules(layout), LayoutRules(storage_layout))
        refuse(list(split_faults(self.graph, rules)))
        choices = Choices(self.mesh_shape, layout, storage_layout, remat, microbatches)
        return self._planner.estimate(choices)


class LayoutOptimizer:
    """Finds the best layout for the graph and the mesh of a `MemoryEstimator`.

    Example:
        >>> with mt.Graph() as graph:
        ...     x = mt.placeholder("x", "batch:64,io:1024")
        ...     loss = mt.reduce_mean(mt.layers.dense(x, "hidden:65536"))
        >>> estimator = mt.MemoryEstimator(graph, "all:8", [loss], hardware="v5e-8")
        >>> optimizer = mt.LayoutOptimizer(estimator, objective="memory")
        >>> print(optimizer.solve())
        hidden:all

    Args:
        objective: `"time"` for the fastest step that fits, or `"memory"` for the least peak.
    """

    def __init__(
        self, memory_estimator: MemoryEstimator, objective: PlanObjective = "time"
    ) -> None:
        check_choice("objective", objective, get_args(PlanObjective))
        self._estimator, self._objective = memory_estimator, objective

    def solve(self) -> LayoutRules:
        """The best layout, with no storage rules, no remat and one microbatch.

        If none fits, it is the one with the least peak memory.

        Example, with the class's `optimizer` and `estimator`:
            >>> estimator.estimate(optimizer.solve()).fits
            True
        """
        fixed = _plain_choices(self._estimator.mesh_shape)
        (best,) = self._estimator._planner.search(fixed, self._objective, count=1)
        return LayoutRules(best.layout)

    def evaluate_layout(self, layout: Pairs) -> float:
        """The objective under a layout: estimated seconds a step, or peak bytes a device.

        Example, with the class's `optimizer`:
            >>> optimizer.evaluate_layout("hidden:all") < optimizer.evaluate_layout("batch:all")
            True
        """
        plan = self._estimator.estimate(layout)
        if self._objective == "time":
            return plan.estimated_step_seconds
        return plan.estimated_peak_bytes


def layout(
    graph: Graph,
    mesh_shape: Pairs,
    outputs: Iterable[Tensor] = (),
    *,
    objective: PlanObjective = "time",
    hardware: str | Chip | None = None,
) -> LayoutRules:
    """The best layout of a graph on a given mesh, by estimate.

    It counts no optimizer state. To count that, use a `MemoryEstimator` and a `LayoutOptimizer`.

    Example:
        >>> with mt.Graph() as graph:
        ...     x = mt.placeholder("x", "batch:64,io:1024")
        ...     loss = mt.reduce_mean(mt.layers.dense(x, "hidden:65536"))
        >>> print(mt.layout(graph, "all:8", [loss], hardware="v5e-8"))
        hidden:all

    Args:
        outputs: What the step computes. With a loss, it computes every variable's gradient too.
        objective: `"time"` for the fastest step that fits, or `"memory"` for the least peak.
        hardware: A name such as `"v5e-64"`, or a `Chip`. By default, the kind of device at hand.
    """
    estimator = MemoryEstimator(graph, mesh_shape, outputs, hardware=hardware)
    return LayoutOptimizer(estimator, objective).solve()


def layout_and_mesh_shape(
    graph: Graph,
    num_devices: int,
    outputs: Iterable[Tensor] = (),
    max_mesh_shape_dimensions: int = 2,
    *,
    objective: PlanObjective = "time",
    hardware: str | Chip | None = None,
) -> tuple[LayoutRules, Shape]:
    """The best layout of a graph on so many devices, by estimate, and the mesh shape for it.

    Each mesh axis is named after a dimension that it splits.

    Example:
        >>> with mt.Graph() as graph:
        ...     x = mt.placeholder("x", "batch:64,io:1024")
        ...     loss = mt.reduce_mean(mt.layers.dense(x, "hidden:65536"))
        >>> rules, mesh_shape = mt.layout_and_mesh_shape(graph, 8, [loss], hardware="v5e-8")
        >>> print(rules, mesh_shape)
        hidden:hidden [hidden=8]

    Args:
        outputs: What the step computes. With a loss, it computes every variable's gradient too.
        max_mesh_shape_dimensions: The most axes that the mesh may have.
        objective: `"time"` for the fastest step that fits, or `"memory"` for the least peak.
        hardware: A name such as `"v5e-64"`, or a `Chip`. By default, the kind of device at hand.
    """
    planner = _planner(graph, outputs, num_devices, hardware)
    fixed = _plain_choices(mesh_shape=None)
    (best,) = planner.search(fixed, objective, max_mesh_shape_dimensions, count=1)
    return LayoutRules(best.layout), Shape(best.mesh_shape)


def _plain_choices(mesh_shape: Shape | None) -> Choices:
    """Leaves the layout to the search, and the mesh shape too if it is None."""
    return Choices(mesh_shape, layout=None, storage_layout="", remat="none", microbatches=1)


def _planner(
    graph: Graph,
    outputs: Iterable[Tensor],
    device_count: int,
    hardware: str | Chip | None,
    slots: float = 0,
    schedule: ScheduleName = "list",
) -> Planner:
    machines = _hardware(hardware, device_count)
    workload = Workload.of(graph, outputs, slots)
    if not (workload.outputs or workload.losses):
        raise UserError("there is nothing to plan for: give outputs, or call add_loss")
    return Planner(workload, machines, schedule)


def _hardware(hardware: str | Chip | None, device_count: int) -> Hardware:
    """What a `hardware` argument stands for."""
    if isinstance(hardware, str):
        named = Hardware.named(hardware)
        if named.count != device_count:
            raise UserError(
                f"{hardware} has {named.count} devices, and the mesh has {device_count}"
            )
        return named
    if chip := hardware or chip_of(jax.devices()[0]):
        return Hardware(chip, device_count)
    return Hardware(_measured_chip(), device_count, device_count, _measured_chip().memory_bytes)


@functools.cache
def _measured_chip() -> Chip:
    return measure(jax.local_devices())
