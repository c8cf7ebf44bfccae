"""Convolution layers. Each takes `[..., *spatial, channels]`, and has no bias."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from meshtrain import language as mt
from meshtrain.language import Dimension, Shape, Tensor, UserError, VariableDType
from meshtrain.language.graph import Initializer
from meshtrain.language.operations.convolution import Padding

# One size for all spatial dimensions, or one for each.
Sizes = int | Sequence[int]

_FILTER_NAMES = ("fd", "fh", "fw")  # A filter's depth, height and width.


def conv1d(
    x: Tensor, output_dim: Dimension, filter_size: int = 3, stride: int = 1, **options: Any
) -> Tensor:
    """A convolution of `[..., length, channels]`. It takes the other options of `conv2d` too.

    The filter is centred, unless `padding="CAUSAL"`.
    """
    return convolve(x, output_dim, filter_size, stride, **options, rank=1, transposed=False)


def conv2d(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes = 3,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    filter_initializer: Initializer | None = None,
    variable_dtype: VariableDType | None = None,
    name: str | None = None,
) -> Tensor:
    """A convolution of `[..., height, width, channels]`, with no bias.

    The spatial dimensions keep their names, and a layout may split them.

    Args:
        output_dim: The output's channels.
        filter_size: One size, or one for each spatial dimension. So is `strides`.
        padding: "SAME", "VALID", "CAUSAL", or the zeros `(before, after)` for each dimension.
        name: The scope of the variable `kernel`.

    >>> image = mt.ones("batch:8,rows:32,cols:32,colors:3")
    >>> mt.layers.conv2d(image, mt.Dimension("channels", 16), strides=2).shape
    [batch=8, rows=16, cols=16, channels=16]
    """
    options = padding, filter_initializer, variable_dtype, name
    return convolve(x, output_dim, filter_size, strides, *options, rank=2, transposed=False)


def conv3d(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes = 3,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    filter_initializer: Initializer | None = None,
    variable_dtype: VariableDType | None = None,
    name: str | None = None,
) -> Tensor:
    """A convolution of `[..., depth, height, width, channels]`, with the arguments of `conv2d`."""
    options = padding, filter_initializer, variable_dtype, name
    return convolve(x, output_dim, filter_size, strides, *options, rank=3, transposed=False)


def conv1d_transpose(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes = 2,
    strides: Sizes = 2,
    padding: Padding = "SAME",
    filter_initializer: Initializer | None = None,
    variable_dtype: VariableDType | None = None,
    name: str | None = None,
) -> Tensor:
    """Upsamples `[..., length, channels]`, as `conv2d_transpose` does an image."""
    options = padding, filter_initializer, variable_dtype, name
    return convolve(x, output_dim, filter_size, strides, *options, rank=1, transposed=True)


def conv2d_transpose(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes = 2,
    strides: Sizes = 2,
    padding: Padding = "SAME",
    filter_initializer: Initializer | None = None,
    variable_dtype: VariableDType | None = None,
    name: str | None = None,
) -> Tensor:
    """Upsamples `[..., height, width, channels]` by `strides`, with the adjoint of a `conv2d`.

    It takes the arguments of `conv2d`.

    >>> image = mt.ones("rows:8,cols:8,channels:16")
    >>> mt.layers.conv2d_transpose(image, mt.Dimension("colors", 3)).shape
    [rows=16, cols=16, colors=3]
    """
    options = padding, filter_initializer, variable_dtype, name
    return convolve(x, output_dim, filter_size, strides, *options, rank=2, transposed=True)


def conv3d_transpose(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes = 2,
    strides: Sizes = 2,
    padding: Padding = "SAME",
    filter_initializer: Initializer | None = None,
    variable_dtype: VariableDType | None = None,
    name: str | None = None,
) -> Tensor:
    """Upsamples `[..., depth, height, width, channels]`, as `conv2d_transpose` does an image."""
    options = padding, filter_initializer, variable_dtype, name
    return convolve(x, output_dim, filter_size, strides, *options, rank=3, transposed=True)


def convolve(
    x: Tensor,
    output_dim: Dimension,
    filter_size: Sizes,
    strides: Sizes,
    padding: Padding = "SAME",
    filter_initializer: Initializer | None = None,
    variable_dtype: VariableDType | None = None,
    name: str | None = None,
    *,
    rank: int,
    transposed: bool,
) -> Tensor:
    """Makes a variable `kernel`, and convolves `rank` spatial dimensions of `x` with it."""
    if x.shape[-1].name == output_dim.name:
        x = mt.anonymize(x, output_dim.name)  # A kernel cannot have one name twice.
    input_dim = x.shape[-1]
    taps = filter_shape(filter_size, rank)
    if transposed:
        shape = taps + [output_dim, input_dim]
        default_name = f"conv{rank}d_transpose"
    else:
        shape = taps + [input_dim, output_dim]
        default_name = f"conv{rank}d"
    with mt.variable_scope(name, default_name):
        kernel = mt.get_variable(
            "kernel", shape, variable_dtype, filter_initializer, input_dims=shape.dims[:-1]
        )
        x = mt.cast(x, kernel.dtype)
        return mt.convolution(x, kernel, per_dimension(strides, rank), padding, transposed)


def bspline_kernel(
    first: Dimension, second: Dimension, order: int = 4, rank: int = 3, dtype: DTypeLike = "float32"
) -> Tensor:
    """A constant kernel `[*taps, first, second]` for `mt.convolution` that smooths each channel.

    It has `order + 1` taps along each of `rank` spatial dimensions, and they sum to 1.

    >>> mt.layers.bspline_kernel(*mt.Shape("input:2,output:2"), order=2, rank=2).shape
    [fh=3, fw=3, input=2, output=2]
    """
    if order not in (2, 4, 6, 8) or first.size != second.size:
        raise UserError(
            "a B-spline kernel has an order of 2, 4, 6 or 8 and two channel dimensions of one "
            f"size, not {order}, {first} and {second}"
        )
    # The filter is a row of Pascal's triangle along each spatial dimension.
    row = np.array([math.comb(order, index) for index in range(order + 1)]) / 2**order
    spatial_filter = functools.reduce(np.multiply.outer, [row] * rank, np.ones(()))
    kernel = np.multiply.outer(spatial_filter, np.eye(first.size))
    return mt.constant(kernel, filter_shape(order + 1, rank) + [first, second], dtype)


def per_dimension(sizes: Sizes, rank: int) -> tuple[int, ...]:
    """A size for each of `rank` spatial dimensions."""
    expanded = (sizes,) * rank if isinstance(sizes, int) else tuple(sizes)
    if len(expanded) != rank:
        raise UserError(f"a layer in {rank} dimension(s) takes one size or {rank}, not {sizes}")
    return expanded


def filter_shape(sizes: Sizes, rank: int) -> Shape:
    """The spatial dimensions of a filter or a pooling window, such as `[fh=3, fw=3]`."""
    return Shape(zip(_FILTER_NAMES[-rank:], per_dimension(sizes, rank), strict=True))


def spatial_dims(x: Tensor, rank: int) -> tuple[Dimension, ...]:
    """The `rank` dimensions of `x` that come before its channels."""
    return x.shape.dims[-rank - 1 : -1]
