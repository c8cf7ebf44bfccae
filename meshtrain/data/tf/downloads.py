"""Fetches TFDS data sets, or says at once why it cannot. Importing this imports TensorFlow."""

import logging

import requests
import seqio

from meshtrain.language.errors import UserError

_PROBE_SECONDS = 5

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
    if builder.is_prepared():
        return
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
