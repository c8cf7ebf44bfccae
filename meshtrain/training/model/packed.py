"""Between a model's variables, as every source has them, and its arrays, which may be packed."""

import functools
from collections.abc import Callable, Iterable, Mapping

import jax
from jax.sharding import PartitionSpec

from meshtrain.language.packing import SCALES_SUFFIX, Packing
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import Arrays
from meshtrain.training.storage.checkpoints import Checkpoint


def as_held(
    model: LoadedModel, read: Callable[[Iterable[str]], Arrays], names: Iterable[str]
) -> Arrays:
    """The arrays for these variables. Only one of those to be packed is unpacked at a time."""
    packings, names = model.packings, list(names)
    arrays = read(name for name in names if name not in packings)
    for name in filter(packings.__contains__, names):
        like = model.abstract_arrays([name])
        pack = jax.jit(packings[name].pack, out_shardings=tuple(x.sharding for x in like.values()))
        arrays |= zip(like, jax.block_until_ready(pack(read([name])[name])), strict=True)
    return arrays


def rounded(model: LoadedModel, name: str, weights: jax.Array) -> jax.Array:
    """The values that the model computes with, if a source has these."""
    if not (packing := model.packings.get(name)):
        return weights
    return jax.jit(lambda x: packing.unpack(*packing.pack(x)).astype(x.dtype))(weights)


def restored_arrays(model: LoadedModel, checkpoint: Checkpoint, names: Iterable[str]) -> Arrays:
    """As `as_held`. What the checkpoint has in the model's own form is never unpacked."""
    saved, wanted, names = checkpoint.metadata["packed"], model.packed_dtypes, list(names)
    alike = [name for name in names if saved.get(name) == wanted.get(name)]
    read = functools.partial(restored_variables, model, checkpoint)
    arrays = checkpoint.restore("variables", model.abstract_arrays(alike))
    return arrays | as_held(model, read, (name for name in names if name not in alike))


def restored_variables(model: LoadedModel, checkpoint: Checkpoint, names: Iterable[str]) -> Arrays:
    return restore_unpacked(model, checkpoint, model.abstract(names))


def restore_unpacked(
    model: LoadedModel,
    checkpoint: Checkpoint,
    wanted: Mapping[str, jax.ShapeDtypeStruct],
    like: str | None = None,
) -> Arrays:
    """Some of a checkpoint's variables. `like` is the model's name for them, if it has another."""
    packed = checkpoint.metadata["packed"]
    arrays = checkpoint.restore("variables", {k: x for k, x in wanted.items() if k not in packed})
    for name in (name for name in wanted if name in packed):
        variable, x = model.variables[like or name], wanted[name]
        inputs = variable.input_dims
        assert inputs
        packing = Packing(
            packed[name],
            inputs,
            variable.shape - variable.shape.dims[: variable.shape.axis(inputs[-1]) + 1],
        )
        # The model's layout need not divide the packed sizes.
        whole = x.sharding.update(spec=PartitionSpec())
        parts = zip((name, name + SCALES_SUFFIX), jax.eval_shape(packing.pack, x), strict=True)
        saved = {part: shape.update(sharding=whole) for part, shape in parts}
        found = checkpoint.restore("variables", saved)
        unpack = jax.jit(functools.partial(_unpacked, packing, x.dtype), out_shardings=x.sharding)
        arrays[name] = unpack(*map(found.get, saved))
    return arrays


def _unpacked(packing: Packing, dtype: jax.typing.DTypeLike, *arrays: jax.Array) -> jax.Array:
    return packing.unpack(*arrays).astype(dtype)
