"""Finds what would stop a job at its start, with no device and no data.

Usage: check_flags.py HARDWARE VARIABLES ANSWER_FILE MESHTRAIN_FLAGS...

The scripts run this in the folder that the workers will have a copy of. HARDWARE may be empty.
VARIABLES are the names that --env gives. ANSWER_FILE gets two lines: the run's folder, which a gin
file may name, and the extras that the settings need.
"""

import dataclasses
import os
import pathlib
import sys
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from meshtrain.cli.environment import prepare_process
from meshtrain.cli.flags import check_mode_settings, parse_flags
from meshtrain.data.files.folders import find_files
from meshtrain.data.sources.prepared import is_prepared
from meshtrain.language.errors import UserError
from meshtrain.paths.buckets import is_in_bucket

if TYPE_CHECKING:
    from meshtrain.training.run.experiment import Experiment


class Answers(NamedTuple):
    model_dir: str = ""
    extras: str = ""  # With commas between.


def check(hardware: str, arguments: Sequence[str], variables: Sequence[str] = ()) -> Answers:
    """Raises a `UserError`. With no gin file, it has no answers."""
    # Imported here, since `prepare_process` must come before TensorFlow's import.
    from meshtrain.cli.settings.config import load_config

    flags = parse_flags(["--multihost", *arguments])
    if flags.input_file:
        _check_is_copied("--input_file", flags.input_file)
    if not flags.gin_file:
        return Answers()  # The settings are a saved run's, in a folder that may be out of reach.
    for name in flags.gin_file:
        if pathlib.Path(name).exists():  # Any other is a shipped one, or is refused below.
            _check_is_copied("--gin_file", name)
    # The run's bucket is not read here, so this machine needs no client for it.
    given, flags.model_dir = flags.model_dir, "unused" if flags.model_dir else None
    experiment, config_text, _ = load_config(flags)
    if experiment.wandb_project and {"WANDB_API_KEY", "WANDB_MODE"}.isdisjoint(variables):
        raise UserError("WANDB_PROJECT needs your key on the workers; add --env=WANDB_API_KEY")
    check_mode_settings(flags.mode, vars(experiment))
    if flags.mode in ("train", "check"):
        data = experiment.data
        for macro, paths in ("TRAIN_FILE", data.train_patterns), ("EVAL_FILE", data.eval_patterns):
            for path in paths:
                _check_is_copied(macro, _as_written(path))
        if hardware:
            _check_plan(experiment, hardware)
    needs: dict[str, object] = {"wandb": experiment.wandb_project, "eval": experiment.benchmarks}
    needs["s3"] = "s3://" in f"{config_text} {arguments}"
    extras = ",".join(name for name, is_needed in needs.items() if is_needed)
    return Answers(given or _as_written(experiment.model_dir), extras)


def _as_written(path: str) -> str:
    """An experiment's paths have been made absolute; those in this folder are relative again."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _check_is_copied(setting: str, path: str) -> None:
    """Refuses a file that the workers will not have. An absolute path may be on a mount."""
    if is_in_bucket(path):
        return
    if os.path.isabs(path):
        print(f"{setting}: {path} is not copied; every worker must have it.", file=sys.stderr)
    elif os.path.normpath(path).startswith("../"):
        raise UserError(f"{setting}: {path} is not in --files, which is all that is copied")
    elif not is_prepared(path):
        find_files(path, f"{setting} (in --files)")


def _check_plan(experiment: "Experiment", name: str) -> None:
    """Checks the mesh, layout and batch as `--mode=plan` does, with nothing compiled."""
    from meshtrain.planning.hardware.machines import Hardware
    from meshtrain.training.run.solving import Solver

    given = experiment.parallelism
    if given.submeshes or given.placement or given.devices:
        return  # The planner takes one mesh over all devices.
    hardware = Hardware.named(name, experiment.chips)
    hardware = dataclasses.replace(hardware, memory_limit=experiment.device_memory_bytes)
    with tempfile.TemporaryDirectory() as empty:
        findings = Solver(dataclasses.replace(experiment, model_dir=empty), hardware, True).search()
    if not findings.plans[0].fits:
        print(
            f"By the planner's estimate this does not fit {hardware.name}; see --mode=plan.",
            file=sys.stderr,
        )


if __name__ == "__main__":
    prepare_process(cpu_devices=None)
    try:
        answers = check(sys.argv[1], sys.argv[4:], sys.argv[2].split(","))
        pathlib.Path(sys.argv[3]).write_text("".join(f"{line}\n" for line in answers))
    except UserError as error:
        sys.exit(f"meshtrain: {error}")
