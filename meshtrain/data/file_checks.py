"""What the names of a run's files show, before any of them is read."""

import logging
from collections.abc import Iterable

from etils import epath

from meshtrain.data.files.example_files import names_ids
from meshtrain.data.files.splits import check_splits, splits_named
from meshtrain.data.settings import Data
from meshtrain.data.store.sources import is_prepared, prepared_from
from meshtrain.language.errors import UserError, abridge
from meshtrain.paths.names import find_files, real_path

logger = logging.getLogger(__name__)


def check_settings_are_used(data: Data) -> None:
    """Refuses a setting that no file can use."""
    names = listed(data.train_file) + listed(data.eval_file)
    # One config may prepare a folder and then train on it, with the settings of the first files.
    if not any(map(is_prepared, names)) and not names_ids(names):
        train_paths = find_files(listed(data.train_file), "TRAIN_FILE")
        data.files.check_settings(train_paths + find_files(listed(data.eval_file), "EVAL_FILE"))


def check_held_out_stays_so(data: Data, training: bool) -> None:
    """Refuses to train on held-out files, or to evaluate on training files, unless by name.

    Args:
        training: If not, `TRAIN_FILE` need not be there.
    """
    trained: dict[str, bool] = {}  # Each file, and whether the user has named that very one.
    for name in listed(data.train_file):
        if is_prepared(name):
            trained |= dict.fromkeys(prepared_from(name), True)
            continue
        try:
            files = find_files(name, "TRAIN_FILE")
        except UserError:
            if training:
                raise
            continue
        if training:
            check_splits(epath.Path(name), files, "TRAIN_FILE")
        trained |= dict.fromkeys(map(real_path, files), files == [epath.Path(name)])

    for name in map(epath.Path, listed(data.eval_file)):
        files = find_files(str(name), "EVAL_FILE")
        check_splits(name, files, "EVAL_FILE")
        if shared := [path for path in files if real_path(path) in trained]:
            fact = (
                f"EVAL_FILE reads {len(shared):,} file(s) that are also trained on: "
                f"{abridge([path.name for path in shared], limit=3)}."
            )
            is_named_twice = files == [name] and trained[real_path(name)]
            if not (is_named_twice or "train" in splits_named(name.name)):
                raise UserError(
                    f"{fact} Keep them out of TRAIN_FILE. To evaluate on training data, name each "
                    "such file in both settings."
                )
            logger.warning(f"{fact} Its figures are not for held-out data.")


def listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
