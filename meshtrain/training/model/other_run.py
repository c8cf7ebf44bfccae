"""First weights from another run's checkpoint, whose model may have fewer layers or tokens."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from meshtrain.language import Shape
from meshtrain.language.errors import abridge, differences
from meshtrain.language.graph import Variable
from meshtrain.layers.lora import LoRA
from meshtrain.models.interface import architecture
from meshtrain.pretrained.reading import Gap
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.model.packed import restore_unpacked
from meshtrain.training.step.interface import Arrays
from meshtrain.training.storage.saved_vocabulary import has_same_ids

_MAY_GROW = ("layers", "vocab")  # Either is a variable's first dimension.

logger = logging.getLogger(__name__)


def from_other_run(model: LoadedModel) -> tuple[Callable[[Iterable[str]], Arrays], dict[str, Gap]]:
    """A function that reads the named variables of `INITIAL_CHECKPOINT_PATH`, and what it lacks."""
    checkpoint, variables = model.sources.initial_checkpoint, model.variables
    abstract, saved = model.abstract(variables), checkpoint.metadata
    shapes = {name: _parsed(text) for name, text in saved["variables"].items()}
    lora = LoRA.from_record(saved["model"])
    to_merge = _adapters_to_merge(model, lora, shapes) if lora else {}
    factor_shapes = {name: shapes.pop(name) for factors in to_merge.values() for name in factors}
    pieces = {name: _pieces(variable, shapes) for name, variable in variables.items()}
    pieces |= dict.fromkeys(_moved_into_the_stack(pieces), ())

    gaps = {}
    for name, variable in variables.items():
        if not pieces[name] or shapes[name] != variable.shape:
            reason = f"it is saved as {shapes.get(name, 'absent')}, and wanted as {variable.shape}"
            count = sum(shapes[piece][0].size for piece in pieces[name])
            kept = np.indices(variable.shape.sizes, sparse=True)[0] < count if count else None
            gaps[name] = Gap(reason, kept)
    if model.encoder.token_ids and not has_same_ids(checkpoint, model.encoder):
        gap = Gap("it was trained with another vocabulary; name that one with VOCABULARY")
        gaps |= dict.fromkeys(_indexed_by_token(model), gap)

    used = {piece for names in pieces.values() for piece in names}
    if unused := [name for name in shapes if name not in variables and name not in used]:
        logger.warning("These variables of the checkpoint are not used: %s.", abridge(unused, 20))
    # The upper-case entries say where that run began, and are not settings of its model.
    before = {name: value for name, value in saved["model"].items() if not name.isupper()}
    if changes := differences(before, architecture(model.definition.model, before), limit=20):
        logger.warning("The checkpoint's model has other settings:\n%s", changes)

    def restore(wanted: Mapping[str, jax.ShapeDtypeStruct], like: str | None = None) -> Arrays:
        """The saved variables, each kernel with any adapter that the run does not go on with."""
        arrays = restore_unpacked(model, checkpoint, wanted, like)
        for name in arrays.keys() & to_merge:
            whole = wanted[name].sharding.update(spec=PartitionSpec())
            factors = {
                factor: jax.ShapeDtypeStruct(factor_shapes[factor].sizes, "float32", sharding=whole)
                for factor in to_merge[name]
            }
            a_and_b = checkpoint.restore("variables", factors)
            assert lora
            merged = functools.partial(lora.folded, variables[like or name])
            merge = jax.jit(merged, out_shardings=wanted[name].sharding)
            arrays[name] = merge(arrays[name], *map(a_and_b.get, factors)).astype(
                wanted[name].dtype
            )
        return arrays

    def read_grown(name: str) -> jax.Array:
        """The saved pieces end to end, and then zeros."""
        wanted = abstract[name]
        # The saved size need not divide over the devices.
        unsplit = wanted.sharding.update(spec=PartitionSpec(None, *wanted.sharding.spec[1:]))
        as_saved = {x: wanted.update(shape=shapes[x].sizes, sharding=unsplit) for x in pieces[name]}
        restored = restore(as_saved, like=name)
        pad = jax.jit(_joined_and_padded, static_argnums=1, out_shardings=wanted.sharding)
        return pad([restored[piece] for piece in pieces[name]], wanted.shape[0])

    def read(names: Iterable[str]) -> Arrays:
        names = list(names)
        whole = restore({x: abstract[x] for x in names if x not in gaps})
        return whole | {name: read_grown(name) for name in names if name in gaps}

    return read, gaps


def _adapters_to_merge(
    model: LoadedModel, lora: LoRA, saved: Mapping[str, Shape]
) -> dict[str, list[str]]:
    """The saved kernels whose adapters the run cannot go on training, each with its factors."""
    is_alike = any(x.recorded() == lora.recorded() for x in model.definition.transforms)
    kept = model.variables if is_alike else {}
    to_merge = {
        name: factors
        for name in saved
        if (factors := [x for x in lora.beside(name) if x in saved])
        and factors[0].replace("/remainder/", "/") not in kept
    }
    if to_merge:
        logger.info("The checkpoint's LoRA adapters are merged into %d kernel(s).", len(to_merge))
    return to_merge


def _parsed(text: str) -> Shape:
    """A shape from its text, as in `[layers=2, d_model=8]`."""
    return Shape([(name, int(size)) for name, size in re.findall(r"(\w+)=(\d+)", text)])


def _pieces(variable: Variable, saved: dict[str, Shape]) -> tuple[str, ...]:
    """The saved variables that, end to end, are this one or its start.

    In a stack that has grown, a layer that was left over now begins the pattern's next repeat.
    """
    name, new = variable.name, variable.shape
    if (old := saved.get(name)) == new:
        return (name,)
    if not old or old.names != new.names or old.dims[1:] != new.dims[1:]:
        return ()
    if new[0].name not in _MAY_GROW or new[0].size < old[0].size:
        return ()
    left_over = name.replace("/layer_", "/remainder/layer_", 1)
    return (name, left_over) if left_over != name and left_over in saved else (name,)


def _moved_into_the_stack(pieces: dict[str, tuple[str, ...]]) -> list[str]:
    """The left-over layers that are new, since the saved ones of those names joined the stack."""
    return [piece for names in pieces.values() for piece in names[1:] if piece in pieces]


def _joined_and_padded(pieces: list[jax.Array], size: int) -> jax.Array:
    joined = jnp.concatenate(pieces)
    return jnp.pad(joined, [(0, size - len(joined))] + [(0, 0)] * (joined.ndim - 1))


def _indexed_by_token(model: LoadedModel) -> list[str]:
    """The variables with an entry for each token. A user's model may name that dimension freely."""
    assert model.encoder.token_ids
    size, variables = model.encoder.token_ids.size, model.variables.values()
    named = [v.name for v in variables if any("vocab" in name for name in v.shape.names)]
    return named or [v.name for v in variables if size in v.shape.sizes]
