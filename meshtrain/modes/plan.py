"""The `plan` mode: what a step needs on given hardware, found with no weights and no data."""

import contextlib
import json
import logging
import os
from collections.abc import Collection, Sequence
from typing import Any

from etils import epath
from rich import box
from rich.console import Console
from rich.table import Table

from meshtrain.language.errors import located
from meshtrain.modes.job import Job
from meshtrain.planning.hardware.chips import CHIPS
from meshtrain.planning.hardware.compiler import target_devices
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.report import comparison
from meshtrain.planning.report import text as report
from meshtrain.planning.report.launching import launch_command
from meshtrain.planning.report.outlook import ERROR_RANGE, check_prices
from meshtrain.planning.report.page import page
from meshtrain.planning.search.plans import Plan
from meshtrain.training.run.experiment import PLANNER_DEFAULTS
from meshtrain.training.run.precision import advice_on_precision
from meshtrain.training.run.solving import Solver, hardware_at_hand
from meshtrain.training.storage.run_folder import RunFolder

_PLANS_PRINTED = 5
_WIDTH_WITH_NO_TERMINAL = 150

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    """Searches for plans, compiles the best, prints them and writes them to the run's folder."""
    experiment = job.experiment
    check_prices(experiment.price_per_chip_hour, [x.name for x in (*CHIPS, *experiment.chips)])
    solvers = {x.name: Solver(experiment, x, job.starts_over) for x in _hardware(job)}
    all_findings = comparison.ranked([_findings(solver, job) for solver in solvers.values()])
    chosen = all_findings[0]
    command = _launch_command(job, chosen) if chosen.plans[0].fits else ""

    folder = RunFolder(epath.Path(experiment.model_dir))
    variables = solvers[chosen.hardware.name].workload.graph.all_variables
    folder.write("plan.html", page(all_findings, variables, command))
    _write_for_programs(folder, all_findings, command)
    logger.info("Wrote plan.json, plan.gin and plan.html in %s.", experiment.model_dir)
    _print(all_findings, command)


def _hardware(job: Job) -> list[Hardware]:
    experiment, names = job.experiment, job.experiment.hardware
    if not names:
        return [hardware_at_hand(job.devices, experiment)]
    names = names.split(",") if isinstance(names, str) else names
    memory_bytes = experiment.device_memory_bytes
    return [Hardware.named(name, experiment.chips).with_memory(memory_bytes) for name in names]


def _findings(solver: Solver, job: Job) -> report.Findings:
    """The plans for one kind of hardware, with the best proved if there is a compiler for it."""
    hardware, is_named = solver.planner.hardware, bool(job.experiment.hardware)
    with located(hardware.name) if is_named else contextlib.nullcontext():
        findings = solver.search()
    if job.experiment.parallelism.max_compiles:
        if compile_for := target_devices(hardware) if is_named else job.devices:
            solver.prove(findings, compile_for)
        else:
            _warn_of_no_compiler(hardware)
    if not findings.plans[0].fits:
        findings.smallest_hardware = solver.smallest_hardware()
    findings.advice = advice_on_precision(solver, findings.plans[0])
    solver.setup.warn_of_no_gain(hardware.chip)
    return findings


def flags_beside_a_plan(job: Job, plan: Collection[str]) -> list[str]:
    """The command's settings, less these of a plan and all that only asked for one."""
    given = {flag.partition("=")[0].removeprefix("--gin."): flag for flag in job.setting_flags}
    asking = job.experiment.planner_settings
    replaced = {*plan, *PLANNER_DEFAULTS}
    flags = [x for x in job.setting_flags if x.partition("=")[0][len("--gin.") :] not in replaced]
    return flags + [
        f"--gin.{name}={PLANNER_DEFAULTS[name]}" for name in asking if name not in given
    ]


def _launch_command(job: Job, findings: report.Findings) -> str:
    """This command, with the best plan."""
    experiment, plan = job.experiment, report.settings(findings.plans[0])
    flags = flags_beside_a_plan(job, plan)
    flags += [
        f"--gin.{name}={value if value != '' else repr(value)}" for name, value in plan.items()
    ]
    hardware = findings.hardware if experiment.hardware else None
    if not hardware and findings.hardware.chip.platform == "cpu":
        flags.append(f"--cpu_devices={findings.hardware.count}")
    model_dir = experiment.model_dir.removeprefix(f"{os.getcwd()}/")
    return launch_command(hardware, flags, model_dir, needs_files=_reads_this_folder(job))


def _reads_this_folder(job: Job) -> bool:
    """Whether the settings name a module, or a file that lies below the current folder."""
    values = [flag.partition("=")[2] for flag in job.setting_flags]
    names_a_file = any(not os.path.isabs(value) and os.path.exists(value) for value in values)
    return names_a_file or "\nimport " in job.config_text or os.getcwd() in job.config_text


def _warn_of_no_compiler(hardware: Hardware) -> None:
    if not hardware.chip.topology:
        needs = "the devices themselves"
    elif hardware.chip.platform == "gpu":
        needs = "the cuda extra"
    else:
        needs = "the tpu extra"
    logger.warning("Nothing is compiled: for %s that needs %s.", hardware.name, needs)


def console() -> Console:
    """Prints a table whole, even to a file."""
    width = None if Console().is_terminal else _WIDTH_WITH_NO_TERMINAL
    return Console(markup=False, highlight=False, width=width)


def _print(all_findings: Sequence[report.Findings], command: str) -> None:
    findings = all_findings[0]
    if len(all_findings) > 1:
        table = Table(*comparison.HEADINGS, box=box.SIMPLE_HEAD, pad_edge=False)
        for each in all_findings:
            table.add_row(*comparison.cells(each))
        console().print(table)
    else:
        console().print(report.table(findings, _PLANS_PRINTED))
        print("The largest tensors at the peak of plan 1:")
        for name, byte_count in findings.plans[0].largest_tensors:
            print(f"{report.size(byte_count):>12}  {name}")
        print()
    print("\n".join(report.headline(findings)))
    if command:
        print(f"\nTo start it:\n\n{command}")


def _write_for_programs(
    folder: RunFolder, all_findings: Sequence[report.Findings], command: str
) -> None:
    """Writes `plan.json`, and `plan.gin` for the next run. Each kind compared has one too."""
    chosen = all_findings[0]
    best = chosen.plans[0]
    summary = {
        "hardware": chosen.hardware.name,
        "parameters": chosen.parameters,
        "batch_size": chosen.assumptions.batch_size,
        "lengths": chosen.assumptions.lengths,
        "steps": chosen.assumptions.steps,
        "error_range": ERROR_RANGE,
        "search_seconds": sum(findings.search_seconds for findings in all_findings),
        "command": command,
        "advice": chosen.advice,
        "plans": [_as_json(plan, findings) for findings in all_findings for plan in findings.plans],
    }
    if not best.fits:
        summary["shortfall_bytes"] = chosen.shortfall_bytes
        summary["smallest_hardware"] = chosen.smallest_hardware
    folder.write("plan.json", json.dumps(summary, indent=2) + "\n")
    folder.write("plan.gin", _as_gin(chosen))
    for findings in all_findings if len(all_findings) > 1 else ():
        folder.write(f"plan-{findings.hardware.name}.gin", _as_gin(findings))


def _as_gin(findings: report.Findings) -> str:
    best = findings.plans[0]
    comment = f"# For {findings.hardware.name!r}. It {report.verdict(best)}.\n"
    return comment + "".join(f"{name} = {x!r}\n" for name, x in report.settings(best).items())


def _as_json(plan: Plan, findings: report.Findings) -> dict[str, Any]:
    outlook = findings.outlook(plan)._asdict()
    estimates = {f"estimated_{name}": value for name, value in outlook.items() if value is not None}
    return {"hardware": findings.hardware.name, **plan.as_json(), **estimates}
