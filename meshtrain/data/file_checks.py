"""What the names of a new run's files show, before any of them is read."""

import logging
from collections.abc import Iterable

from meshtrain.data.files.example_files import names_ids
from meshtrain.data.files.paths import find_files
from meshtrain.data.settings import Data
from meshtrain.data.store.sources import is_prepared, is_prepared_from
from meshtrain.language.errors import abridge

logger = logging.getLogger(__name__)


def check_new_files(data: Data) -> None:
    """Refuses a setting that no file can use, and warns of evaluation on training files.

    A folder whose files name no split is read whole, by `TRAIN_FILE` and `EVAL_FILE` alike.
    """
    sources, eval_names = _listed(data.train_file), _listed(data.eval_file)
    prepared = list(filter(is_prepared, sources))
    raw_names = [name for name in sources if name not in prepared]
    train_paths = find_files(raw_names, "TRAIN_FILE")
    eval_paths = find_files(eval_names, "EVAL_FILE")

    # One config may prepare a folder and then train on it, with the settings of the first files.
    if not prepared and not names_ids(raw_names + eval_names):
        data.files.check_settings(train_paths + eval_paths)

    if eval_paths and any(is_prepared_from(folder, eval_paths) for folder in prepared):
        train_paths += eval_paths
    if shared := sorted(path.name for path in set(train_paths) & set(eval_paths)):
        logger.warning(
            f"EVAL_FILE reads {len(shared):,} file(s) that are also trained on: "
            f"{abridge(shared, limit=3)}. Its figures are not for held-out data."
        )


def _listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
