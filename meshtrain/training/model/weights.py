"""Reads a model's variables: from its run's checkpoints, another's, or their initializers."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from meshtrain.language import UserError
from meshtrain.language.errors import abridge
from meshtrain.language.patterns import matches_any
from meshtrain.pretrained.reading import Gap
from meshtrain.training import hosts
from meshtrain.training.model.labels import in_order, order_of_classes
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.model.other_run import from_other_run
from meshtrain.training.model.packed import as_held, restored_arrays, restored_variables, rounded
from meshtrain.training.model.sources import WeightSources
from meshtrain.training.step.interface import Arrays
from meshtrain.training.storage.checkpoints import RemovedCheckpoint
from meshtrain.training.storage.retention import saves_in

# Puts the named variables on their devices. Every host calls it alike.
Read = Callable[[Iterable[str]], Arrays]

logger = logging.getLogger(__name__)


class Weights(NamedTuple):
    """A model's weights, not read yet."""

    variables: Read  # As the source has them, with none packed.
    arrays: Read  # As the model computes with them.


def initial_variables(model: LoadedModel) -> Arrays:
    """The arrays before any step: from `PRETRAINED`, `INITIAL_CHECKPOINT_PATH` or the seed.

    A variable that the first weights lack, in whole or in part, is refused. In training, what is
    missing of a variable that `NEW_VARIABLES` matches is initialised instead.
    """
    return first_weights(model).arrays(model.variables)


def first_weights(model: LoadedModel, training: bool = True) -> Weights:
    """The same, not read yet."""
    sources = model.sources
    if not sources.start:
        from_the_seed = functools.partial(_initialized, model)
        return Weights(from_the_seed, functools.partial(as_held, model, from_the_seed))
    read, gaps = from_public_checkpoint(model) if sources.pretrained else from_other_run(model)
    own_gaps = {name: gap for name, gap in gaps.items() if not model.definition.is_added(name)}
    _check_gaps(sources, own_gaps, training)
    class_order, of_model = order_of_classes(model.definition.model, sources), model.variables

    def completed(names: Iterable[str]) -> Arrays:
        names = list(names)
        variables = read(x for x in names if x not in gaps or gaps[x].kept is not None)
        variables = {
            name: in_order(of_model[name], x, class_order) for name, x in variables.items()
        }
        lacking = [name for name in names if name in gaps]
        initial = _initialized(model, lacking) if lacking else {}
        for name, new in initial.items():
            if name in variables:
                fill = jax.jit(jnp.where, out_shardings=new.sharding)
                new = fill(gaps[name].kept, variables[name], new)
            variables[name] = new
        return variables

    def arrays(names: Iterable[str]) -> Arrays:
        """A public checkpoint's kernels are packed on their way in, a layer at a time."""
        packings, names = model.packings if sources.pretrained else {}, list(names)
        direct = {name: packings[name] for name in names if name in packings and name not in gaps}
        others = as_held(model, completed, (name for name in names if name not in direct))
        if not direct:
            return others
        like, variables = model.abstract_arrays(direct), list(of_model.values())
        return others | sources.public_checkpoint.read(variables, like, direct)

    return Weights(completed, arrays)


def _initialized(model: LoadedModel, names: Iterable[str]) -> Arrays:
    stored = (model.lowering.graph.variables[model.scope + name] for name in names)
    values = model.lowering.initial_values([x.unpacked or x for x in stored], model.seed)
    return {name.removeprefix(model.scope): x for name, x in values.items()}


def _check_gaps(sources: WeightSources, gaps: dict[str, Gap], training: bool) -> None:
    """Refuses a gap that the run may not fill by training, and tells of the others."""
    source, patterns = sources.start, sources.new_variables if training else ()
    refused = [name for name in gaps if not matches_any(name, patterns)]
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


def trained_weights(model: LoadedModel) -> tuple[int, Weights]:
    """The step to predict, score or export, and the way to read its variables."""
    if model.sources.checkpoint_step == "all":
        raise UserError("CHECKPOINT_STEP = 'all' is for --mode=eval; give a step or 'best'")
    return next(_chosen_weights(model))


def trained_variables(model: LoadedModel) -> tuple[int, Arrays]:
    """That step, and all its variables."""
    step, weights = trained_weights(model)
    return step, weights.arrays(model.variables)


def chosen_variables(model: LoadedModel) -> Iterator[tuple[int, Arrays]]:
    """Each step that `CHECKPOINT_STEP` stands for, and its variables."""
    for step, weights in _chosen_weights(model):
        try:
            variables = weights.arrays(model.variables)
        except RemovedCheckpoint:
            # Hosts may differ in what they found, so only a host that is alone goes on.
            if model.sources.checkpoint_step != "all" or jax.process_count() > 1:
                raise
            logger.warning("Step %d was removed or renamed in the meantime, and is left out.", step)
            continue
        yield step, variables
        del variables  # Or two checkpoints would be in memory at once.


def folded(model: LoadedModel, read: Read, names: Iterable[str]) -> Arrays:
    """The named variables, as a model with no transforms would hold them."""
    weights = {name: rounded(model, name, x) for name, x in read(names).items()}
    variables = model.variables
    for transform, name in itertools.product(model.definition.transforms, list(weights)):
        if added := [x for x in transform.beside(name) if x in variables]:
            fold = functools.partial(transform.folded, variables[name])
            arguments = weights[name], *map(read(added).get, added)
            weights[name] = jax.jit(fold, out_shardings=weights[name].sharding)(*arguments)
    return weights


def _chosen_weights(model: LoadedModel) -> Iterator[tuple[int, Weights]]:
    """The steps of `CHECKPOINT_STEP`, not read yet. Step 0 is what an untrained run starts from."""
    sources = model.sources
    if sources.start and not sources.checkpoints.steps and not sources.checkpoint_step:
        yield 0, first_weights(model, training=False)
        return
    for step in _chosen_steps(sources):
        logger.info("The weights come from step %d of %s.", step, sources.checkpoints.path.parent)
        given = model, sources.checkpoints[step]
        yield (
            step,
            Weights(*(functools.partial(x, *given) for x in (restored_variables, restored_arrays))),
        )


def _chosen_steps(sources: WeightSources) -> list[int]:
    checkpoints, wanted = sources.checkpoints, sources.checkpoint_step
    if checkpoints.steps and wanted == "best":
        return [_best_step(sources)]
    if isinstance(wanted, int) and wanted in checkpoints.steps:
        return [wanted]
    if checkpoints.steps and wanted in ("all", None):
        return checkpoints.steps if wanted == "all" else checkpoints.steps[-1:]
    if checkpoints.steps:
        fault = f"CHECKPOINT_STEP = {wanted}, but {checkpoints.path} has steps {checkpoints.steps}."
    else:
        fault = (
            f"{checkpoints.path.parent} has no checkpoint. Train, or name a run with --model_dir."
        )
    if renamed := checkpoints.renamed():
        fault += f" To use {abridge(renamed)}, rename it to its step's number."
    raise UserError(fault)


def _best_step(sources: WeightSources) -> int:
    retention = sources.retention
    if best := retention.best(saves_in(sources.checkpoints)):
        return best.step
    raise UserError(
        f"CHECKPOINT_STEP = 'best', but no checkpoint in {sources.checkpoints.path} was evaluated "
        f"for {retention.best_metric or 'loss'} as it was trained"
    )


def from_public_checkpoint(model: LoadedModel) -> tuple[Read, dict[str, Gap]]:
    """The weights of `PRETRAINED`, and what it lacks."""
    checkpoint, variables = model.sources.public_checkpoint, list(model.variables.values())
    # The hosts pool what they read. A download's folder is named after its commit.
    hosts.agree("their copies of PRETRAINED", {"folder": checkpoint.folder.name})

    def read(names: Iterable[str]) -> Arrays:
        return checkpoint.read(variables, model.abstract(names))

    assert model.encoder.token_ids
    return read, checkpoint.gaps(variables, model.encoder.token_ids.size)
