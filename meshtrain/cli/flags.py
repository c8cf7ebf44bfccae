"""The command line: meshtrain's flags, `--gin.NAME=VALUE`, and absl's flags for logging."""

import argparse
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from absl import flags as absl_flags
from absl.flags import argparse_flags

from meshtrain.cli.logs import LOGGING_FLAGS
from meshtrain.language.errors import UserError, suggest
from meshtrain.modes import MODES

_OVERRIDE_PREFIX = "--gin."
_CLUSTER_FLAGS = ("coordinator_address", "process_count", "process_index")


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """The flags, with each `--gin.NAME=VALUE` as a pair in `overrides`."""
    try:
        expanded = absl_flags.FLAGS.read_flags_from_files(list(arguments))
        ordinary = [word for word in expanded if not word.startswith(_OVERRIDE_PREFIX)]
        flags, unknown = make_parser().parse_known_args(ordinary)
    except (absl_flags.Error, UnicodeError) as error:
        raise UserError(f"cannot read the flags: {str(error).removeprefix('ERROR:: ')}") from error
    absl_flags.FLAGS.mark_as_parsed()
    if unknown:
        raise _unknown_flag(unknown[0], known=[*vars(flags), *LOGGING_FLAGS, "flagfile"])
    flags.overrides = [_override(word) for word in expanded if word.startswith(_OVERRIDE_PREFIX)]

    if flags.start_over and "--start_over" not in arguments:
        raise UserError(
            "--start_over cannot stand in a --flagfile, where it would erase the run at every "
            "resume; give it on the command line"
        )
    if flags.start_over and flags.branch_from:
        raise UserError("--start_over would remove what --branch_from copies; give one of them")
    if flags.cpu_devices is not None and flags.cpu_devices < 1:
        raise UserError("--cpu_devices must be at least 1")
    _check_mode_flags(flags)
    _check_cluster(flags)
    return flags


def make_parser() -> argparse.ArgumentParser:
    """absl's parser, with its flags for logging and none of those that libraries define."""
    inherited = absl_flags.FlagValues()
    for name in LOGGING_FLAGS:
        inherited[name] = absl_flags.FLAGS[name]
        inherited[name].unparse()  # They are global, so an earlier command's values are dropped.
    parser = argparse_flags.ArgumentParser(
        prog="meshtrain",
        usage="meshtrain --gin_file=configs/bert.gin [--gin.NAME=VALUE ...] [flags]",
        description="Trains, evaluates and runs the model that gin files describe. "
        "--gin.NAME=VALUE sets one macro or parameter, as in --gin.TRAIN_STEPS=100.",
        epilog="absl's --flagfile, --verbosity, --log_dir and --alsologtostderr work too.",
        allow_abbrev=False,
        inherited_absl_flags=inherited,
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
    add_path("--output_dir", "DIR", "where prepare writes the tokens of TRAIN_FILE")
    add("--tfds_data_dir", metavar="DIR", help="where TFDS data sets are")
    add("--cpu_devices", type=int, metavar="N", help="run on N simulated CPU devices")
    add("--start_over", action="store_true", default=None, help="remove the folder's run first")
    add("--branch_from", metavar="RUN/checkpoints/STEP", help="start --model_dir from that step")
    add("--multihost", action="store_true", help="find the other hosts, on TPU VMs and Slurm")
    add("--coordinator_address", metavar="HOST:PORT", help="or name the first host,")
    add("--process_count", type=int, metavar="N", help="the number of hosts,")
    add("--process_index", type=int, metavar="I", help="and this one, from 0")
    add("--host_timeout", type=int, metavar="SECONDS", help="for a missing or silent host")
    return parser


def setting_flags(flags: argparse.Namespace) -> list[str]:
    """The flags that give the experiment's settings, written out again, less `--model_dir`."""
    repeatable = ("gin_search_paths", "module_import", "gin_file", "gin_bindings")
    words = [f"--{name}={value}" for name in repeatable for value in getattr(flags, name)]
    if flags.tfds_data_dir:
        words.append(f"--tfds_data_dir={flags.tfds_data_dir}")
    return words + [f"{_OVERRIDE_PREFIX}{name}={value}" for name, value in flags.overrides]


def check_mode_settings(mode: str, settings: Mapping[str, object]) -> None:
    """Refuses a setting that is only for other modes. `settings` are an `Experiment`'s fields."""
    for setting, value in settings.items():
        takers = [name for name, other in MODES.items() if setting in other.settings]
        if takers and mode not in takers and value:
            raise UserError(
                f"{setting.upper()} is for --mode={' or '.join(takers)}, and would do nothing in "
                f"--mode={mode}"
            )


def _override(argument: str) -> tuple[str, str]:
    name, equals, value = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
    if not equals:
        raise UserError(f"{argument} needs a value, as in {argument}=VALUE")
    return name, value


def _unknown_flag(argument: str, known: Sequence[str]) -> UserError:
    flag = argument.partition("=")[0]
    if flag[2:].isupper():
        return UserError(f"there is no flag {flag}. Did you mean --gin.{flag[2:]}?")
    return UserError(f"there is no flag {flag}. {suggest(flag, [f'--{name}' for name in known])}")


def _check_mode_flags(flags: argparse.Namespace) -> None:
    for flag, value in vars(flags).items():
        takers = [name for name, mode in MODES.items() if flag in mode.flags]
        if takers and flags.mode not in takers and value is not None:
            raise UserError(f"--{flag} does nothing in --mode={flags.mode}; add --mode={takers[0]}")
        if flag in MODES[flags.mode].required_flags and value is None:
            raise UserError(f"--mode={flags.mode} needs --{flag}")


def _check_cluster(flags: argparse.Namespace) -> None:
    """Checks the flags for several hosts. Naming a cluster by hand sets `multihost` too."""
    named = [name for name in _CLUSTER_FLAGS if getattr(flags, name) is not None]
    if named:
        if len(named) < len(_CLUSTER_FLAGS):
            raise UserError(f"give all of --{', --'.join(_CLUSTER_FLAGS)}, or none")
        if not 0 <= flags.process_index < flags.process_count:
            raise UserError("--process_index counts from 0, and must be below --process_count")
        if not flags.coordinator_address.rpartition(":")[2].isdecimal():
            raise UserError("--coordinator_address needs a port, as in 10.0.0.1:8476")
        flags.multihost = True
    if flags.multihost and not MODES[flags.mode].takes_several_hosts:
        raise UserError(f"--mode={flags.mode} runs on one host only")
    if flags.host_timeout is not None and not (flags.multihost and flags.host_timeout > 0):
        raise UserError(
            "--host_timeout is a positive number of seconds, for a run on several hosts"
        )


def as_flags(
    gin_files: Sequence[str], model_dir: str | None, macros: Mapping[str, Any], **others: Any
) -> argparse.Namespace:
    """What the command's parser would give. That is not used, since absl's flags are global."""
    flags: dict[str, Any] = {"mode": "train", "gin_file": list(gin_files), "model_dir": model_dir}
    flags |= {name: [] for name in ("gin_bindings", "gin_search_paths", "module_import")}
    flags |= dict.fromkeys(("tfds_data_dir", "start_over", "input_file"))
    overrides = [(name, _as_text(_plain(value))) for name, value in macros.items()]
    return argparse.Namespace(**flags | others, overrides=overrides)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else repr(value)


def _plain(value: Any) -> Any:
    """The value with paths and NumPy's numbers as what gin can read."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value
