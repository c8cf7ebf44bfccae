"""The `plan` mode: what a step needs on given hardware, found with no weights and no data."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from etils import epath
from rich.console import Console

from meshtrain.planning.hardware.chips import Hardware
from meshtrain.planning.hardware.compiler import target_devices
from meshtrain.planning.report import text as report
from meshtrain.planning.report.page import page
from meshtrain.training.run.experiment import Experiment
from meshtrain.training.run.solving import Solver, hardware_at_hand
from meshtrain.training.storage.run_folder import RunFolder

_PLANS_PRINTED = 5

logger = logging.getLogger(__name__)


def plan(experiment: Experiment, devices: Sequence[Any], ignores_run: bool) -> None:
    if experiment.hardware:
        hardware = Hardware.named(experiment.hardware, experiment.chips)
        hardware = hardware.with_memory(experiment.device_memory_bytes)
    else:
        hardware = hardware_at_hand(devices, experiment)
    solver = Solver(experiment, hardware, ignores_run)
    findings = solver.search()
    if experiment.parallelism.max_compiles:
        if target := target_devices(hardware) if experiment.hardware else devices:
            solver.prove(findings, target)
        else:
            extra = "cuda" if hardware.chip.platform == "gpu" else "tpu"
            needs = f"the {extra} extra" if hardware.chip.topology else "the devices themselves"
            logger.warning("Nothing is compiled: for %s that needs %s.", hardware.name, needs)
    if not findings.plans[0].fits:
        solver.find_larger_hardware(findings)
    _write(RunFolder(epath.Path(experiment.model_dir)), findings, solver)

    shown = [p for rank, p in enumerate(findings.plans) if rank < _PLANS_PRINTED or p.is_own]
    console = Console(markup=False, highlight=False, width=None if Console().is_terminal else 150)
    console.print(report.table(findings.plans, shown))
    print("The largest tensors at the peak of plan 1:")
    for name, count in findings.plans[0].largest_tensors:
        print(f"{report.size(count):>12}  {name}")
    print("", *report.headline(findings), sep="\n")
    logger.info("Wrote plan.json, plan.gin and plan.html in %s.", experiment.model_dir)


def _write(folder: RunFolder, findings: report.Findings, solver: Solver) -> None:
    best = findings.plans[0]
    summary = {
        "hardware": findings.hardware.name,
        "parameters": findings.parameters,
        "search_seconds": findings.search_seconds,
        "plans": [each.as_json() for each in findings.plans],
    }
    if not best.fits:
        summary["shortfall_bytes"] = findings.shortfall_bytes
        summary["smallest_hardware"] = findings.smallest_hardware
    bindings = [f"{name} = {value!r}\n" for name, value in report.settings(best).items()]
    note = f"# For {findings.hardware.name!r}. It {report.verdict(best)}.\n"
    folder.write("plan.json", json.dumps(summary, indent=2) + "\n")
    folder.write("plan.gin", "".join([note, *bindings]))
    folder.write("plan.html", page(findings, solver.workload.graph.all_variables))
