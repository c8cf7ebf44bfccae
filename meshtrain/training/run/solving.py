"""Settles the settings that are `'auto'`, and proves the result with the compiler."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from meshtrain.language import Graph, UserError
from meshtrain.language.features import feature_lengths, token_features
from meshtrain.language.graph import BATCH
from meshtrain.lowering import LayoutRules
from meshtrain.lowering.offload import OFFLOADS
from meshtrain.lowering.sharding.checks import dimension_names
from meshtrain.lowering.sharding.layout import Layout
from meshtrain.lowering.sharding.mesh import parse_mesh_shape
from meshtrain.planning.cost.compiled.timeline import timeline
from meshtrain.planning.cost.flops import training_flops
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.hardware.chips import chip_of
from meshtrain.planning.hardware.compiler import compile_step
from meshtrain.planning.hardware.machines import MAX_DEVICES, Hardware
from meshtrain.planning.hardware.timings import Timing, read_timings
from meshtrain.planning.report import text as report
from meshtrain.planning.report.evidence import evidence_for, kind_of
from meshtrain.planning.report.outlook import Assumptions
from meshtrain.planning.search.planner import BUDGET, Planner
from meshtrain.planning.search.plans import Choices, Plan
from meshtrain.training import hosts
from meshtrain.training.generation.programs import step_graph
from meshtrain.training.inference.scoring import is_own_method
from meshtrain.training.run.at_hand import hardware_at_hand
from meshtrain.training.run.experiment import Experiment, Parallelism
from meshtrain.training.run.precision import advice_on_precision
from meshtrain.training.run.run import Run
from meshtrain.training.run.sampling import compiled_sampling_peak, sampling_of
from meshtrain.training.run.setup import Setup
from meshtrain.training.step.optimizers import Rule
from meshtrain.training.step.slots import slot_bytes

# An estimate of memory is good to about a sixth, so a plan just over the limit may yet fit.
_ESTIMATE_MARGIN = 1.15

logger = logging.getLogger(__name__)


def solved_run(
    experiment: Experiment, training: bool, devices: Sequence[Any], starts_over: bool
) -> Run:
    """The run, under the best plan that fits if any setting is `'auto'`."""
    parallelism = experiment.parallelism
    if not parallelism.free:
        return Run(experiment, training, devices, starts_over)

    solver = Solver(experiment, hardware_at_hand(devices, experiment), starts_over)
    findings = solver.search()
    if training and parallelism.max_compiles and not experiment.debug_nans:
        run = solver.prove(findings, devices)
    else:
        run = solver.run(findings.plans[0], devices)

    best = findings.plans[0]
    if run is None:
        if best.fits:  # By estimate: it was not among those compiled.
            raise UserError(
                "none of the plans that were compiled fits, though others may. "
                "Raise MAX_PLAN_COMPILES, or set PLAN_OBJECTIVE=memory."
            )
        findings.smallest_hardware = solver.smallest_hardware()
        findings.advice = advice_on_precision(solver, best)
        shortfall = report.headline(findings)[-1]
        raise UserError(f"{shortfall} --mode=plan shows what takes the room.")

    chosen = ", ".join(f"{name}={value!r}" for name, value in report.settings(best).items())
    run.solution = f"{chosen}; it {report.verdict(best)}"
    if not training:  # Training has it in its summary.
        logger.info("Solved: %s.", run.solution)
    return run


def estimated_step(run: Run) -> str | None:
    """The planner's time for the run's step, in words, if it knows the hardware."""
    experiment, chip = run.experiment, chip_of(run.devices[0], run.experiment.chips)
    if chip is None or experiment.debug_nans:
        return None
    hardware = hardware_at_hand(run.devices, experiment)
    try:
        findings = Solver(experiment, hardware, starts_over=run.starts_over).search()
    except UserError:  # It is a run on several meshes.
        return None
    return findings.with_range(findings.plans[0].step_seconds, report.duration)


def workload_of(graph: Graph, experiment: Experiment) -> Workload:
    """The training step as the planner takes it, from a graph of the model's loss."""
    losses = [term.total for terms in graph.losses.values() for term in terms]
    summaries = [term.total for terms in graph.summaries.values() for term in terms]
    groups = experiment.update.groups(graph)
    sizes = {name: size for group in groups for name, size in slot_bytes(*group).items()}
    is_by_layer = all(isinstance(optimizer.rule, Rule) for optimizer, _ in groups)
    return Workload(graph, summaries, losses, sizes, updates_by_layer=is_by_layer)


class Solver:
    """Plans an experiment's training step: `search` estimates, and `prove` compiles.

    A setting is free if it is left to the planner. The user's own plan is the one in which each
    free setting has its default.
    """

    def __init__(self, experiment: Experiment, hardware: Hardware, starts_over: bool) -> None:
        parallelism = experiment.parallelism
        if parallelism.submeshes or parallelism.placement or parallelism.devices:
            raise UserError("a plan is for one mesh; unset SUBMESHES, MESH_DEVICES and PLACEMENT")
        self._experiment, self._parallelism = experiment, parallelism
        self.setup = setup = Setup(experiment, hardware.chip.platform, starts_over)
        self._started = time.perf_counter()
        graph = setup.training_graph(experiment.batch_size)
        other_graphs = self._inference_graphs() if parallelism.free else []
        if sampling := sampling_of(setup):
            other_graphs.append(sampling.programs[-1][0].graph)
        workload = workload_of(graph, experiment)
        self.workload = dataclasses.replace(workload, other_graphs=other_graphs, sampling=sampling)
        self.kind = kind_of(self.workload)
        self._timings = [Timing(*x) for x in hosts.gather(read_timings(hardware))[0]]
        self.planner = Planner(self.workload, self._corrected(hardware), **parallelism.unplanned)

    def on(self, hardware: Hardware) -> "Solver":
        """For another number of the same chips. It shares this one's traces."""
        other = copy.copy(self)
        other.planner, other._started = (
            self.planner.on(self._corrected(hardware)),
            time.perf_counter(),
        )
        return other

    def _corrected(self, hardware: Hardware) -> Hardware:
        slowdown = evidence_for(hardware, self.kind, self._timings).slowdown
        return dataclasses.replace(hardware, slowdown=slowdown)

    def search(self, budget: int = BUDGET, count: int = 10, most_axes: int = 5) -> report.Findings:
        """The best plans by estimate, with the user's own among them if it is legal."""
        hardware, parallelism = self.planner.hardware, self._parallelism
        if parallelism.free:
            plans = self.planner.search(
                self._fixed_choices(),
                parallelism.objective,
                min(parallelism.max_mesh_axes, most_axes),
                count,
                budget,
            )
            with contextlib.suppress(UserError):  # The defaults need not divide the model.
                _add_users_plan(plans, self.planner.estimate(self._users_choices()))
        else:
            self.setup.checked_graph(hardware.count, training=True)
            plans = [self.planner.estimate(self._users_choices())]
            plans[0].is_own = True
        parameters = sum(variable.shape.size for variable in self.workload.graph.all_variables)
        seconds = time.perf_counter() - self._started
        evidence = evidence_for(hardware, self.kind, self._timings)
        return report.Findings(hardware, parameters, self._assumptions, plans, evidence, seconds)

    def with_settings(self, **changes: Any) -> "Solver":
        """For the same hardware, with some fields of the experiment replaced."""
        experiment = dataclasses.replace(self._experiment, **changes)
        return Solver(experiment, self.planner.hardware, self.setup.starts_over)

    def prove(
        self, findings: report.Findings, devices: Sequence[Any], timed: bool = False
    ) -> Run | None:
        """Compiles the plans in turn until one fits. Returns its run, or None if none did.

        It writes the compiler's verdicts into the plans of `findings`, and sorts them again.
        If `timed`, a GPU's plan also gets the time of its compiled step.
        """
        hardware, limit = findings.hardware, findings.hardware.memory_bytes
        plans = list(filter(self.may_fit, findings.plans))
        proven_run = None
        for plan in plans[: self._parallelism.max_compiles]:
            logger.info("Compiling %s for %s.", plan.mesh_shape, findings.hardware.name)
            run = self.run(plan, devices)
            peak, compiled = run.compile_step(lambda x: compile_step(x.lower()))
            plan.compiled_peak_bytes = max(
                peak, compiled_sampling_peak(run) if peak <= limit else 0
            )
            plan.fits = compiled is not None and plan.compiled_peak_bytes <= limit
            if plan.fits:
                if timed and compiled and hardware.chip.platform == "gpu":
                    plan.compiled_seconds = dict(
                        timeline(compiled.as_text() or "", hardware).seconds
                    )
                proven_run = run
                break
            plan.limiting_factor = "memory size"
        findings.plans.sort(key=_proven_first)
        return proven_run

    def may_fit(self, plan: Plan) -> bool:
        """Whether a plan is worth compiling. With nothing free, the one plan is in any case."""
        hardware = self.planner.hardware
        is_near = plan.estimated_peak_bytes < _ESTIMATE_MARGIN * hardware.memory_bytes
        fits_the_host = plan.estimated_host_bytes <= hardware.chip.host_memory_bytes
        return fits_the_host and (is_near or not self._parallelism.free)

    def run(self, plan: Plan, devices: Sequence[Any], **changes: Any) -> Run:
        """The experiment's run, with a plan's settings and any `changes` to `Parallelism`."""
        settled = dataclasses.replace(self._parallelism, **vars(plan.choices), **changes)
        experiment = dataclasses.replace(self._experiment, parallelism=settled)
        return Run(experiment, True, devices, self.setup.starts_over)

    def smallest_hardware(self) -> str | None:
        """Doubles the number of chips until, with every setting free, some plan fits by estimate.

        Returns that hardware in words, or None if more chips stop helping.
        """
        count = self.planner.hardware.count
        all_free = Choices(offload=self._fixed_choices().offload)  # Offload only if it is wanted.
        if self._fixed_choices() == all_free:
            count *= 2  # This many have been searched with every setting free already.
        previous_peak = math.inf
        while count <= MAX_DEVICES:
            hardware = self.planner.hardware.with_count(count)
            planner = self.planner.on(hardware)
            try:
                (best,) = planner.search(all_free, "memory", count=1, budget=BUDGET // 8)
            except UserError:  # No layout divides the model over so many.
                return None
            if best.fits:
                return f"{hardware.name}, with every setting 'auto'"
            if best.estimated_peak_bytes >= previous_peak:
                return None
            previous_peak = best.estimated_peak_bytes
            count *= 2
        return None

    @functools.cached_property
    def _assumptions(self) -> Assumptions:
        experiment, features = self._experiment, token_features(self.setup.loss.given_features)
        lengths = {name: x.length.size for name, x in features.items() if x.holds_words}
        steps = experiment.train_steps
        if experiment.train_tokens and lengths:
            steps = math.ceil(
                experiment.train_tokens / experiment.batch_size / sum(lengths.values())
            )
        flops, price = training_flops(self.workload.graph), experiment.price_per_chip_hour
        return Assumptions(
            experiment.batch_size, lengths, flops, steps, price, experiment.deadline_hours
        )

    def _fixed_choices(self) -> Choices:
        """The settings that the search must keep, with None for each that is free."""
        return dataclasses.replace(self._users_choices(), **dict.fromkeys(self._parallelism.free))

    def _users_choices(self) -> Choices:
        """The user's settings, with the default for each that is free."""
        defaults = {name: getattr(Parallelism(), name) for name in self._parallelism.free}
        if "remat" in defaults and "activations" in OFFLOADS.get(self._parallelism.offload, ()):
            defaults["remat"] = "full"  # The default keeps nothing that could be offloaded.
        settings = dataclasses.replace(self._parallelism, **defaults)
        layout = settings.layout
        mesh_shape = parse_mesh_shape(settings.mesh_shape, self.planner.hardware.count)
        if layout is None:  # Those of the default rules that apply to this model and mesh.
            dimensions = dimension_names(self.workload.graph)
            layout = LayoutRules(settings.default_layout).restricted(dimensions, mesh_shape)
        batch_ways = Layout(mesh_shape, LayoutRules(layout), LayoutRules("")).ways_of(BATCH)
        return Choices(
            settings.mesh_shape,
            layout,
            settings.storage_layout,
            settings.remat,
            int(settings.microbatches or self.setup.microbatches_under(batch_ways)),
            settings.offload,
        )

    def _inference_graphs(self) -> list[Graph]:
        """The graph that predicts, if the model can. A solved layout must be legal for it too."""
        model, definition = self.setup.model, self.setup.definition
        rows = self._experiment.batch_size
        try:
            if is_own_method(model, "predict"):
                return [definition.build(model.predict, model.prompt_features(), rows, False)[0]]
            return [step_graph(definition, rows, feature_lengths(model.features()))[0]]
        except UserError:
            return []


def _add_users_plan(plans: list[Plan], users_plan: Plan) -> None:
    """Marks the user's plan among `plans`, or appends it.

    The search names its axes in its own way, so a plan is recognised by its estimates.
    """
    for plan in plans:
        if _estimates(plan) == _estimates(users_plan):
            plan.is_own = True
            return
    users_plan.is_own = True
    plans.append(users_plan)


def _estimates(plan: Plan) -> tuple[float, int]:
    """A plan's step time, to six digits, and its peak memory."""
    return float(f"{plan.estimated_step_seconds:.6g}"), plan.estimated_peak_bytes


def _proven_first(plan: Plan) -> int:
    """A sort key: compiled and fits, then fits by estimate, then does not fit."""
    if not plan.fits:
        return 2
    return 0 if plan.compiled_peak_bytes else 1
