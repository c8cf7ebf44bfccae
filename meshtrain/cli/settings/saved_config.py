"""A run's `config.gin`: its text, and the check that it is whole."""

from etils import epath

from meshtrain import upgrades
from meshtrain.cli.settings.bindings import Binding, Bindings, Key, gin_text
from meshtrain.language.errors import UserError
from meshtrain.training.storage.run_folder import CONFIG_FILE, SAVED_HEADER

# These say what to do this time, so the saved config leaves them at these values.
_NOT_SAVED = {
    Key("MODEL_DIR"): None,
    Key("CHECKPOINT_STEP"): None,
    Key("RESTART_DATA"): False,
    Key("DEBUG_NANS"): False,
    Key("PROFILE_STEPS"): None,
}
_END_NOTE = "# A file without the closing comment below is refused, as cut short."
_END = "# The end of the configuration."


def saved_config_text(imports: list[str], bindings: Bindings) -> str:
    """The gin text that makes the experiment again, with no other file."""
    saved = dict(bindings)
    for key in _NOT_SAVED.keys() & bindings.keys():
        saved[key] = Binding(_NOT_SAVED[key], where="", from_user=False)
    return f"{SAVED_HEADER}\n{_END_NOTE}\n\n{gin_text(imports, saved)}\n{_END}\n"


def saved_config_path(model_dir: str) -> str:
    """The config of the run in this folder. Refuses one that is missing or cut short."""
    if not model_dir:
        raise UserError(
            "give a configuration, as in --gin_file=configs/bert.gin, or a run with --model_dir"
        )
    path = epath.Path(model_dir).expanduser() / CONFIG_FILE
    if not path.exists():
        raise UserError(
            f"{model_dir} holds no run: there is no {path}. To start one, add --gin_file."
        )
    if not is_whole(path.read_bytes().decode(errors="replace")):
        raise UserError(
            f"{path} is cut short. The checkpoints are unharmed: add the --gin_file and the "
            "settings that began the run, and training will write the file again."
        )
    return str(path)


def is_whole(text: str) -> bool:
    """Whether a saved config has its end. One that was cut between two lines would still parse."""
    if _END_NOTE in text:
        return _END in text
    if not text.startswith(SAVED_HEADER):  # It is a user's own, or cut within the header.
        return not SAVED_HEADER.startswith(text)
    return upgrades.is_a_whole_config(text)
