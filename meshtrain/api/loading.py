"""What `mt.load` does: finds the settings of a run or a public checkpoint, and its weights."""

import dataclasses
import tempfile
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from meshtrain.api.calls import as_flags
from meshtrain.api.trained_model import TrainedModel
from meshtrain.cli.backend import start_backend
from meshtrain.cli.flags import check_mode_settings
from meshtrain.cli.settings.config import load_experiment
from meshtrain.cli.settings.pretrained_bindings import config_for
from meshtrain.language import UserError
from meshtrain.models.text.text_model import TextModel
from meshtrain.pretrained.reading import PublicCheckpoint, resolve_name
from meshtrain.training.model.weights import trained_variables
from meshtrain.training.run.experiment import Experiment, Parallelism
from meshtrain.training.run.run import Run
from meshtrain.training.run.solving import solved_run
from meshtrain.training.storage.checkpoints import Checkpoint
from meshtrain.training.storage.run_folder import CONFIG_FILE

_MESH_MACROS = {"MESH_SHAPE", "LAYOUT", "STORAGE_LAYOUT", "MESH_DEVICES", "SUBMESHES", "PLACEMENT"}


def load(name: str, step: int | str | None, macros: Mapping[str, Any]) -> TrainedModel:
    with tempfile.TemporaryDirectory() as empty_folder:
        folder = epath.Path(name).expanduser()
        if folder.name.isdecimal() and Checkpoint(folder).exists():
            folder, step = folder.parent.parent, step or int(folder.name)
        if (folder / CONFIG_FILE).exists():
            chosen = {} if step is None else {"CHECKPOINT_STEP": step}
            flags = as_flags([], str(folder), {**macros, **chosen}, mode="predict")
        elif step is None:
            config = config_for(PublicCheckpoint(resolve_name(name)))
            flags = as_flags([config], empty_folder, {**macros, "PRETRAINED": name}, mode="predict")
        else:
            raise UserError(f"a step is for a run's folder, and {name} has no {CONFIG_FILE}")
        experiment, config_text = load_experiment(flags)
        check_mode_settings("predict", vars(experiment))
        start_backend()
        if "TASK_FEATURE_LENGTHS" not in macros:
            experiment = _with_the_longest_rows(experiment)
        run = _on_these_devices(experiment, may_change_mesh=_MESH_MACROS.isdisjoint(macros))
        return TrainedModel(run, *trained_variables(run), config_text)


def _with_the_longest_rows(experiment: Experiment) -> Experiment:
    """Allows rows as long as the model can read. Each call shortens them to what it is given."""
    model = experiment.model
    if not isinstance(model, TextModel):
        return experiment
    longest = model.transformer.max_positions - model.transformer.first_position
    lengths = {name: max(length, longest) for name, length in model.lengths.items()}
    if "inputs" in lengths and "inputs" not in model.features():  # They share the targets' row.
        lengths = {"targets": max(longest, sum(model.lengths.values()))}
    return dataclasses.replace(experiment, model=dataclasses.replace(model, lengths=lengths))


def _on_these_devices(experiment: Experiment, may_change_mesh: bool) -> Run:
    """The run under its own layout if these devices suit that, and else under the default one."""
    try:
        return solved_run(experiment, False, jax.devices(), starts_over=False)
    except UserError:
        if not may_change_mesh:
            raise
    usual = Parallelism(default_layout=experiment.parallelism.default_layout)
    return Run(dataclasses.replace(experiment, parallelism=usual), training=False)
