"""Where a run's variables come from: its own checkpoints, another's, or their initializers."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp

from meshtrain.language import UserError
from meshtrain.language.errors import abridge
from meshtrain.layers.lora import is_adapter
from meshtrain.pretrained.reading import Gap
from meshtrain.training import hosts
from meshtrain.training.model.labels import in_order, order_of_classes
from meshtrain.training.model.other_run import from_other_run
from meshtrain.training.run.run import Run
from meshtrain.training.step.interface import Arrays
from meshtrain.training.storage.checkpoints import Checkpoint, RemovedCheckpoint
from meshtrain.training.storage.retention import saves_in

# Puts the named variables on their devices. Every host calls it alike.
Read = Callable[[Iterable[str]], Arrays]

logger = logging.getLogger(__name__)


def initial_variables(run: Run, training: bool = True) -> Arrays:
    """The variables before any step: from `PRETRAINED`, `INITIAL_CHECKPOINT_PATH` or the seed.

    A variable that the first weights lack, in whole or in part, is refused. In training, what is
    missing of a variable that `NEW_VARIABLES` matches is initialised instead.
    """
    experiment, lowering = run.experiment, run.lowering
    if not (experiment.pretrained or experiment.initial_checkpoint_path):
        return lowering.initialize(experiment.seed)
    return _starting_weights(run, training)(lowering.abstract_variables)


def _starting_weights(run: Run, training: bool) -> Read:
    """The weights that a run starts from, with what they lack initialised."""
    experiment = run.experiment
    read, gaps = from_public_checkpoint(run) if experiment.pretrained else from_other_run(run)
    _check_gaps(run, {name: gap for name, gap in gaps.items() if not is_adapter(name)}, training)
    class_order = order_of_classes(run)

    def completed(names: Iterable[str]) -> Arrays:
        names = list(names)
        variables = read(x for x in names if x not in gaps or gaps[x].kept is not None)
        variables = {name: in_order(run, name, x, class_order) for name, x in variables.items()}
        lacking = [name for name in names if name in gaps]
        initial = run.lowering.initialize(experiment.seed, only=lacking) if lacking else {}
        for name, new in initial.items():
            if name in variables:
                fill = jax.jit(jnp.where, out_shardings=new.sharding)
                new = fill(gaps[name].kept, variables[name], new)
            variables[name] = new
        return variables

    return completed


def _check_gaps(run: Run, gaps: dict[str, Gap], training: bool) -> None:
    """Refuses a gap that the run may not fill by training, and tells of the others."""
    experiment = run.experiment
    source = experiment.pretrained or experiment.initial_checkpoint_path
    patterns = experiment.new_variables if training else ()
    refused = [name for name in gaps if not any(re.fullmatch(x, name) for x in patterns)]
    if refused:
        lines = [f"  {name}: {gaps[name].reason}" for name in refused[:20]]
        fix = "To train what is missing from scratch, match their names with NEW_VARIABLES."
        raise UserError(
            f"{source} cannot give {len(refused)} of the model's variables:\n"
            + "\n".join([*lines, fix if training else "Fine-tune the model first."])
        )
    if absent := [name for name, gap in gaps.items() if gap.kept is None]:
        names = abridge(absent, 20)
        logger.warning("These variables are not in %s, and start from scratch: %s.", source, names)
    if grown := [name for name in gaps if name not in absent]:
        logger.warning(
            "These variables keep the layers or the tokens that %s has, and the rest of each "
            "starts from scratch: %s.",
            source,
            abridge(grown, 20),
        )
    logger.info("The weights come from %s.", source)


def trained_weights(run: Run) -> tuple[int, Read]:
    """The step to predict, score or export, and the way to read its variables."""
    if run.experiment.checkpoint_step == "all":
        raise UserError("CHECKPOINT_STEP = 'all' is for --mode=eval; give a step or 'best'")
    return next(_chosen_weights(run))


def trained_variables(run: Run) -> tuple[int, Arrays]:
    """That step, and all its variables."""
    step, read = trained_weights(run)
    return step, read(run.lowering.abstract_variables)


def chosen_variables(run: Run) -> Iterator[tuple[int, Arrays]]:
    """Each step that `CHECKPOINT_STEP` stands for, and its variables."""
    for step, read in _chosen_weights(run):
        try:
            variables = read(run.lowering.abstract_variables)
        except RemovedCheckpoint:
            # Hosts may differ in what they found, so only a host that is alone goes on.
            if run.experiment.checkpoint_step != "all" or jax.process_count() > 1:
                raise
            logger.warning("Step %d was removed or renamed in the meantime, and is left out.", step)
            continue
        yield step, variables
        del variables  # Or two checkpoints would be in memory at once.


def _chosen_weights(run: Run) -> Iterator[tuple[int, Read]]:
    """The steps of `CHECKPOINT_STEP`, not read yet. Step 0 is what an untrained run starts from."""
    experiment = run.experiment
    has_start = experiment.pretrained or experiment.initial_checkpoint_path
    if has_start and not run.checkpoints.steps and not experiment.checkpoint_step:
        yield 0, _starting_weights(run, training=False)
        return
    for step in _chosen_steps(run):
        logger.info("The weights come from step %d of %s.", step, run.folder.path)
        yield step, functools.partial(_restore, run, run.checkpoints[step])


def _restore(run: Run, checkpoint: Checkpoint, names: Iterable[str]) -> Arrays:
    return checkpoint.restore("variables", _abstract(run, names))


def _abstract(run: Run, names: Iterable[str]) -> dict[str, jax.ShapeDtypeStruct]:
    every = run.lowering.abstract_variables
    return {name: every[name] for name in names}


def _chosen_steps(run: Run) -> list[int]:
    checkpoints, wanted = run.checkpoints, run.experiment.checkpoint_step
    if checkpoints.steps and wanted == "best":
        return [_best_step(run)]
    if isinstance(wanted, int) and wanted in checkpoints.steps:
        return [wanted]
    if checkpoints.steps and wanted in ("all", None):
        return checkpoints.steps if wanted == "all" else checkpoints.steps[-1:]
    if checkpoints.steps:
        fault = f"CHECKPOINT_STEP = {wanted}, but {checkpoints.path} has steps {checkpoints.steps}."
    else:
        fault = f"{run.folder.path} has no checkpoint. Train, or name a run with --model_dir."
    if renamed := checkpoints.renamed():
        fault += f" To use {abridge(renamed)}, rename it to its step's number."
    raise UserError(fault)


def _best_step(run: Run) -> int:
    retention = run.experiment.retention
    if best := retention.best(saves_in(run.checkpoints)):
        return best.step
    raise UserError(
        f"CHECKPOINT_STEP = 'best', but no checkpoint in {run.checkpoints.path} was evaluated "
        f"for {retention.best_metric or 'loss'} as it was trained"
    )


def from_public_checkpoint(run: Run) -> tuple[Read, dict[str, Gap]]:
    """The weights of `PRETRAINED`, and what it lacks."""
    checkpoint, variables = run.public_checkpoint, run.lowering.graph.all_variables
    # The hosts pool what they read. A download's folder is named after its commit.
    hosts.agree("their copies of PRETRAINED", {"folder": checkpoint.folder.name})

    def read(names: Iterable[str]) -> Arrays:
        return checkpoint.read(variables, _abstract(run, names))

    assert run.corpus.token_ids
    return read, checkpoint.gaps(variables, run.corpus.token_ids.size)
