"""The command line."""

import argparse
import os
from collections.abc import Mapping, Sequence

from meshtrain.language.errors import UserError, suggest

MODES = ("train", "eval", "predict", "score", "inspect_data", "check", "plan", "place", "export")
_ONE_HOST_MODES = ("inspect_data", "plan", "place", "export")
_CLUSTER_FLAGS = ("coordinator_address", "process_count", "process_index")
# The modes in which each of these flags means something, and whether it is needed there.
_MODE_FLAGS = {
    "input_file": (("predict", "score"), True),
    "output_file": (("predict", "score"), False),
    "export_dir": (("export",), False),
    "start_over": (("train",), False),
}
_MODE_SETTINGS = {
    "hardware": ("plan",),
    "checkpoint_step": ("eval", "predict", "score", "export"),
    "debug_nans": ("train",),
    "profile_steps": ("train",),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "meshtrain",
        usage="meshtrain --gin_file=configs/bert.gin [--gin.NAME=VALUE ...] [flags]",
        description="Trains, evaluates and runs the model that gin files describe. "
        "--gin.NAME=VALUE sets one macro or parameter, as in --gin.TRAIN_STEPS=100.",
        allow_abbrev=False,
    )
    add = parser.add_argument

    def add_repeatable(*names: str, metavar: str, help: str) -> None:
        add(*names, action="append", default=[], metavar=metavar, help=help)

    def add_path(name: str, metavar: str, help: str) -> None:
        add(name, type=os.path.expanduser, metavar=metavar, help=help)  # A shell leaves `=~` alone.

    add_repeatable("--gin_file", metavar="FILE", help="repeatable; later files win")
    add_repeatable(
        "--gin_bindings", "--gin_param", metavar="TEXT", help="a binding in gin's syntax"
    )
    add_repeatable(
        "--gin_search_paths",
        "--gin_location_prefix",
        metavar="DIRS",
        help="comma-separated folders",
    )
    add_repeatable("--module_import", metavar="NAME", help="a module that defines tasks or models")
    add("--mode", choices=MODES, default="train", metavar="MODE", help=", ".join(MODES))
    add("--model_dir", metavar="DIR", help="the run's folder; alone, it gives the run's own config")
    add_path("--input_file", "FILE", "to predict or score: text lines or a table")
    add_path("--output_file", "FILE", "JSONL results (default: standard output)")
    add_path("--export_dir", "DIR", "where export writes (default: in the run's folder)")
    add("--tfds_data_dir", metavar="DIR", help="where TFDS data sets are")
    add("--cpu_devices", type=int, metavar="N", help="run on N simulated CPU devices")
    add("--start_over", action="store_true", default=None, help="remove the folder's run first")
    add("--multihost", action="store_true", help="find the other hosts, on TPU VMs and Slurm")
    add("--coordinator_address", metavar="HOST:PORT", help="or name the first host,")
    add("--process_count", type=int, metavar="N", help="the number of hosts,")
    add("--process_index", type=int, metavar="I", help="and this one, from 0")
    add("--host_timeout", type=int, metavar="SECONDS", help="for a missing host (default: 120)")
    return parser


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """The flags, with each `--gin.NAME=VALUE` as a pair in `overrides`."""
    parser = _parser()
    flags, unknown = parser.parse_known_args([a for a in arguments if not a.startswith("--gin.")])
    flags.overrides = []
    for argument in arguments:
        if argument.startswith("--gin."):
            name, equals, value = argument.removeprefix("--gin.").partition("=")
            if not equals:
                raise UserError(f"{argument} needs a value, as in {argument}=VALUE")
            flags.overrides.append((name, value))
    if unknown:
        name = unknown[0].partition("=")[0]
        known = [f"--{flag}" for flag in vars(flags) if flag != "overrides"]
        hint = f"Did you mean --gin.{name[2:]}?" if name[2:].isupper() else suggest(name, known)
        raise UserError(f"there is no flag {name}. {hint}")
    for flag, (modes, required) in _MODE_FLAGS.items():
        if getattr(flags, flag) is not None and flags.mode not in modes:
            raise UserError(f"--{flag} does nothing in --mode={flags.mode}; add --mode={modes[0]}")
        if getattr(flags, flag) is None and flags.mode in modes and required:
            raise UserError(f"--mode={flags.mode} needs --{flag}")
    if flags.cpu_devices is not None and flags.cpu_devices < 1:
        raise UserError("--cpu_devices must be at least 1")
    _check_cluster(flags)
    return flags


def check_mode_settings(mode: str, settings: Mapping[str, object]) -> None:
    for name, modes in _MODE_SETTINGS.items():
        if settings[name] and mode not in modes:
            raise UserError(
                f"{name.upper()} is for --mode={' or '.join(modes)}, and would do nothing in "
                f"--mode={mode}"
            )


def _check_cluster(flags: argparse.Namespace) -> None:
    given = [getattr(flags, name) is not None for name in _CLUSTER_FLAGS]
    if any(given) and not all(given):
        raise UserError(f"give all of --{', --'.join(_CLUSTER_FLAGS)}, or none")
    if all(given) and not 0 <= flags.process_index < flags.process_count:
        raise UserError("--process_index counts from 0, and must be below --process_count")
    if all(given) and not flags.coordinator_address.rpartition(":")[2].isdecimal():
        raise UserError("--coordinator_address needs a port, as in 10.0.0.1:8476")
    flags.multihost |= all(given)
    if flags.multihost and flags.mode in _ONE_HOST_MODES:
        raise UserError(f"--mode={flags.mode} runs on one host only")
    if flags.host_timeout is not None and not (flags.multihost and flags.host_timeout > 0):
        raise UserError(
            "--host_timeout is a positive number of seconds, for a run on several hosts"
        )
