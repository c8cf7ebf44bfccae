"""What `mt.load` does: finds the settings of a run or a public checkpoint, and its weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from meshtrain.api.trained_model import TrainedModel
from meshtrain.cli.backend import start_backend
from meshtrain.cli.flags import check_mode_settings
from meshtrain.cli.settings.config import stored_config
from meshtrain.language import UserError
from meshtrain.pretrained import hub
from meshtrain.training.model.weights import trained_variables
from meshtrain.training.run.experiment import Experiment, Parallelism
from meshtrain.training.run.run import Run
from meshtrain.training.run.solving import solved_run

_MESH_MACROS = {"MESH_SHAPE", "LAYOUT", "STORAGE_LAYOUT", "MESH_DEVICES", "SUBMESHES", "PLACEMENT"}


def load(name: str, step: int | str | None, macros: Mapping[str, Any]) -> TrainedModel:
    hub.commits.clear()
    experiment, config_text, _ = stored_config(name, step, macros)
    check_mode_settings("predict", vars(experiment))
    start_backend()
    if "TASK_FEATURE_LENGTHS" not in macros:
        experiment = experiment.with_the_longest_rows
    run = _on_these_devices(experiment.model_alone, may_change_mesh=_MESH_MACROS.isdisjoint(macros))
    return TrainedModel(run.loaded, run.corpus, *trained_variables(run.loaded), config_text)


def _on_these_devices(experiment: Experiment, may_change_mesh: bool) -> Run:
    """The run under its own layout if these devices suit that, and else under the default one."""
    try:
        return solved_run(experiment, False, jax.devices(), starts_over=False)
    except UserError:
        if not may_change_mesh:
            raise
    usual = Parallelism(default_layout=experiment.parallelism.default_layout)
    return Run(dataclasses.replace(experiment, parallelism=usual), training=False)
