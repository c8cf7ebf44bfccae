"""Where a run's variables come from: its own checkpoints, another's, or their initializers."""

import logging
import re
from collections.abc import Iterator

from meshtrain.language import UserError
from meshtrain.language.errors import abridge, differences
from meshtrain.models.interface import architecture
from meshtrain.training.run import Run
from meshtrain.training.step import Arrays

logger = logging.getLogger(__name__)


def initial_variables(run: Run, training: bool = True) -> Arrays:
    """Those of `PRETRAINED` or `INITIAL_CHECKPOINT_PATH`. Only `NEW_VARIABLES` may be missing."""
    experiment, lowering = run.experiment, run.lowering
    if experiment.pretrained:
        source = experiment.pretrained
        found, faults = run.public_checkpoint.read(
            lowering.graph.all_variables, lowering.abstract_variables
        )
    elif experiment.initial_checkpoint_path:
        source = experiment.initial_checkpoint_path
        found, faults = _from_other_run(run)
    else:
        return lowering.initialize(experiment.seed)
    allowed = experiment.new_variables if training else ()
    if refused := [name for name in faults if not any(re.fullmatch(p, name) for p in allowed)]:
        lines = [f"  {name}: {faults[name]}" for name in refused[:20]]
        fix = "To train them from scratch, match their names with NEW_VARIABLES."
        raise UserError(
            f"{source} cannot give {len(refused)} of the model's variables:\n"
            + "\n".join([*lines, fix if training else "Fine-tune the model first."])
        )
    if faults:
        logger.warning(
            "These variables are not in %s, and start from scratch: %s.",
            source,
            abridge(list(faults), 20),
        )
        found |= lowering.initialize(experiment.seed, only=faults)
    logger.info("The weights come from %s.", source)
    return found


def trained_variables(run: Run) -> tuple[int, Arrays]:
    """The step and the variables to predict, score or export."""
    if run.experiment.checkpoint_step == "all":
        raise UserError("CHECKPOINT_STEP = 'all' is for --mode=eval; give a step or 'best'")
    return next(chosen_variables(run))


def chosen_variables(run: Run) -> Iterator[tuple[int, Arrays]]:
    """Those of each step that `CHECKPOINT_STEP` stands for."""
    experiment = run.experiment
    has_start = experiment.pretrained or experiment.initial_checkpoint_path
    if has_start and not run.checkpoints.steps and not experiment.checkpoint_step:
        yield 0, initial_variables(run, training=False)
        return
    for step in run.checkpoints.choose(experiment.checkpoint_step, experiment.retention):
        logger.info("The weights come from step %d of %s.", step, run.folder.path)
        yield step, run.checkpoints.restore_variables(step, run.lowering.abstract_variables)


def _from_other_run(run: Run) -> tuple[Arrays, dict[str, str]]:
    checkpoints, step = run.initial_checkpoint
    saved, shapes = checkpoints.metadata(step), run.variable_shapes
    faults = {
        name: f"it is saved as {saved['variables'].get(name, 'absent')}, and wanted as {shape}"
        for name, shape in shapes.items()
        if saved["variables"].get(name) != shape
    }
    if unused := [name for name in saved["variables"] if name not in shapes]:
        logger.warning("These variables of the checkpoint are not used: %s.", abridge(unused, 20))
    before = {name: value for name, value in saved["model"].items() if not name.isupper()}
    if changes := differences(before, architecture(run.model, before), limit=20):
        logger.warning("The checkpoint's model has other settings:\n%s", changes)
    wanted = {name: x for name, x in run.lowering.abstract_variables.items() if name not in faults}
    return checkpoints.restore_variables(step, wanted) if wanted else {}, faults
