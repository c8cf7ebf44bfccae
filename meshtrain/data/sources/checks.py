"""What the names of a run's files show, before any of them is read."""

import logging

from etils import epath

from meshtrain.data.files.folders import find_files
from meshtrain.data.files.splits import check_splits, splits_named
from meshtrain.data.settings import Data
from meshtrain.data.sources.file_set import are_tfrecords
from meshtrain.data.sources.prepared import is_prepared, prepared_from
from meshtrain.language.errors import UserError, abridge
from meshtrain.paths import real_path

logger = logging.getLogger(__name__)


def check_settings_are_used(data: Data) -> None:
    """Refuses a setting that no file can use."""
    names = data.train_patterns + data.eval_patterns
    # One config may prepare a folder and then train on it, with the settings of the first files.
    if not any(map(is_prepared, names)) and not are_tfrecords(names):
        train_paths = find_files(data.train_patterns, "TRAIN_FILE")
        data.files.check_settings(train_paths + find_files(data.eval_patterns, "EVAL_FILE"))


def check_held_out_stays_so(data: Data, training: bool) -> None:
    """Refuses to train on held-out files, or to evaluate on training files, unless by name.

    Args:
        training: If not, `TRAIN_FILE` need not be there.
    """
    trained: dict[str, bool] = {}  # Each file, and whether the user has named that very one.
    for name in data.train_patterns:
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

    for name in map(epath.Path, data.eval_patterns):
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
