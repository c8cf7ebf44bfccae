"""The `export` mode."""

import logging

from etils import epath

from meshtrain.language import UserError
from meshtrain.pretrained.writing import write_checkpoint
from meshtrain.training.run.run import Run
from meshtrain.training.run.weights import trained_variables

logger = logging.getLogger(__name__)


def export(run: Run, export_dir: str | None) -> None:
    step, values = trained_variables(run)
    folder = epath.Path(export_dir) if export_dir else run.folder.path / "export" / str(step)
    if (token_ids := run.corpus.token_ids) is None:
        raise UserError("export writes models of text, and transformers has no class for this one")
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} is not empty; remove it, or choose another --export_dir")
        variables = run.lowering.graph.all_variables
        kind = write_checkpoint(
            folder, run.model, variables, values, run.corpus.vocabulary, token_ids.size
        )
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror or error}") from error
    logger.info("Wrote step %d to %s, as a %s.", step, folder, kind)
