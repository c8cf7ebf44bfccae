"""Fetches TFDS data sets, or says at once why it cannot. Importing this imports TensorFlow."""

import itertools
import logging

import requests
import seqio
import tensorflow_datasets as tfds
from etils import epath
from tensorflow_datasets.translate import wmt

from meshtrain.language.errors import UserError

_PROBE_SECONDS = 5
_PUBLIC_C4 = "gs://allennlp-tensorflow-datasets/c4"

logger = logging.getLogger(__name__)


def ensure_prepared(task: seqio.Task, data_dir: str | None) -> None:
    """Downloads and prepares a task's TFDS data set, if it has one that is not ready."""
    if not isinstance(task.source, seqio.TfdsDataSource):
        return
    loader = task.source.tfds_dataset
    if loader.tfds_splits:  # Each split is a data set of its own, so there is no one builder.
        return
    loader.override_data_dir(data_dir)  # seqio keeps the first that it saw.
    builder = loader.builder
    # `builder.is_prepared` would read the folder's name as a pattern.
    if (epath.Path(builder.data_dir) / "dataset_info.json").exists():
        return
    _check_can_be_downloaded(builder)
    try:
        # Left to itself, TFDS retries a host that it cannot reach for minutes, and in silence.
        urls = list(builder.url_infos or ())
        if urls:
            requests.head(urls[0], timeout=_PROBE_SECONDS)
        logger.info("Downloading %s into %s.", builder.name, builder.data_dir)
        builder.download_and_prepare()
    except Exception as error:  # Each data set's own code runs here, and may raise anything.
        raise UserError(
            f"the TFDS data set {builder.name} is not in {builder.data_dir}, and cannot be "
            f"downloaded ({type(error).__name__}: {str(error)[:200]}).\nOffline, give files of "
            "your own with TRAIN_FILE and EVAL_FILE, or a prepared copy with --tfds_data_dir, or "
            "try the model with --gin.MIXTURE_OR_TASK_NAME=synthetic."
        ) from error


def _check_can_be_downloaded(builder: tfds.core.DatasetBuilder) -> None:
    """Refuses a data set that the user must fetch, in whole or in part, and says how."""
    root = epath.Path(builder.data_dir_root)
    if builder.name == "c4" and builder.builder_config.name == "en":
        raise UserError(
            f"C4 is not in {root / 'c4/en'}, and TFDS needs a cluster to build it from Common "
            f"Crawl. Copy the prepared {_PUBLIC_C4}/en/3.0.1 there, at your own project's cost, "
            "or name another folder with --tfds_data_dir. Or download the folder `en` of "
            "allenai/c4 from the Hugging Face hub, and give it as TRAIN_FILE and EVAL_FILE."
        )
    if isinstance(builder, wmt.WmtTranslate):
        folder = root / "downloads" / "manual"
        if missing := _missing_wmt_files(builder, folder):
            raise UserError(
                f"TFDS cannot download all of {builder.name}/{builder.builder_config.name}. "
                f"Download these by hand, and put them in {folder}: {'; '.join(missing)}"
            )


def _missing_wmt_files(builder: wmt.WmtTranslate, folder: epath.Path) -> list[str]:
    """For each corpus that TFDS expects in `folder` and that is not there, its files and source."""
    language, _ = builder.builder_config.language_pair
    missing = []
    for name in itertools.chain.from_iterable(builder.subsets.values()):
        corpus = wmt.DATASET_MAP[name]
        files = corpus.get_manual_dl_files(language)
        if absent := [file for file in files if not (folder / file).exists()]:
            missing.append(f"{', '.join(absent)} from {corpus.get_url(language)[0]}")
    return missing
