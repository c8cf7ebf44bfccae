"""The `meshtrain` command."""

import argparse
import sys
from collections.abc import Sequence

import jax

from meshtrain.cli.environment import prepare_process
from meshtrain.cli.flags import parse_flags
from meshtrain.language.errors import TrainingFailed, UserError


def main(arguments: Sequence[str]) -> int:
    """Runs the command and returns its exit status: 2 for a user's mistake."""
    try:
        flags = parse_flags(arguments)
        prepare_process(flags.cpu_devices)
        _run_mode(flags)
    except (UserError, TrainingFailed) as error:
        print(f"meshtrain: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("meshtrain: interrupted", file=sys.stderr)
        return 130
    return 0


def _run_mode(flags: argparse.Namespace) -> None:
    # Imported here so that --help and a mistyped flag need not wait for Orbax.
    from meshtrain.cli.config import load_experiment
    from meshtrain.training import check, evaluation, export, inspection, prediction, train
    from meshtrain.training.run import Run

    experiment, config_text = load_experiment(flags)
    run = Run(
        experiment,
        training=flags.mode in ("train", "check"),
        devices=jax.devices()[: flags.cpu_devices],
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
