"""The `plan` mode: what a step needs on given hardware, found with no weights and no data."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Collection, Sequence

from etils import epath
from rich import box
from rich.console import Console
from rich.table import Table

from meshtrain.data.files.folders import find_files
from meshtrain.data.sources.prepared import is_prepared
from meshtrain.language.errors import UserError, located
from meshtrain.modes.job import Job
from meshtrain.planning.hardware.chips import CHIPS, chip_named
from meshtrain.planning.hardware.compiler import target_devices
from meshtrain.planning.hardware.machines import Hardware, has_count
from meshtrain.planning.report import comparison
from meshtrain.planning.report import text as report
from meshtrain.planning.report.files import plan_files
from meshtrain.planning.report.launching import launch_command
from meshtrain.planning.report.outlook import check_prices
from meshtrain.planning.report.page import page
from meshtrain.planning.search.planner import BUDGET
from meshtrain.training.loop.progress import Progress
from meshtrain.training.run.at_hand import hardware_at_hand
from meshtrain.training.run.experiment import PLANNER_DEFAULTS, Experiment
from meshtrain.training.run.precision import advice_on_precision
from meshtrain.training.run.renting import best_of, survey
from meshtrain.training.run.setup import Setup
from meshtrain.training.run.solving import Solver
from meshtrain.training.storage.run_folder import RunFolder

_MOST_BYTES_TO_TOKENISE = 50e6  # That takes under a minute.
_PLANS_PRINTED = 5
_WIDTH_WITH_NO_TERMINAL = 150

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    """Searches for plans, compiles the best, prints them and writes them to the run's folder."""
    experiment = job.experiment
    check_prices(experiment.price_per_chip_hour, [x.name for x in (*CHIPS, *experiment.chips)])
    solvers: dict[report.Findings, Solver] = {}
    surveyed: list[report.Findings] = []
    for name in _hardware_names(experiment) or [""]:
        hardware = _named(name, experiment) if name else hardware_at_hand(job.devices, experiment)
        experiment = _with_steps(experiment, hardware, job.starts_over)
        solver = Solver(experiment, hardware, job.starts_over)
        solver.setup.warn_of_no_gain(hardware.chip)
        with located(name) if name else contextlib.nullcontext():
            is_open = name and not has_count(name)
            best, *others = _of_any_count(solver, job) if is_open else [_findings(solver, job)]
        solvers[best] = solver.on(best.hardware)
        surveyed += others
    all_findings = comparison.ranked(list(solvers))
    chosen = all_findings[0]
    chosen.advice = advice_on_precision(solvers[chosen], chosen.plans[0])
    command = _launch_command(job, chosen) if chosen.plans[0].fits else ""

    folder = RunFolder(epath.Path(experiment.model_dir))
    variables = solvers[chosen].workload.graph.all_variables
    folder.write("plan.html", page(all_findings, surveyed, variables, command))
    for name, text in plan_files(all_findings, surveyed, command).items():
        folder.write(name, text)
    logger.info("Wrote plan.json, plan.gin and plan.html in %s.", experiment.model_dir)
    _print(all_findings, command)


def _hardware_names(experiment: Experiment) -> list[str]:
    names = experiment.hardware or []
    names = names.split(",") if isinstance(names, str) else names
    for name in names:  # A misspelt one is refused before any search.
        _named(name, experiment)
    return list(dict.fromkeys(name.strip() for name in names))


def _named(name: str, experiment: Experiment) -> Hardware:
    """A chip with no count starts as one node or slice."""
    chip = chip_named(name, experiment.chips)
    hardware = Hardware(chip, chip.island_size) if chip else Hardware.named(name, experiment.chips)
    return dataclasses.replace(hardware, memory_limit=experiment.device_memory_bytes)


def _with_steps(experiment: Experiment, hardware: Hardware, starts_over: bool) -> Experiment:
    """With `TRAIN_EPOCHS` as steps, if the data is prepared, or is small and can be read."""
    if not experiment.train_epochs:
        return experiment
    setup = Setup(experiment, hardware.chip.platform, starts_over)
    try:
        if not (patterns := setup.corpus.data.train_patterns):
            raise UserError("a plan reads only the data of TRAIN_FILE")
        raw = find_files([x for x in patterns if not is_prepared(x)], "TRAIN_FILE")
        if sum(path.stat().length for path in raw) > _MOST_BYTES_TO_TOKENISE:
            raise UserError("the data is large; give the folder that --mode=prepare writes")
        return experiment.lasting(Progress(setup, data_has_changed=False).steps_to_train())
    except UserError as error:
        logger.warning("The steps of TRAIN_EPOCHS are not known: %s", error)
    if experiment.deadline_hours:
        raise UserError("DEADLINE_HOURS needs the run's length; set TRAIN_TOKENS or TRAIN_STEPS")
    return experiment


def _of_any_count(solver: Solver, job: Job) -> list[report.Findings]:
    """Each count that was tried, the best first.

    The best is searched further and proved. If it then is too large or too late, so is the next.
    """
    surveyed, settled = survey(solver), set()
    while (best := best_of(surveyed)) not in settled and best.plans[0].fits:
        settled.add(findings := _findings(solver.on(best.hardware), job, BUDGET // 2))
        surveyed[surveyed.index(best)] = best = findings
        if best.plans[0].fits and best.is_in_time:
            break
    return sorted(surveyed, key=lambda findings: findings is not best)


def _findings(solver: Solver, job: Job, budget: int = BUDGET) -> report.Findings:
    """The plans for one kind of hardware, with the best proved if there is a compiler for it."""
    hardware, findings = solver.planner.hardware, solver.search(budget)
    if job.experiment.parallelism.max_compiles:
        if compile_for := target_devices(hardware) if job.experiment.hardware else job.devices:
            solver.prove(findings, compile_for, timed=True)
        else:
            _warn_of_no_compiler(hardware)
    if not findings.plans[0].fits:
        findings.smallest_hardware = solver.smallest_hardware()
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
