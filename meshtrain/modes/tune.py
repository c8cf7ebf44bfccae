"""The `tune` mode: times plans, kernels and compiler options here, and writes down the fastest."""

import dataclasses
import json
import logging
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath
from rich import box
from rich.table import Table

from meshtrain.language.errors import UserError
from meshtrain.lowering.kernels.splash import Splash
from meshtrain.modes.job import Job
from meshtrain.modes.plan import console, flags_beside_a_plan
from meshtrain.planning.hardware.timings import Timing, keep_timings
from meshtrain.planning.report import text as report
from meshtrain.training import hosts
from meshtrain.training.run.at_hand import hardware_at_hand
from meshtrain.training.run.experiment import Parallelism
from meshtrain.training.run.solving import Solver
from meshtrain.training.run.tuning import Candidate, Tuner
from meshtrain.training.storage.run_folder import RunFolder

_MOST_PLANS = 4
_HEADINGS = ("Candidate", "Plan", "Kernels", "Step", "Estimated", "MFU", "Peak", "Loss")

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    experiment = job.experiment
    solver = Solver(experiment, hardware_at_hand(job.devices, experiment), job.starts_over)
    solver.setup.corpus.check_files(training=True)
    solver.setup.corpus.dataset.make_ready(hosts.for_data())
    findings = solver.search()
    # These may be an earlier plan.gin's, so the new one must have them too.
    users, defaults = vars(experiment.parallelism), vars(Parallelism())
    tuned = [*experiment.parallelism.unplanned, "compiler_options"]
    chosen = {field: users[field] for field in tuned if users[field] != defaults[field]}
    plans = [
        Candidate(f"plan {rank}{' (yours)' * plan.is_own}", plan, chosen)
        for rank, plan in enumerate(findings.plans, 1)
        if solver.may_fit(plan) and (rank <= _MOST_PLANS or plan.is_own)
    ]
    if not plans:
        raise UserError(f"{report.headline(findings)[-1]} --mode=plan shows what takes the room.")

    tuner = Tuner(solver, experiment.parallelism, job.devices, experiment.tune_seconds)
    tuner.search(plans)
    if not tuner.ranked:
        faults = "".join(f"\n  {candidate.name}: {candidate.fault}" for candidate in tuner.tried)
        raise UserError(f"no plan could be timed:{faults}")
    if hosts.is_first():
        folder = RunFolder(epath.Path(experiment.model_dir))
        folder.write("tune.json", json.dumps(_summary(tuner, findings), indent=2) + "\n")
        folder.write("plan.gin", _as_gin(tuner.ranked[0], findings, job.config_text))
        _keep_timings([x for x in plans if x in tuner.ranked], solver)
        _print(tuner, findings)
        print(f"\n{shlex.join(_training_command(job, tuner.ranked[0]))}")


def _keep_timings(timed: Sequence[Candidate], solver: Solver) -> None:
    """What the estimates missed is put down to the kernels, since those are alike on a cluster."""
    hardware, timings = solver.planner.hardware, []
    for candidate in timed:
        compute, estimate = candidate.plan.seconds["compute"], candidate.plan.estimated_step_seconds
        measured = candidate.step_seconds or estimate
        # A step that is faster than its estimate may owe that to the links too.
        ratio = max(1 + (measured - estimate) / compute, measured / estimate)
        timings.append(Timing(solver.kind, hardware.islands, hardware.slowdown * ratio))
    if path := timings and keep_timings(hardware, timings):
        logger.info("Later plans for this chip are corrected by the timings in %s.", path)


def _summary(tuner: Tuner, findings: report.Findings) -> dict[str, Any]:
    def entry(candidate: Candidate) -> dict[str, Any]:
        seconds = candidate.step_seconds
        return {
            "name": candidate.name,
            **vars(candidate.plan.choices),
            **{
                name: repr(x) if isinstance(x, Splash) else x
                for name, x in candidate.changes.items()
            },
            "kernels": candidate.kernels,
            "measured_step_seconds": seconds,
            "estimated_step_seconds": candidate.plan.estimated_step_seconds,
            "mfu": seconds and findings.assumptions.outlook(seconds, findings.hardware).mfu,
            "compiled_peak_bytes": candidate.peak_bytes,
            "estimated_peak_bytes": candidate.plan.estimated_peak_bytes,
            "losses": [metrics["loss"] for metrics in candidate.metrics],
        }

    return {
        "hardware": findings.hardware.name,
        "candidates": [entry(candidate) for candidate in tuner.ranked],
        "rejected": [entry(x) | {"fault": x.fault} for x in tuner.tried if x.fault],
        "skipped": tuner.skipped,
    }


def _as_gin(best: Candidate, findings: report.Findings, config_text: str) -> str:
    """Each setting by its macro if the config has one, and else as a binding of `Parallelism`."""
    assert best.step_seconds
    lines = [f"# For {findings.hardware.name!r}. A step took {report.duration(best.step_seconds)}."]
    lines += [f"{name} = {value!r}" for name, value in report.settings(best.plan).items()]
    for field, value in best.changes.items():
        macro = re.search(rf"^Parallelism\.{field} = %(\w+)$", config_text, re.MULTILINE)
        name = macro[1] if macro else f"Parallelism.{field}"
        if isinstance(value, Splash):
            lines.append(f"{name} = @Splash()")
            lines += [f"Splash.{key} = {x!r}" for key, x in dataclasses.asdict(value).items()]
        else:
            lines.append(f"{name} = {value!r}")
    return "".join(f"{line}\n" for line in lines)


def _print(tuner: Tuner, findings: report.Findings) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in _HEADINGS:
        table.add_column(heading, overflow="fold", no_wrap=heading not in _HEADINGS[:2])
    for candidate in tuner.ranked:
        plan, seconds = candidate.plan, candidate.step_seconds or 0
        parts = [plan.mesh_shape, "sharded" * bool(plan.storage_layout), f"remat {plan.remat}"]
        parts += [f"{plan.microbatches} microbatches"] * (plan.microbatches > 1)
        parts += [f"offload {plan.offload}"] * (plan.offload != "none")
        table.add_row(
            candidate.name,
            ", ".join(filter(None, parts)),
            ", ".join(candidate.kernels),
            report.duration(seconds),
            report.duration(plan.estimated_step_seconds),
            f"{findings.assumptions.outlook(seconds, findings.hardware).mfu:.0%}",
            report.size(candidate.peak_bytes or 0),
            f"{candidate.metrics[-1]['loss']:.4f}",
        )
    console().print(table)
    for candidate in tuner.tried:
        if candidate.fault:
            print(f"Rejected {candidate.name}: {candidate.fault}")
    if tuner.skipped:
        print(f"TUNE_SECONDS left no time for: {'; '.join(tuner.skipped)}.")
    print(f"The fastest is {tuner.ranked[0].name}. To train with it:")


def _training_command(job: Job, best: Candidate) -> list[str]:
    folder = job.experiment.model_dir.removeprefix(f"{os.getcwd()}/")
    flags = flags_beside_a_plan(job, report.settings(best.plan))
    if not any(flag.startswith("--gin_file=") for flag in flags):
        flags.insert(0, f"--gin_file={folder}/config.gin")
    if job.devices[0].platform == "cpu":
        flags.append(f"--cpu_devices={len(job.devices) // jax.process_count()}")
    return ["meshtrain", *flags, f"--gin_file={folder}/plan.gin", f"--model_dir={folder}"]
