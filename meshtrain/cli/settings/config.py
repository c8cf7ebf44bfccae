"""From flags to an `Experiment`, and to the gin text that makes it again."""

import argparse
import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gin
import optax
from etils import epath

from meshtrain.cli.flags import as_flags
from meshtrain.cli.settings.bindings import (
    Binding,
    Bindings,
    Key,
    Macro,
    Reference,
    gin_text,
    links,
)
from meshtrain.cli.settings.comparisons import changed_settings, check_defaults_suit_the_checkpoint
from meshtrain.cli.settings.fitted_lengths import bind_lengths, lengths_for_the_data
from meshtrain.cli.settings.gin_checks import checked
from meshtrain.cli.settings.gin_reader import GinReader, shipped_folder
from meshtrain.cli.settings.method_bindings import bind_the_methods_rate
from meshtrain.cli.settings.optax_bindings import (
    connect_learning_rate,
    leave_the_rate_to_the_transformation,
)
from meshtrain.cli.settings.planner_bindings import (
    check_planner_settings_are_read,
    leave_defaults_to_the_planner,
)
from meshtrain.cli.settings.pretrained_bindings import bind_pretrained, config_for
from meshtrain.cli.settings.registry import our_selector, with_an_empty_config
from meshtrain.cli.settings.run_length import unset_earlier_lengths
from meshtrain.cli.settings.saved_config import saved_config_path, saved_config_text
from meshtrain.cli.settings.subclasses import inherit_bindings
from meshtrain.language.errors import UserError
from meshtrain.paths.names import resolve_name
from meshtrain.pretrained import hub
from meshtrain.pretrained.reading import PublicCheckpoint
from meshtrain.training.run.experiment import Experiment, StoredModel
from meshtrain.training.storage.checkpoints import Checkpoint, Checkpoints
from meshtrain.training.storage.run_folder import CONFIG_FILE, RunFolder

_FILES_THAT_CONNECT_MACROS = ("base.gin", "models/transformer.gin", "tasks/pairs.gin")


class Config(NamedTuple):
    """An experiment, and the text of its `config.gin`.

    Attributes:
        has_open_lengths: Whether `TASK_FEATURE_LENGTHS` is left to `fitted_to_the_data`.
    """

    experiment: Experiment
    text: str
    has_open_lengths: bool


def load_config(flags: argparse.Namespace, lengths: Mapping[str, int] | None = None) -> Config:
    """Binds the flags in gin. It reads none of the data.

    Args:
        lengths: For a `TASK_FEATURE_LENGTHS` that is open.
    """
    reader = _read_bindings(flags)
    _connect_newer_macros(reader)
    inherit_bindings(reader)
    unset_earlier_lengths(reader)
    leave_defaults_to_the_planner(reader, flags.mode)
    connect_learning_rate(reader)
    # A checkpoint may bring parts, such as experts, that read settings which nothing reads so far.
    so_far = checked(reader.bindings, _root(), allows_unread=True)
    pretrained = so_far.get(Key("PRETRAINED"))
    if not flags.start_over:
        _keep_the_runs_commits(so_far.get(Key("MODEL_DIR")))
    # A run's saved config has the sizes already, and must open with no download.
    if pretrained and pretrained.value and not pretrained.is_saved:
        bind_pretrained(reader, pretrained.value)
    experiment, _ = _built(reader)
    check_planner_settings_are_read(reader, experiment, flags.mode)
    if experiment.initial_checkpoint_path:
        own_checkpoints = Checkpoints(RunFolder(epath.Path(experiment.model_dir)).checkpoints)
        if flags.start_over or not own_checkpoints.steps:
            check_defaults_suit_the_checkpoint(reader.bindings, experiment)
    # These three need to see the experiment, which is then built again.
    bind_the_methods_rate(reader, experiment)
    if isinstance(experiment.update.optimizer.rule, optax.GradientTransformation):
        leave_the_rate_to_the_transformation(reader)
    has_open_lengths = bind_lengths(reader, experiment, flags, lengths)
    return Config(*_built(reader), has_open_lengths)


def fitted_to_the_data(config: Config, flags: argparse.Namespace) -> Config:
    """The config with rows that hold the first examples of its files, if its lengths are open."""
    if not config.has_open_lengths:
        return config
    return load_config(flags, lengths_for_the_data(config.experiment))


def stored_config(name: str, step: int | str | None, macros: Mapping[str, Any]) -> Config:
    """The config of a run, of one of its checkpoints, or of a public model."""
    folder = epath.Path(name).expanduser()
    if folder.name.isdecimal() and Checkpoint(folder).exists():
        folder, step = folder.parent.parent, step or int(folder.name)
    if (folder / CONFIG_FILE).exists():
        chosen = {} if step is None else {"CHECKPOINT_STEP": step}
        return load_config(as_flags([], str(folder), {**macros, **chosen}, mode="predict"))
    if step is not None:
        raise UserError(f"a step is for a run's folder, and {name} has no {CONFIG_FILE}")
    file = config_for(PublicCheckpoint(resolve_name(name)))
    never_made = os.path.join(tempfile.gettempdir(), uuid.uuid4().hex)
    return load_config(as_flags([file], never_made, {**macros, "PRETRAINED": name}, mode="predict"))


@contextlib.contextmanager
def in_config(text: str) -> Iterator[None]:
    """A user's model may call functions that gin configures, as it builds a graph."""
    with with_an_empty_config():
        gin.parse_config(text)
        yield


def _find_model(name: str) -> StoredModel:
    with with_an_empty_config():
        config = stored_config(name, None, {})
    return StoredModel(config.experiment, functools.partial(in_config, config.text))


def changes_since_saved(
    flags: argparse.Namespace, config_text: str, saved_text: str, only_the_users: bool
) -> str:
    """How the settings of `config_text` differ from those that a run saved.

    Args:
        only_the_users: Whether to leave out the shipped defaults, which change between releases.
    """

    def bindings_of(text: str) -> Bindings:
        reader = GinReader()
        reader.read_text(text, CONFIG_FILE)
        reader.bind(Key("MODEL_DIR"), Binding("anywhere", CONFIG_FILE, from_user=False))
        return checked(reader.bindings, _root(), allows_unread=True)

    users = [key for key, x in _read_bindings(flags).bindings.items() if x.from_user]
    with contextlib.suppress(UserError):  # The saved one may be damaged.
        saved = bindings_of(saved_text)
        return changed_settings(saved, bindings_of(config_text), users if only_the_users else None)
    return ""


def _keep_the_runs_commits(folder: Binding | None) -> None:
    """A branch on the hub may have moved since the run began."""
    if folder and isinstance(folder.value, str):
        run = RunFolder(epath.Path(folder.value))
        with contextlib.suppress(OSError, ValueError):  # What is wrong with it is said later.
            hub.commits.update(run.read_commits() | hub.commits)


def _root() -> Reference:
    return Reference("", our_selector("Experiment"), called=True)


def _built(reader: GinReader) -> tuple[Experiment, str]:
    root = _root()
    bindings = checked(reader.bindings, root)
    gin.clear_config()
    try:
        gin.parse_config(gin_text([], bindings))
        experiment = gin.get_configurable(root.selector)()
    except UserError as error:
        # gin appends its own call stack to the message.
        raise UserError(str(error).partition("\n  In call to configurable")[0]) from error
    experiment = dataclasses.replace(experiment, find_model=functools.cache(_find_model))
    if experiment.train_steps:
        experiment = experiment.lasting(experiment.train_steps)
    return experiment, saved_config_text(reader.imports.modules, bindings)


def _read_bindings(flags: argparse.Namespace) -> GinReader:
    """Reads modules, then files, then `--gin_bindings`, then the other flags. Later ones win."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    search_paths = [path for paths in flags.gin_search_paths for path in paths.split(",") if path]
    reader = GinReader(search_paths)
    for module in flags.module_import:
        reader.imports.add(module)
    model_dir = flags.model_dir or dict(flags.overrides).get("MODEL_DIR", "").strip("'\"")
    for name in flags.gin_file or [saved_config_path(model_dir)]:
        reader.read_file(name)
    for text in flags.gin_bindings:
        reader.read_text(text, "--gin_bindings")
    for name, text in flags.overrides:
        reader.read_flag(name, text)
    for flag in ("model_dir", "tfds_data_dir"):
        if (value := getattr(flags, flag)) is not None:
            reader.bind(Key(flag.upper()), Binding(value, f"--{flag}", from_user=True))

    folder = reader.bindings.get(Key("MODEL_DIR"))
    if folder is None or folder.value is None:
        default = f"runs/{epath.Path(flags.gin_file[0]).stem}"
        reader.bind(Key("MODEL_DIR"), Binding(default, "the default", from_user=False))
    return reader


def _connect_newer_macros(reader: GinReader) -> None:
    """Lets a saved run take a macro that was added after its `config.gin` was written."""
    if not any(binding.is_saved for binding in reader.bindings.values()):
        return
    in_use = {link for binding in reader.bindings.values() for link in links(binding.value)}
    unused = {Macro(key.name) for key in reader.bindings if key.is_macro} - in_use
    if not unused:
        return
    shipped = GinReader()
    for name in _FILES_THAT_CONNECT_MACROS:
        shipped.read_file(str(shipped_folder() / name))
    for key, binding in shipped.bindings.items():
        if unused.intersection(links(binding.value)):
            reader.bindings.setdefault(key, binding)
