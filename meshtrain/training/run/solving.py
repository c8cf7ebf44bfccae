"""Settles the settings that are `'auto'`, and proves the result with the compiler."""

import contextlib
import dataclasses
import json
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from meshtrain.language import Graph, UserError
from meshtrain.lowering import LayoutRules
from meshtrain.lowering.sharding.checks import dimension_names
from meshtrain.lowering.sharding.mesh import parse_mesh_shape
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.hardware.chips import MAX_DEVICES, Chip, Hardware, chip_of
from meshtrain.planning.hardware.compiler import compile_step
from meshtrain.planning.hardware.measuring import measure
from meshtrain.planning.report import text as report
from meshtrain.planning.search.planner import BUDGET, Planner
from meshtrain.planning.search.plans import Choices, Plan
from meshtrain.training import hosts
from meshtrain.training.run.experiment import Experiment, Parallelism
from meshtrain.training.run.run import Run
from meshtrain.training.run.setup import Setup
from meshtrain.training.step.slots import slot_bytes

logger = logging.getLogger(__name__)


def solved_run(
    experiment: Experiment, training: bool, devices: Sequence[Any], starts_over: bool
) -> Run:
    """The run, under the best plan that fits if any setting is `'auto'`."""
    if not experiment.parallelism.free:
        return Run(experiment, training, devices, starts_over)
    solver = Solver(experiment, hardware_at_hand(devices, experiment), starts_over)
    findings = solver.search()
    proves = training and experiment.parallelism.max_compiles and not experiment.debug_nans
    run = solver.prove(findings, devices) if proves else solver.run(findings.plans[0], devices)
    if run is None and findings.plans[0].fits:
        raise UserError(
            "none of the plans that were compiled fits, though others may. "
            "Raise MAX_PLAN_COMPILES, or set PLAN_OBJECTIVE=memory."
        )
    if run is None:
        solver.find_larger_hardware(findings)
        raise UserError(f"{report.headline(findings)[-1]} --mode=plan shows what takes the room.")
    best = findings.plans[0]
    chosen = ", ".join(f"{name}={value!r}" for name, value in report.settings(best).items())
    run.solution = f"{chosen}; it {report.verdict(best)}"
    if not training:  # Training has it in its summary.
        logger.info("Solved: %s.", run.solution)
    return run


def workload_of(graph: Graph, experiment: Experiment) -> Workload:
    """The training step, on a graph of the model's loss."""
    owners = experiment.update.owners(graph)
    losses, summaries = (
        [term.total for calls in terms.values() for term in calls]
        for terms in (graph.losses, graph.summaries)
    )
    slots = {name: slot_bytes(owner, graph.variables[name]) for name, owner in owners.items()}
    return Workload(graph, summaries, losses, slots)


def hardware_at_hand(devices: Sequence[Any], experiment: Experiment) -> Hardware:
    """Published figures if there are any, and else the first host's measurements."""
    if chip := chip_of(devices[0], experiment.chips):
        stats = jax.local_devices()[0].memory_stats() or {}
        limit = min(chip.memory_bytes, stats.get("bytes_limit", math.inf))
        chip = dataclasses.replace(chip, memory_bytes=limit, platform=devices[0].platform)
    else:
        chip = _measured(devices)
    hardware = Hardware(Chip(**hosts.gather(vars(chip))[0]), len(devices))
    return hardware.with_memory(experiment.device_memory_bytes)


def _measured(devices: Sequence[Any]) -> Chip:
    """Kept beside the compiled programs, so that the same command makes the same plan."""
    name = f"meshtrain-{devices[0].device_kind}-{len(devices)}-{jax.process_count()}.json"
    saved = epath.Path(jax.config.values["jax_compilation_cache_dir"]) / name
    if text := hosts.gather(saved.read_text() if saved.exists() else "")[0]:
        return Chip(**json.loads(text))
    logger.info("There are no figures for %s, so it is measured.", devices[0].device_kind)
    chip = measure(devices)
    with contextlib.suppress(OSError):
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_text(json.dumps(vars(chip)))
    return chip


class Solver:
    def __init__(self, experiment: Experiment, hardware: Hardware, starts_over: bool) -> None:
        self._experiment, self._given = experiment, experiment.parallelism
        if self._given.submeshes or self._given.placement or self._given.devices:
            raise UserError("a plan is for one mesh; unset SUBMESHES, MESH_DEVICES and PLACEMENT")
        self._setup = setup = Setup(experiment, hardware.chip.platform, starts_over)
        self._started = time.perf_counter()
        graph, _ = setup.build(setup.model.loss, setup.features, experiment.batch_size, True)
        others = self._inference_graphs() if self._given.free else []
        self.workload = dataclasses.replace(workload_of(graph, experiment), other_graphs=others)
        self.planner = Planner(self.workload, hardware, attention=self._given.attention)

    def search(self) -> report.Findings:
        """The best plans, and among them the one that the settings give with nothing solved."""
        hardware, plans = self.planner.hardware, []
        if self._given.free:
            goal = self._given.objective, self._given.max_mesh_axes
            plans = self.planner.search(self._fixed(), *goal)
        else:
            self._setup.checked_graph(hardware.count, training=True)
        try:
            own = self.planner.estimate(self._own())
        except UserError:
            if not plans:
                raise
        else:
            same = [p for p in plans if _figures(p) == _figures(own)]
            (same or [own])[0].is_own = True
            plans += [] if same else [own]
        parameters = sum(variable.shape.size for variable in self.workload.graph.all_variables)
        return report.Findings(hardware, parameters, plans, time.perf_counter() - self._started)

    def prove(self, findings: report.Findings, devices: Sequence[Any]) -> Run | None:
        """Compiles the plans in turn until one fits, and puts that one first."""
        limit = findings.hardware.chip.memory_bytes
        # An estimate is good to about a sixth, so one just over the limit may yet fit.
        hopeful = [
            p
            for p in findings.plans
            if p.estimated_peak_bytes < 1.15 * limit or not self._given.free
        ]
        found = None
        for plan in hopeful[: self._given.max_compiles]:
            logger.info("Compiling %s for %s.", plan.mesh_shape, findings.hardware.name)
            run = self.run(plan, devices)
            plan.compiled_peak_bytes, compiled = compile_step(run.train_step.lower())
            plan.fits = compiled is not None and plan.compiled_peak_bytes <= limit
            if plan.fits:
                found = run
                break
            plan.limiting_factor = "memory size"
        findings.plans.sort(
            key=lambda plan: (not plan.fits, not (plan.fits and plan.compiled_peak_bytes))
        )
        return found

    def run(self, plan: Plan, devices: Sequence[Any]) -> Run:
        settled = dataclasses.replace(self._given, **vars(plan.choices))
        experiment = dataclasses.replace(self._experiment, parallelism=settled)
        return Run(experiment, True, devices, self._setup.starts_over)

    def find_larger_hardware(self, findings: report.Findings) -> None:
        """Doubles the number of chips until, with every setting free, some plan fits."""
        hardware, least = findings.hardware, math.inf
        counts = (hardware.count << n for n in range(MAX_DEVICES.bit_length()))
        for count in (count for count in counts if count <= MAX_DEVICES):
            if count == hardware.count and len(self._given.free) == len(vars(Choices())):
                continue
            larger = Hardware(hardware.chip, count)
            try:
                (best,) = self.planner.on(larger).search(
                    Choices(), "memory", count=1, budget=BUDGET // 8
                )
            except UserError:
                return
            if best.fits:
                findings.smallest_hardware = f"{larger.name}, with every setting 'auto'"
            if best.fits or best.estimated_peak_bytes >= least:
                return
            least = best.estimated_peak_bytes

    def _fixed(self) -> Choices:
        return dataclasses.replace(self._own(), **dict.fromkeys(self._given.free))

    def _own(self) -> Choices:
        defaults = {name: getattr(Parallelism(), name) for name in self._given.free}
        own = dataclasses.replace(self._given, **defaults)
        layout = own.layout
        if layout is None:
            mesh = parse_mesh_shape(own.mesh_shape, self.planner.hardware.count)
            layout = LayoutRules(own.default_layout).restricted(
                dimension_names(self.workload.graph), mesh
            )
        return Choices(own.mesh_shape, layout, own.storage_layout, own.remat, int(own.microbatches))

    def _inference_graphs(self) -> list[Graph]:
        setup, size = self._setup, self._experiment.batch_size
        try:
            return [setup.build(setup.model.predict, setup.model.prompt_features(), size, False)[0]]
        except UserError:
            return []


def _figures(plan: Plan) -> tuple[float, int]:
    return float(f"{plan.estimated_step_seconds:.6g}"), plan.estimated_peak_bytes
