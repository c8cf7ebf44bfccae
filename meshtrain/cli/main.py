"""The `meshtrain` command.

Whatever needs Orbax is imported inside a function, so that `--help` and a mistyped flag are quick.
"""

import argparse
import functools
import logging
import os
import signal
import socket
import sys
import traceback
from collections.abc import Sequence

import jax

from meshtrain.cli.backend import start_backend
from meshtrain.cli.environment import prepare_process
from meshtrain.cli.flags import check_mode_settings, parse_flags, setting_flags
from meshtrain.cli.logs import configure_logging
from meshtrain.language.errors import TrainingFailed, UserError
from meshtrain.modes import MODES
from meshtrain.paths.buckets import explained_bucket_errors
from meshtrain.training.device_errors import explained_device_errors
from meshtrain.training.failures import Terminated

_UNSAVED_SETTINGS = ("checkpoint_step", "debug_nans", "restart_data")  # Not in the config's text.
_ENDINGS_WITH_A_MESSAGE = (UserError, TrainingFailed, Terminated, KeyboardInterrupt)


def run() -> None:
    """The installed command's entry point."""
    sys.exit(main(sys.argv[1:]))


def main(arguments: Sequence[str]) -> int:
    """Runs the command, and returns its exit status."""
    try:
        flags = parse_flags(arguments)
        configure_logging()
        prepare_process(flags.cpu_devices)
        if flags.multihost:
            _run_on_several_hosts(flags)
        else:
            _run_mode(flags)
    except _ENDINGS_WITH_A_MESSAGE as error:
        print(f"meshtrain: {str(error) or 'interrupted'}", file=sys.stderr)
        return _exit_status(error)
    except BrokenPipeError:  # As after `| head`. Python would flush once more, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


@explained_bucket_errors()
@explained_device_errors()
def _run_mode(flags: argparse.Namespace) -> None:
    from meshtrain.cli.settings.config import changes_since_saved, fitted_to_the_data, load_config
    from meshtrain.modes.job import Job
    from meshtrain.pretrained import hub
    from meshtrain.training import hosts
    from meshtrain.training.storage.branching import branch

    mode = MODES[flags.mode]
    hub.commits.clear()
    if flags.branch_from:
        branch(flags.branch_from, flags.model_dir)
    config = load_config(flags)
    check_mode_settings(flags.mode, vars(config.experiment))
    if (
        config.experiment.hardware
    ):  # Stand-ins need only a compiler, so no accelerator is looked for.
        jax.config.update("jax_platforms", "cpu")
    if not flags.multihost:  # Several hosts have started theirs as they joined.
        start_backend(needs_accelerator=MODES[flags.mode].needs_the_accelerator)
    devices = jax.devices() if flags.multihost else jax.devices()[: flags.cpu_devices]
    experiment, config_text, _ = fitted_to_the_data(config, flags) if mode.uses_rows else config

    settings = dict(line.split(" = ", 1) for line in config_text.splitlines() if " = " in line)
    settings |= {name.upper(): getattr(experiment, name) for name in _UNSAVED_SETTINGS}
    hosts.agree(
        "their settings", settings | {"--mode": flags.mode, "--start_over": flags.start_over}
    )
    # With no gin file the settings are the run's own, and so its vocabulary is needed too.
    ignores_the_run = bool(flags.gin_file) and not mode.reads_the_run
    job = Job(
        experiment,
        config_text,
        devices,
        starts_over=bool(flags.start_over) or ignores_the_run,
        input_file=flags.input_file or "",
        output_file=flags.output_file,
        export_dir=flags.export_dir,
        output_dir=flags.output_dir or "",
        setting_flags=setting_flags(flags),
        changes_since=functools.partial(changes_since_saved, flags, config_text),
    )
    mode.load()(job)


def _run_on_several_hosts(flags: argparse.Namespace) -> None:
    """Runs the mode as one of several hosts. If it fails on any, all end with that reason."""
    from meshtrain.cli.compile_cache import configure_compile_cache
    from meshtrain.training import hosts

    hosts.join(
        flags.coordinator_address, flags.process_count, flags.process_index, flags.host_timeout
    )
    try:
        start_backend(needs_accelerator=MODES[flags.mode].needs_the_accelerator)
    except UserError as error:  # With no backend, a host has no index.
        hosts.abandon(f"on host {socket.gethostname()}: {error}", _exit_status(error))
    try:
        if not hosts.is_first():
            logging.getLogger("meshtrain").setLevel(logging.ERROR)
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        configure_compile_cache()
        _run_mode(flags)
        hosts.wait()
    except Terminated:
        raise  # Every host has raised it, so all can exit in the ordinary way.
    except BaseException as error:
        reason = str(error) or "interrupted"
        if hosts.is_about_a_lost_host(error):
            reason = f"another host has died or cannot be reached: {reason[:500]}"
        elif not isinstance(error, _ENDINGS_WITH_A_MESSAGE):
            traceback.print_exc()
        if not reason.startswith("on host "):  # It may be another host's, passed on.
            reason = f"on host {jax.process_index()}: {reason}"
        hosts.abandon(reason, _exit_status(error))


def _exit_status(error: BaseException) -> int:
    """2 for a user's mistake, the shell's status for a signal, and 1 for any other failure."""
    if isinstance(error, Terminated):
        return 128 + error.signal
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return 2 if isinstance(error, UserError) else 1
