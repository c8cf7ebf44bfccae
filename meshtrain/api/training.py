"""What `mt.train` does."""

import functools
import json
import signal
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from etils import epath

from meshtrain.cli.backend import start_backend
from meshtrain.cli.flags import as_flags, check_mode_settings
from meshtrain.cli.settings.config import changes_since_saved, fitted_to_the_data, load_config
from meshtrain.language import UserError
from meshtrain.modes import train as train_mode
from meshtrain.modes.job import Job
from meshtrain.pretrained import hub
from meshtrain.training import hosts
from meshtrain.training.failures import Terminated
from meshtrain.training.storage.branching import branch
from meshtrain.training.storage.journal import Row
from meshtrain.training.storage.run_folder import METRICS_FILE


def train(
    gin_files: Sequence[str],
    model_dir: str | None,
    start_over: bool,
    branch_from: str | None,
    macros: Mapping[str, Any],
) -> Row:
    hub.commits.clear()
    if branch_from and start_over:
        raise UserError("start_over would remove what branch_from copies; give one of them")
    if branch_from:
        branch(branch_from, model_dir)
    flags = as_flags(gin_files, model_dir, macros, start_over=start_over)
    config = load_config(flags)
    check_mode_settings("train", vars(config.experiment))
    start_backend()
    experiment, config_text, _ = fitted_to_the_data(config, flags)
    changes = functools.partial(changes_since_saved, flags, config_text)
    try:
        train_mode.main(
            Job(experiment, config_text, jax.devices(), start_over, changes_since=changes)
        )
    except Terminated as stop:
        if stop.signal == signal.SIGINT:  # A notebook's stop button. The step has been saved.
            raise KeyboardInterrupt(str(stop)) from None
        raise
    hosts.wait()
    return _last_result(epath.Path(experiment.model_dir) / METRICS_FILE)


def _last_result(metrics_file: epath.Path) -> Row:
    rows = [json.loads(line) for line in metrics_file.read_text().splitlines()]
    last_step = max(row["step"] for row in rows)
    of_last_step = [row for row in rows if row["step"] == last_step]
    by_task = {row["task"]: row for row in of_last_step if row["split"] != "train"}
    if len(by_task) < 2:
        return next(iter(by_task.values()), of_last_step[-1])
    metrics = {
        f"{task}/{name}": value
        for task, row in by_task.items()
        for name, value in row.items()
        if name not in ("step", "split", "task")
    }
    return {"step": last_step, "split": "eval", **metrics}
