"""Turns a line of gin files and settings into an experiment."""

from meshtrain.cli.config import load_experiment
from meshtrain.cli.flags import parse_flags
from meshtrain.training.experiment import Experiment


def experiment_of(line: str) -> Experiment:
    words = ["MIXTURE_OR_TASK_NAME=synthetic", *line.split()]
    flags = [f"--gin.{word}" if "=" in word else f"--gin_file={word}" for word in words]
    return load_experiment(parse_flags(flags))[0]
