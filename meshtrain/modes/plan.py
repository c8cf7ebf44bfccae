"""The `plan` mode: what a step needs on given hardware, found with no weights and no data."""

import json
import logging

from etils import epath
from rich.console import Console

from meshtrain.modes.job import Job
from meshtrain.planning.hardware.chips import Hardware
from meshtrain.planning.hardware.compiler import target_devices
from meshtrain.planning.report import text as report
from meshtrain.planning.report.page import page
from meshtrain.training.run.solving import Solver, hardware_at_hand
from meshtrain.training.storage.run_folder import RunFolder

_PLANS_PRINTED = 5
_WIDTH_WITH_NO_TERMINAL = 150

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    """Searches for plans, compiles the best, prints them and writes them to the run's folder."""
    experiment, devices = job.experiment, job.devices
    if experiment.hardware:
        hardware = Hardware.named(experiment.hardware, experiment.chips)
        hardware = hardware.with_memory(experiment.device_memory_bytes)
    else:
        hardware = hardware_at_hand(devices, experiment)
    solver = Solver(experiment, hardware, job.starts_over)
    findings = solver.search()

    if experiment.parallelism.max_compiles:
        compile_for = target_devices(hardware) if experiment.hardware else devices
        if compile_for:
            solver.prove(findings, compile_for)
        else:
            _warn_of_no_compiler(hardware)
    if not findings.plans[0].fits:
        findings.smallest_hardware = solver.smallest_hardware()

    _write(RunFolder(epath.Path(experiment.model_dir)), findings, solver)
    _print(findings)
    logger.info("Wrote plan.json, plan.gin and plan.html in %s.", experiment.model_dir)


def _warn_of_no_compiler(hardware: Hardware) -> None:
    if not hardware.chip.topology:
        needs = "the devices themselves"
    elif hardware.chip.platform == "gpu":
        needs = "the cuda extra"
    else:
        needs = "the tpu extra"
    logger.warning("Nothing is compiled: for %s that needs %s.", hardware.name, needs)


def _print(findings: report.Findings) -> None:
    width = None if Console().is_terminal else _WIDTH_WITH_NO_TERMINAL
    console = Console(markup=False, highlight=False, width=width)
    console.print(report.table(findings.plans, _PLANS_PRINTED))
    print("The largest tensors at the peak of plan 1:")
    for name, byte_count in findings.plans[0].largest_tensors:
        print(f"{report.size(byte_count):>12}  {name}")
    print()
    print("\n".join(report.headline(findings)))


def _write(folder: RunFolder, findings: report.Findings, solver: Solver) -> None:
    """Writes `plan.json` for programs, `plan.gin` for the next run, and `plan.html` for people."""
    best = findings.plans[0]
    summary = {
        "hardware": findings.hardware.name,
        "parameters": findings.parameters,
        "search_seconds": findings.search_seconds,
        "plans": [ranked.as_json() for ranked in findings.plans],
    }
    if not best.fits:
        summary["shortfall_bytes"] = findings.shortfall_bytes
        summary["smallest_hardware"] = findings.smallest_hardware
    folder.write("plan.json", json.dumps(summary, indent=2) + "\n")

    comment = f"# For {findings.hardware.name!r}. It {report.verdict(best)}.\n"
    bindings = "".join(f"{name} = {value!r}\n" for name, value in report.settings(best).items())
    folder.write("plan.gin", comment + bindings)
    folder.write("plan.html", page(findings, solver.workload.graph.all_variables))
