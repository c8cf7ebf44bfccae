"""From flags to an `Experiment`, and to the gin text that makes it again."""

import argparse
import os
import sys

import gin
from etils import epath

from meshtrain.cli.settings.bindings import Binding, Key, Reference, full_selector, gin_text
from meshtrain.cli.settings.gin_checks import checked
from meshtrain.cli.settings.gin_reader import GinReader
from meshtrain.cli.settings.pretrained_bindings import bind_pretrained
from meshtrain.language.errors import UserError
from meshtrain.planning.search.plans import Choices
from meshtrain.training.run.experiment import AUTO, Experiment, Parallelism
from meshtrain.training.storage.run_folder import CONFIG_FILE, SAVED_HEADER

# These say what to do this time, so the saved config leaves them at these values.
_NOT_SAVED = {
    "MODEL_DIR": None,
    "CHECKPOINT_STEP": None,
    "RESTART_DATA": False,
    "DEBUG_NANS": False,
    "PROFILE_STEPS": None,
}
_END_NOTE = "# A file without the closing comment below is refused, as cut short."
_END = "# The end of the configuration."


def load_experiment(flags: argparse.Namespace) -> tuple[Experiment, str]:
    """Binds the flags in gin. Returns the experiment and the text of its `config.gin`."""
    reader = _read(flags)
    _free_the_defaults(reader)
    root = Reference("", full_selector("Experiment", from_user=False), called=True)
    bindings = checked(reader.bindings, root)
    pretrained = bindings.get(Key("PRETRAINED"))
    # A run's saved config has the sizes already, and must open with no download.
    if pretrained and pretrained.value and not pretrained.is_saved:
        bind_pretrained(reader, pretrained.value)
        bindings = checked(reader.bindings, root)
    gin.clear_config()
    try:
        gin.parse_config(gin_text([], bindings))
        experiment = gin.get_configurable(root.selector)()
    except UserError as error:
        # gin appends its own call stack to the message.
        raise UserError(str(error).partition("\n  In call to configurable")[0]) from error
    resets = {Key(name): Binding(value, "", False) for name, value in _NOT_SAVED.items()}
    saved = {key: resets.get(key, binding) for key, binding in bindings.items()}
    return experiment, f"{SAVED_HEADER}\n{_END_NOTE}\n\n{gin_text(reader.imports, saved)}\n{_END}\n"


def _read(flags: argparse.Namespace) -> GinReader:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    reader = GinReader(
        [path for paths in flags.gin_search_paths for path in paths.split(",") if path]
    )
    for module in flags.module_import:
        reader.import_module(module)
    model_dir = flags.model_dir or dict(flags.overrides).get("MODEL_DIR", "").strip("'\"")
    for name in flags.gin_file or [_saved_config(model_dir)]:
        reader.read_file(name)
    for text in flags.gin_bindings:
        reader.read_text(text, "--gin_bindings")
    for name, text in flags.overrides:
        reader.read_flag(name, text)
    for macro, flag in {"MODEL_DIR": "model_dir", "TFDS_DATA_DIR": "tfds_data_dir"}.items():
        if (value := getattr(flags, flag)) is not None:
            reader.bind(Key(macro), Binding(value, f"--{flag}", from_user=True))
    if Key("MODEL_DIR") not in reader.bindings or reader.bindings[Key("MODEL_DIR")].value is None:
        default = f"runs/{epath.Path(flags.gin_file[0]).stem}"
        reader.bind(Key("MODEL_DIR"), Binding(default, "the default", from_user=False))
    return reader


def _free_the_defaults(reader: GinReader) -> None:
    """With an `'auto'` mesh or layout, the planner also has the settings that no user has made."""
    keys = {name: Key(name.upper()) for name in vars(Choices())}
    given = {name: reader.bindings[key] for name, key in keys.items() if key in reader.bindings}
    asking = [
        x for name, x in given.items() if name in ("mesh_shape", "layout") and x.value == AUTO
    ]
    # A run that was saved without 'auto' does not tell a default from the same value set by hand.
    is_new = asking and not any(each.is_saved or AUTO in each.replaced for each in asking)
    for name, each in given.items() if asking else ():
        is_saved_default = each.is_saved and each.value == getattr(Parallelism, name)
        if not each.from_user or (is_new and is_saved_default):
            reader.bind(keys[name], Binding(AUTO, each.where, from_user=False))


def _saved_config(model_dir: str) -> str:
    if not model_dir:
        raise UserError(
            "give a configuration, as in --gin_file=configs/bert.gin, or a run with --model_dir"
        )
    path = epath.Path(model_dir).expanduser() / CONFIG_FILE
    if not path.exists():
        raise UserError(
            f"{model_dir} holds no run: there is no {path}. To start one, add --gin_file."
        )
    if not _is_whole(path.read_bytes().decode(errors="replace")):
        raise UserError(
            f"{path} is cut short. The checkpoints are unharmed: add the --gin_file and the "
            "settings that began the run, and training will write the file again."
        )
    return str(path)


def _is_whole(text: str) -> bool:
    """Whether a saved config has its end. One that was cut between two lines would still parse."""
    if _END_NOTE in text:
        return _END in text
    if not text.startswith(SAVED_HEADER):  # It is a user's own, or cut within the header.
        return not SAVED_HEADER.startswith(text)
    # Format 1 has no closing comment, but its bindings are sorted and these two come late.
    has_last = "OTHER_OPTIMIZERS = " not in text or "other_optimizers = " in text
    return "Experiment.update = " in text and has_last and text.endswith("\n")
