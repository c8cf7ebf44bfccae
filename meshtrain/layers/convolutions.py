"""Convolution and pooling layers. Each takes `[..., *spatial, channels]`, and has no bias."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.typing import DTypeLike

from meshtrain import language as mt
from meshtrain.language import Dimension, Shape, Tensor, UserError, VariableDType
from meshtrain.language.operations.convolution import Padding
from meshtrain.language.shapes import DimensionLike
from meshtrain.language.variables import Initializer

Sizes = int | Sequence[int]

_TAPS = ("fd", "fh", "fw")


def _each(sizes: Sizes, rank: int) -> tuple[int, ...]:
    each = (sizes,) * rank if isinstance(sizes, int) else tuple(sizes)
    if len(each) != rank:
        raise UserError(f"a layer in {rank} dimension(s) takes one size or {rank}, not {sizes}")
    return each


def _taps(widths: Sequence[int]) -> Shape:
    return Shape(zip(_TAPS[-len(widths) :], widths, strict=True))


def _convolution_layer(rank: int, transposed: bool = False) -> Callable[..., Tensor]:
    def layer(
        x: Tensor,
        output_dim: Dimension,
        filter_size: Sizes = 2 if transposed else 3,
        strides: Sizes = 2 if transposed else 1,
        padding: Padding = "SAME",
        filter_initializer: Initializer | None = None,
        variable_dtype: VariableDType | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Makes a variable `kernel`, and applies `mt.convolution` with it."""
        if x.shape[-1].name == output_dim.name:
            x = mt.anonymize(x, output_dim.name)  # A kernel cannot have one name twice.
        taps, channels = _taps(_each(filter_size, rank)), [x.shape[-1], output_dim]
        shape = taps + (channels[::-1] if transposed else channels)
        with mt.variable_scope(name, f"conv{rank}d" + "_transpose" * transposed):
            kernel = mt.get_variable(
                "kernel", shape, variable_dtype, filter_initializer, input_dims=shape.dims[:-1]
            )
            x = mt.cast(x, kernel.dtype)
            return mt.convolution(x, kernel, _each(strides, rank), padding, transposed)

    return layer


conv2d, conv2d_transpose = _convolution_layer(2), _convolution_layer(2, transposed=True)
conv3d, conv3d_transpose = _convolution_layer(3), _convolution_layer(3, transposed=True)
conv1d_transpose = _convolution_layer(1, transposed=True)


def conv1d(
    x: Tensor, output_dim: Dimension, filter_size: int = 3, stride: int = 1, **options: object
) -> Tensor:
    """Centred, unless `padding="CAUSAL"`. It takes the other options of `conv2d` too."""
    return _convolution_layer(1)(x, output_dim, filter_size, stride, **options)


def _in_blocks(rank: int, transposed: bool = False) -> Callable[..., Tensor]:
    def layer(
        x: Tensor,
        output_dim: Dimension,
        filter_size: Sizes = 2 if transposed else 3,
        strides: Sizes = 2 if transposed else 1,
        padding: Padding = "SAME",
        *,
        d_blocks_dim: DimensionLike | None = None,
        h_blocks_dim: DimensionLike | None = None,
        w_blocks_dim: DimensionLike | None = None,
        **options: object,
    ) -> Tensor:
        """The convolution of an image that is cut into blocks, cut in the same way.

        Along a dimension in blocks, half the filter's width is padded at both ends.
        """
        blocks = [d_blocks_dim, h_blocks_dim, w_blocks_dim][-rank:]
        if any(blocks) and padding != "SAME":
            raise UserError("a convolution in blocks takes only SAME padding")
        if any(blocks) and not transposed:
            padding = [((width - 1) // 2, width // 2) for width in _each(filter_size, rank)]
        spatial = x.shape.dims[-rank - 1 : -1]
        cuts = [(x.shape[b], dim) for b, dim in zip(blocks, spatial, strict=True) if b]
        order = [*x.shape.names[:-1], output_dim.name]
        # Joined under the name of its blocks, a dimension lies on the devices just as they did.
        for block, dim in cuts:
            x = mt.transpose(x, (x.shape - block).replace(dim, block, dim))
            x = mt.replace_dimensions(x, [block, dim], {block.name: block.size * dim.size})
        y = _convolution_layer(rank, transposed)(
            x, output_dim, filter_size, strides, padding, **options
        )
        for block, dim in cuts:
            inner = Dimension(dim.name, y.shape[block.name].size // block.size)
            y = mt.replace_dimensions(y, block.name, [block, inner])
        return mt.transpose(y, order)

    return layer


conv2d_with_blocks, conv2d_transpose_with_blocks = _in_blocks(2), _in_blocks(2, transposed=True)
conv3d_with_blocks, conv3d_transpose_with_blocks = _in_blocks(3), _in_blocks(3, transposed=True)


def _pooling_layer(rank: int, reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def layer(x: Tensor, ksize: Sizes = 2) -> Tensor:
        """Pools windows that do not overlap. What is left over at the end is dropped."""
        windows = _taps(_each(ksize, rank))
        for dim, window in zip(x.shape.dims[-rank - 1 : -1], windows, strict=True):
            if dim.size < window.size:
                raise UserError(f"cannot pool {dim} in windows of {window.size}")
            pooled = Dimension(dim.name, dim.size // window.size)
            x = mt.slice(x, 0, pooled.size * window.size, dim)
            x = mt.replace_dimensions(x, dim.name, [pooled, window])
        return reduce(x, windows)

    return layer


max_pool1d, max_pool2d, max_pool3d = (_pooling_layer(rank, mt.reduce_max) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_pooling_layer(rank, mt.reduce_mean) for rank in (1, 2, 3))


def bspline_kernel(
    first: Dimension, second: Dimension, order: int = 4, rank: int = 3, dtype: DTypeLike = "float32"
) -> Tensor:
    """A kernel `[*taps, first, second]` that smooths each channel by itself. Its taps sum to 1."""
    if order not in (2, 4, 6, 8) or first.size != second.size:
        raise UserError(
            "a B-spline kernel has an order of 2, 4, 6 or 8 and two channel dimensions of one "
            f"size, not {order}, {first} and {second}"
        )
    taps = np.array([math.comb(order, index) for index in range(order + 1)]) / 2**order
    kernel = functools.reduce(np.multiply.outer, [*[taps] * rank, np.eye(first.size)])
    return mt.constant(kernel, _taps([order + 1] * rank) + [first, second], dtype)
