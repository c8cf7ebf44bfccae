"""`--branch_from`: copies one step of a run into a new folder, which then resumes as any other."""

import logging

import jax
from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.paths import absolute, copy_files, files_in
from meshtrain.training import hosts
from meshtrain.training.storage.checkpoints import FROZEN_STEP, Checkpoint, Checkpoints
from meshtrain.training.storage.journal import json_line, open_journal, rows_up_to
from meshtrain.training.storage.run_folder import (
    COMMITS_FILE,
    CONFIG_FILE,
    METRICS_FILE,
    RunFolder,
)

_ORIGIN_FILE = "branched-from.txt"

logger = logging.getLogger(__name__)


def branch(source: str, model_dir: str | None) -> None:
    """Every host calls this. If the branch exists, it does nothing, and its source may be gone."""
    if not model_dir:
        raise UserError("--branch_from needs a --model_dir for the new run")
    try:
        checkpoint, folder = (epath.Path(absolute(name)) for name in (source, model_dir))
    except ValueError as error:
        raise UserError(f"--branch_from {error}") from error
    # One host must not start its backend yet, as the settings may still choose another.
    if not jax.distributed.is_initialized():
        _copy(Checkpoint(checkpoint), RunFolder(folder))
        return
    if hosts.is_first():
        _copy(Checkpoint(checkpoint), RunFolder(folder))
    hosts.wait()


def _copy(checkpoint: Checkpoint, new: RunFolder) -> None:
    old, origin = RunFolder(checkpoint.path.parent.parent), new.path / _ORIGIN_FILE
    if Checkpoints(new.checkpoints).steps:
        if origin.exists() and origin.read_text().strip() == str(checkpoint.path):
            return
        raise UserError(
            f"{new.path} holds a run that is no branch of {checkpoint.path}, and is left as it "
            "is. Choose another --model_dir."
        )
    if not (checkpoint.path.name.isdecimal() and checkpoint.exists()):
        steps = (
            Checkpoints(checkpoint.path.parent).steps
            or Checkpoints(checkpoint.path / "checkpoints").steps
        )
        raise UserError(
            f"--branch_from takes RUN/checkpoints/STEP, and {checkpoint.path} is no checkpoint."
            + f" That run has the steps {steps}." * bool(steps)
        )
    step = int(checkpoint.path.name)
    new.check_is_ours()
    with open_journal(new):
        logger.info("Copying step %d of %s to %s.", step, old.path, new.path)
        Checkpoints(new.checkpoints).remove_unfinished()
        Checkpoints(new.frozen).remove_all()
        new.write(CONFIG_FILE, checkpoint.metadata.get("config") or old.read_config())
        new.write(_ORIGIN_FILE, f"{checkpoint.path}\n")
        rows = rows_up_to(step, old.path / METRICS_FILE)
        new.write(METRICS_FILE, "".join(f"{json_line(row)}\n" for row in rows))
        copy_files(old.vocabulary, new.vocabulary, files_in(old.vocabulary))
        if (old.path / COMMITS_FILE).exists():
            copy_files(old.path, new.path, [COMMITS_FILE])
        if checkpoint.frozen_names:
            Checkpoint(old.frozen / str(FROZEN_STEP)).copy_to(new.frozen / str(FROZEN_STEP))
        checkpoint.copy_to(new.checkpoints / str(step))
