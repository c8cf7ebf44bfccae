"""Operations that move values about without changing them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from meshtrain.language.arrays import align
from meshtrain.language.errors import UserError
from meshtrain.language.graph import Tensor, apply
from meshtrain.language.shapes import (
    Dimension,
    DimensionLike,
    Dimensions,
    Shape,
    ShapeLike,
    name_of,
)


def _rearrange(
    name: str, function: Callable[..., jax.Array], xs: Sequence[Tensor], shape: Shape
) -> Tensor:
    """Adds an operation that does no arithmetic."""
    return apply("reshape", function, xs, [shape], name=name, flops=0)[0]


def reshape(x: Tensor, new_shape: ShapeLike) -> Tensor:
    """Reads the same values, in row-major order, under another shape. Names play no part.

    >>> print(mt.evaluate(mt.reshape(mt.range(mt.Dimension("i", 6)), "rows:2,cols:3")))
    [[0 1 2]
     [3 4 5]]
    """
    shape = x.shape.resolve(new_shape)
    if shape.size != x.shape.size:
        raise UserError(f"cannot reshape {x.shape} to {shape}: they differ in size")
    if shape == x.shape:
        return x
    return _rearrange("reshape", lambda array: array.reshape(shape.sizes), [x], shape)


def broadcast(x: Tensor, new_shape: ShapeLike) -> Tensor:
    """Repeats `x` along the dimensions that it lacks, and puts all in the order of `new_shape`.

    >>> mt.broadcast(mt.ones("d_model:4"), ["batch:8", "d_model"]).shape
    [batch=8, d_model=4]
    """
    shape = x.shape.resolve(new_shape)
    if shape | x.shape != shape:
        raise UserError(f"cannot broadcast {x.shape} to {shape}, which lacks {x.shape - shape}")
    if shape == x.shape:
        return x

    def function(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(align(array, x.shape, shape), shape.sizes)

    return _rearrange("broadcast", function, [x], shape)


def transpose(x: Tensor, new_shape: ShapeLike) -> Tensor:
    """Puts the dimensions of `x` in the order of `new_shape`, which may be a list of names."""
    shape = x.shape.resolve(new_shape)
    if set(shape) != set(x.shape):
        raise UserError(f"cannot transpose {x.shape} to {shape}: their dimensions differ")
    return broadcast(x, shape)


def rename_dimension(x: Tensor, old_name: DimensionLike, new_name: DimensionLike) -> Tensor:
    """Gives a dimension another name. A layout may split the new name in another way.

    >>> mt.rename_dimension(mt.ones("batch:8,length:16"), "length", "memory_length").shape
    [batch=8, memory_length=16]
    """
    return rename_dimensions(x, {x.shape[old_name].name: name_of(new_name)})


def rename_dimensions(x: Tensor, new_names: Mapping[str, str]) -> Tensor:
    """Renames several dimensions in one operation, so that values move between devices once."""
    return reshape(x, renamed_shape(x, new_names))


def renamed_shape(x: Tensor, new_names: Mapping[str, str]) -> Shape:
    """The shape of `x` after a renaming. It also records any new name of the batch dimension."""
    batch_names = x.graph.row_dimensions
    new_batch_names = [new for old, new in new_names.items() if x.shape[old].name in batch_names]
    batch_names.update(new_batch_names)
    return Shape([(new_names.get(name, name), size) for name, size in x.shape])


def replace_dimensions(x: Tensor, old_dims: Dimensions, new_dims: ShapeLike) -> Tensor:
    """Reshapes some dimensions into others, which take the place of the first of `old_dims`.

    >>> x = mt.ones("batch:8,d_model:12")
    >>> mt.replace_dimensions(x, "d_model", "heads:3,d_kv:4").shape
    [batch=8, heads=3, d_kv=4]
    """
    old = x.shape.select(old_dims)
    first = old[0]
    with_only_first = x.shape - old.dims[1:]
    # A reshape is row-major, so the old dimensions must first lie side by side.
    adjacent = transpose(x, with_only_first.replace(first, *old))
    return reshape(adjacent, with_only_first.replace(first, *Shape(new_dims)))


def anonymize(x: Tensor, dims: Dimensions | None = None) -> Tensor:
    """Puts `_` before the names of `dims` (by default all), so that no layout splits them.

    >>> mt.anonymize(mt.ones("batch:8,heads:4"), "heads").shape
    [batch=8, _heads=4]
    """
    hidden = x.shape if dims is None else x.shape.select(dims)
    return rename_dimensions(x, {name: f"_{name}" for name in hidden.names})


def concat(xs: Sequence[Tensor], concat_dim_name: DimensionLike) -> Tensor:
    """Joins tensors end to end along a dimension. Their other dimensions must be the same.

    >>> mt.concat([mt.ones("batch:8,length:3"), mt.ones("length:2,batch:8")], "length").shape
    [batch=8, length=5]
    """
    if len(xs) == 1:
        return xs[0]
    name = name_of(concat_dim_name)
    first_shape = xs[0].shape
    xs = [transpose(x, first_shape.replace(name, x.shape[name])) for x in xs]
    shape = first_shape.resize(name, sum(x.shape[name].size for x in xs))

    def function(*arrays: jax.Array) -> jax.Array:
        return jnp.concat(arrays, axis=shape.axis(name))

    return _rearrange("concat", function, xs, shape)


def slice(x: Tensor, begin: int, size: int, slice_dim_name: DimensionLike) -> Tensor:
    """The `size` entries from index `begin` along a dimension, which keeps its name."""
    dim = x.shape[slice_dim_name]
    if not 0 <= begin < begin + size <= dim.size:
        raise UserError(f"cannot take {size} entries of {dim} from index {begin}")
    if size == dim.size:
        return x

    def function(array: jax.Array) -> jax.Array:
        return jax.lax.slice_in_dim(array, begin, begin + size, axis=x.shape.axis(dim))

    return _rearrange("slice", function, [x], x.shape.resize(dim, size))


def split(
    x: Tensor, split_dim: DimensionLike, num_or_size_splits: int | Sequence[int]
) -> list[Tensor]:
    """Cuts `x` along a dimension into a number of equal parts, or into parts of the given sizes.

    >>> [part.shape for part in mt.split(mt.ones("length:6"), "length", [4, 2])]
    [[length=4], [length=2]]
    """
    dim = x.shape[split_dim]
    sizes: Sequence[int]
    if isinstance(num_or_size_splits, int):
        sizes = [dim.size // num_or_size_splits] * num_or_size_splits
    else:
        sizes = num_or_size_splits
    if sum(sizes) != dim.size:
        raise UserError(f"cannot split {dim} into {num_or_size_splits}")
    ends = itertools.accumulate(sizes)
    return [slice(x, end - size, size, dim) for end, size in zip(ends, sizes, strict=True)]


def stack(xs: Sequence[Tensor], dim_name: str, axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new dimension, which goes at index `axis`.

    >>> mt.stack([mt.ones("d_model:4"), mt.zeros("d_model:4")], "pair").shape
    [pair=2, d_model=4]
    """
    dims = list(xs[0].shape)
    dims.insert(axis % (len(dims) + 1), Dimension(dim_name, len(xs)))
    xs = [transpose(x, xs[0].shape) for x in xs]
    return _rearrange("stack", lambda *arrays: jnp.stack(arrays, axis), xs, Shape(dims))


def unstack(x: Tensor, dim: DimensionLike) -> list[Tensor]:
    """A tensor for each index of `dim`, without that dimension. It undoes `stack`."""
    axis = x.shape.axis(dim)
    shapes = [x.shape - dim] * x.shape[dim].size

    def function(array: jax.Array) -> tuple[jax.Array, ...]:
        return jnp.unstack(array, axis=axis)

    return list(apply("reshape", function, [x], shapes, name="unstack", flops=0))


def pad(x: Tensor, paddings: Sequence[int], dim_name: DimensionLike) -> Tensor:
    """Adds `paddings[0]` zeros at the start of a dimension, and `paddings[1]` at its end."""
    dim = x.shape[dim_name]
    before, after = paddings
    if before == 0 and after == 0:
        return x
    widths = [(before, after) if other == dim else (0, 0) for other in x.shape]
    shape = x.shape.resize(dim, before + dim.size + after)
    return _rearrange("pad", lambda array: jnp.pad(array, widths), [x], shape)


def shift(x: Tensor, offset: int, dim: DimensionLike, wrap: bool) -> Tensor:
    """Moves entry `i` of `dim` to `i + offset`. Zeros come in at the edge, unless it wraps around.

    >>> print(mt.evaluate(mt.shift(mt.constant([1, 2, 3], "i:3"), 1, "i", wrap=False)))
    [0 1 2]
    """
    axis = x.shape.axis(dim)
    size = x.shape[dim].size
    distance = max(-size, min(offset, size))
    # For each axis, the zeros (before, after, between). Negative padding cuts entries off.
    padding = [(0, 0, 0)] * len(x.shape)
    padding[axis] = (distance, -distance, 0)

    def function(array: jax.Array) -> jax.Array:
        if wrap:
            return jnp.roll(array, offset, axis)
        return jax.lax.pad(array, jnp.zeros((), array.dtype), padding)

    return _rearrange("shift", function, [x], x.shape)


def halo_exchange(
    x: Tensor,
    blocks_dim: DimensionLike,
    block_size_dim: DimensionLike,
    halo_size: int | tuple[int, int],
    wrap: bool = False,
) -> Tensor:
    """Extends each block of a sequence with entries of the blocks before and after it.

    Args:
        blocks_dim: Counts the blocks.
        block_size_dim: Runs along one block. It grows by the halos.
        halo_size: The number of entries to add at each end, or a pair `(before, after)`.
        wrap: The first block and the last are neighbours. Otherwise zeros lie beyond them.

    >>> x = mt.constant([[1, 2], [3, 4]], "blocks:2,i:2")
    >>> print(mt.evaluate(mt.halo_exchange(x, "blocks", "i", 1)))
    [[0 1 2 3]
     [2 3 4 0]]
    """
    before, after = (halo_size, halo_size) if isinstance(halo_size, int) else halo_size
    size = x.shape[block_size_dim].size
    # A halo that is wider than a block reaches several neighbours.
    blocks_before = math.ceil(before / size)
    blocks_after = math.ceil(after / size)
    parts = []
    for distance in range(-blocks_before, blocks_after + 1):
        # Counted from a block's own start, it wants the entries from -before to size + after,
        # and the neighbour at this distance holds those from neighbour_start on.
        neighbour_start = distance * size
        start = max(0, -before - neighbour_start)
        end = min(size, size + after - neighbour_start)
        part = slice(x, start, end - start, block_size_dim)
        if distance != 0:
            part = shift(part, -distance, blocks_dim, wrap)
        parts.append(part)
    return concat(parts, block_size_dim)
