"""Operations that move values about without changing them."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from meshtrain.language.errors import UserError
from meshtrain.language.shapes import (
    Dimension,
    DimensionLike,
    Dimensions,
    Shape,
    ShapeLike,
    name_of,
)
from meshtrain.language.tensor import Tensor, align, apply


def _rearrange(
    name: str, function: Callable[..., jax.Array], xs: Sequence[Tensor], shape: Shape
) -> Tensor:
    return apply("reshape", function, xs, [shape], name=name, flops=0)[0]


def reshape(x: Tensor, new_shape: ShapeLike) -> Tensor:
    """Reads the same values, in row-major order, under another shape. Names play no part."""
    shape = x.shape.resolve(new_shape)
    if shape.size != x.shape.size:
        raise UserError(f"cannot reshape {x.shape} to {shape}: they differ in size")
    if shape == x.shape:
        return x
    return _rearrange("reshape", lambda array: array.reshape(shape.sizes), [x], shape)


def broadcast(x: Tensor, new_shape: ShapeLike) -> Tensor:
    """Repeats `x` along the dimensions that it lacks, and puts all in the order of `new_shape`."""
    shape = x.shape.resolve(new_shape)
    if shape | x.shape != shape:
        raise UserError(f"cannot broadcast {x.shape} to {shape}, which lacks {x.shape - shape}")
    if shape == x.shape:
        return x

    def function(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(align(array, x.shape, shape), shape.sizes)

    return _rearrange("broadcast", function, [x], shape)


def transpose(x: Tensor, new_shape: ShapeLike) -> Tensor:
    shape = x.shape.resolve(new_shape)
    if set(shape) != set(x.shape):
        raise UserError(f"cannot transpose {x.shape} to {shape}: their dimensions differ")
    return broadcast(x, shape)


def rename_dimension(x: Tensor, old_name: DimensionLike, new_name: DimensionLike) -> Tensor:
    """The same values under another name, which a layout may split in another way."""
    return rename_dimensions(x, {x.shape[old_name].name: name_of(new_name)})


def rename_dimensions(x: Tensor, new_names: Mapping[str, str]) -> Tensor:
    """Renames several dimensions in one move, so that the values move between devices once."""
    return reshape(x, renamed_shape(x, new_names))


def renamed_shape(x: Tensor, new_names: Mapping[str, str]) -> Shape:
    """The graph is told if the batch dimension gets one more name."""
    rows = x.graph.row_dimensions
    rows.update([new for old, new in new_names.items() if x.shape[old].name in rows])
    return Shape([(new_names.get(name, name), size) for name, size in x.shape])


def replace_dimensions(x: Tensor, old_dims: Dimensions, new_dims: ShapeLike) -> Tensor:
    """Reshapes some dimensions into others, which take the place of the first."""
    old = x.shape.select(old_dims)
    frame = x.shape - old.dims[1:]
    adjacent = transpose(x, frame.replace(old[0], *old))
    return reshape(adjacent, frame.replace(old[0], *Shape(new_dims)))


def anonymize(x: Tensor, dims: Dimensions | None = None) -> Tensor:
    """Puts `_` before the names of `dims` (by default all), so that no rule splits them."""
    hidden = x.shape if dims is None else x.shape.select(dims)
    return rename_dimensions(x, {name: f"_{name}" for name in hidden.names})


def concat(xs: Sequence[Tensor], concat_dim_name: DimensionLike) -> Tensor:
    if len(xs) == 1:
        return xs[0]
    name, first = name_of(concat_dim_name), xs[0].shape
    xs = [transpose(x, first.replace(name, x.shape[name])) for x in xs]
    shape = first.resize(name, sum(x.shape[name].size for x in xs))
    return _rearrange(
        "concat", lambda *arrays: jnp.concat(arrays, axis=first.axis(name)), xs, shape
    )


def slice(x: Tensor, begin: int, size: int, slice_dim_name: DimensionLike) -> Tensor:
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
    dim, sizes = x.shape[split_dim], num_or_size_splits
    if isinstance(sizes, int):
        sizes = [dim.size // sizes] * sizes
    if sum(sizes) != dim.size:
        raise UserError(f"cannot split {dim} into {num_or_size_splits}")
    ends = itertools.accumulate(sizes)
    return [slice(x, end - size, size, dim) for end, size in zip(ends, sizes, strict=True)]


def stack(xs: Sequence[Tensor], dim_name: str, axis: int = 0) -> Tensor:
    dims = list(xs[0].shape)
    dims.insert(axis % (len(dims) + 1), Dimension(dim_name, len(xs)))
    xs = [transpose(x, xs[0].shape) for x in xs]
    return _rearrange("stack", lambda *arrays: jnp.stack(arrays, axis), xs, Shape(dims))


def unstack(x: Tensor, dim: DimensionLike) -> list[Tensor]:
    axis, shapes = x.shape.axis(dim), [x.shape - dim] * x.shape[dim].size
    return list(
        apply("reshape", lambda a: jnp.unstack(a, axis=axis), [x], shapes, name="unstack", flops=0)
    )


def pad(x: Tensor, paddings: Sequence[int], dim_name: DimensionLike) -> Tensor:
    """Adds `paddings[0]` zeros before `dim_name` and `paddings[1]` after it."""
    dim, (before, after) = x.shape[dim_name], paddings
    if not before and not after:
        return x
    widths = [(before, after) if other == dim else (0, 0) for other in x.shape]
    shape = x.shape.resize(dim, before + dim.size + after)
    return _rearrange("pad", lambda array: jnp.pad(array, widths), [x], shape)


def shift(x: Tensor, offset: int, dim: DimensionLike, wrap: bool) -> Tensor:
    """Moves entry `i` to `i + offset`. Zeros come in at the edge, unless it wraps around."""
    axis, size = x.shape.axis(dim), x.shape[dim].size
    distance = max(-size, min(offset, size))
    edges = [(distance, -distance, 0) if i == axis else (0, 0, 0) for i in range(len(x.shape))]

    def function(array: jax.Array) -> jax.Array:
        if wrap:
            return jnp.roll(array, offset, axis)
        return jax.lax.pad(array, jnp.zeros((), array.dtype), edges)

    return _rearrange("shift", function, [x], x.shape)


def halo_exchange(
    x: Tensor,
    blocks_dim: DimensionLike,
    block_size_dim: DimensionLike,
    halo_size: int | tuple[int, int],
    wrap: bool = False,
) -> Tensor:
    """Extends each block with the entries before and after it, `halo_size` of each or a pair.

    Beyond the first block and the last there are zeros, unless it wraps around.
    """
    before, after = (halo_size, halo_size) if isinstance(halo_size, int) else halo_size
    size, parts = x.shape[block_size_dim].size, []
    for distance in range(-before // size, 1 - -after // size):
        start, end = max(0, -before - distance * size), min(size, after + size - distance * size)
        part = slice(x, start, end - start, block_size_dim)
        parts.append(shift(part, -distance, blocks_dim, wrap) if distance else part)
    return concat(parts, block_size_dim)
