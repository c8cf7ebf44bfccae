"""The `export` mode: writes a checkpoint as a folder that transformers loads."""

import logging

from etils import epath

from meshtrain.language import UserError
from meshtrain.modes.job import Job
from meshtrain.pretrained.writing import write_checkpoint
from meshtrain.training.run.weights import trained_variables

logger = logging.getLogger(__name__)


def main(job: Job) -> None:
    run = job.ready_run(training=False)
    step, values = trained_variables(run)
    folder = epath.Path(job.export_dir or run.folder.path / "export" / str(step))
    if (token_ids := run.corpus.token_ids) is None:
        raise UserError("export writes models of text, and transformers has no class for this one")
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} is not empty; remove it, or choose another --export_dir")
        variables = run.lowering.graph.all_variables
        architecture = write_checkpoint(
            folder, run.model, variables, values, run.corpus.vocabulary, token_ids.size
        )
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror or error}") from error
    logger.info("Wrote step %d to %s, as a %s.", step, folder, architecture)
