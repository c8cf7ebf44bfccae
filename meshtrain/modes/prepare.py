"""The `prepare` mode: tokenises `TRAIN_FILE` once, into a folder that it can then name."""

import logging

from etils import epath

from meshtrain.language import UserError
from meshtrain.modes.job import Job
from meshtrain.paths import absolute
from meshtrain.paths.buckets import is_bucket_error
from meshtrain.training import hosts
from meshtrain.training.run.setup import Setup

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    # No graph is built, so a pod's config can be prepared on any machine.
    corpus = Setup(job.experiment, job.devices[0].platform, job.starts_over).corpus
    folder = epath.Path(absolute(job.output_dir))
    try:
        size = corpus.prepare(folder, hosts.for_data())
    except OSError as error:
        if is_bucket_error(error):
            raise
        raise UserError(
            f"cannot write to {folder}: {error.strerror or error}. Once that is mended, the same "
            "command goes on from where it stopped."
        ) from error
    corpus.warn()
    logger.info(
        f"{folder} holds {size.tokens:,} tokens in {size.examples:,} examples. "
        f"Train on it with --gin.TRAIN_FILE={folder}"
    )
