"""The `meshtrain` command."""

import argparse
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence

import jax

from meshtrain.cli.environment import prepare_process
from meshtrain.cli.flags import check_mode_settings, parse_flags
from meshtrain.data.files.buckets import disable_listing_cache, explained_bucket_errors
from meshtrain.language.errors import TrainingFailed, UserError
from meshtrain.training.device_errors import explained_device_errors
from meshtrain.training.failures import Terminated

_HOST_TIMEOUT = 120
_WEIGHTLESS_MODES = ("check", "inspect_data", "plan")


def main(arguments: Sequence[str]) -> int:
    """Runs the command and returns its exit status: 2 for a user's mistake."""
    try:
        flags = parse_flags(arguments)
        prepare_process(flags.cpu_devices)
        disable_listing_cache()
        if flags.multihost:
            _run_on_several_hosts(flags)
        else:
            _run_mode(flags)
    except (UserError, TrainingFailed, Terminated, KeyboardInterrupt) as error:
        print(f"meshtrain: {str(error) or 'interrupted'}", file=sys.stderr)
        return _status(error)
    except BrokenPipeError:  # As after `| head`. Python would flush once more, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _status(error: BaseException) -> int:
    if isinstance(error, Terminated):
        return 128 + error.signal
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return 2 if isinstance(error, UserError) else 1


def _run_on_several_hosts(flags: argparse.Namespace) -> None:
    from meshtrain.cli.compile_cache import configure_compile_cache
    from meshtrain.training import hosts

    cluster = flags.coordinator_address, flags.process_count, flags.process_index
    hosts.join(*cluster, flags.host_timeout or _HOST_TIMEOUT)
    try:
        if not hosts.is_first():
            logging.getLogger("meshtrain").setLevel(logging.ERROR)
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        configure_compile_cache()
        _run_mode(flags)
        hosts.wait()
    except Terminated:
        raise
    except BaseException as error:
        reason = str(error) or "interrupted"
        if hosts.is_about_a_lost_host(error):
            reason = f"another host has died or cannot be reached: {reason[:500]}"
        elif not isinstance(error, UserError | TrainingFailed | KeyboardInterrupt):
            traceback.print_exc()
        if not reason.startswith("on host "):  # It may be another host's, passed on.
            reason = f"on host {jax.process_index()}: {reason}"
        hosts.abandon(reason, _status(error))


@explained_bucket_errors()
@explained_device_errors()
def _run_mode(flags: argparse.Namespace) -> None:
    # Imported here so that --help and a mistyped flag need not wait for Orbax.
    from meshtrain.cli.settings.config import load_experiment
    from meshtrain.modes import check, export, place, plan
    from meshtrain.modes import inspect_data as inspection
    from meshtrain.training import hosts
    from meshtrain.training.inference import evaluation, prediction
    from meshtrain.training.loop import train
    from meshtrain.training.run.solving import solved_run

    experiment, config_text = load_experiment(flags)
    check_mode_settings(flags.mode, vars(experiment))
    if experiment.hardware:  # Stand-ins need only a compiler, so no accelerator is looked for.
        jax.config.update("jax_platforms", "cpu")
    devices = jax.devices() if flags.multihost else jax.devices()[: flags.cpu_devices]
    # A mode that reads no weights has no use for the run that a config's folder may hold.
    is_fresh = bool(flags.start_over or (flags.gin_file and flags.mode in _WEIGHTLESS_MODES))
    if flags.mode == "plan":
        plan.plan(experiment, devices, ignores_run=is_fresh)
        return
    if flags.mode == "place":
        place.place(experiment, devices)
        return
    settings = dict(line.split(" = ", 1) for line in config_text.splitlines() if " = " in line)
    hosts.agree(
        "their settings", settings | {"--mode": flags.mode, "--start_over": flags.start_over}
    )
    run = solved_run(experiment, flags.mode in ("train", "check"), devices, is_fresh)
    hosts.agree(
        "the run folders that they see, which must be one", {"steps": run.checkpoints.steps}
    )
    match flags.mode:
        case "train":
            train.train(run, config_text)
        case "eval":
            evaluation.evaluate(run)
        case "predict":
            prediction.predict(run, flags.input_file, flags.output_file)
        case "score":
            prediction.score(run, flags.input_file, flags.output_file)
        case "check":
            check.check(run)
        case "export":
            export.export(run, flags.export_dir)
        case "inspect_data":
            inspection.inspect_data(run)


def run() -> None:
    sys.exit(main(sys.argv[1:]))
