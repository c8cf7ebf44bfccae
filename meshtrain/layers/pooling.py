"""Pooling layers, over windows that do not overlap."""

from collections.abc import Callable

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, UserError
from meshtrain.layers.convolutions import Sizes, filter_shape, spatial_dims


def max_pool1d(x: Tensor, ksize: Sizes = 2) -> Tensor:
    """The maximum of each window of `[..., length, channels]`, as in `max_pool2d`."""
    return _pool(mt.reduce_max, x, ksize, rank=1)


def max_pool2d(x: Tensor, ksize: Sizes = 2) -> Tensor:
    """The maximum of each window of `[..., height, width, channels]`.

    `ksize` is one size for the windows, or one for each spatial dimension. Windows do not overlap,
    and what is left over at the end is dropped.

    >>> mt.layers.max_pool2d(mt.ones("rows:8,cols:7,channels:3")).shape
    [rows=4, cols=3, channels=3]
    """
    return _pool(mt.reduce_max, x, ksize, rank=2)


def max_pool3d(x: Tensor, ksize: Sizes = 2) -> Tensor:
    """The maximum of each window of `[..., depth, height, width, channels]`, as in `max_pool2d`."""
    return _pool(mt.reduce_max, x, ksize, rank=3)


def avg_pool1d(x: Tensor, ksize: Sizes = 2) -> Tensor:
    """The mean of each window of `[..., length, channels]`, as in `max_pool2d`."""
    return _pool(mt.reduce_mean, x, ksize, rank=1)


def avg_pool2d(x: Tensor, ksize: Sizes = 2) -> Tensor:
    """The mean of each window of `[..., height, width, channels]`, as in `max_pool2d`."""
    return _pool(mt.reduce_mean, x, ksize, rank=2)


def avg_pool3d(x: Tensor, ksize: Sizes = 2) -> Tensor:
    """The mean of each window of `[..., depth, height, width, channels]`, as in `max_pool2d`."""
    return _pool(mt.reduce_mean, x, ksize, rank=3)


def _pool(reduce: Callable[..., Tensor], x: Tensor, ksize: Sizes, rank: int) -> Tensor:
    """Reshapes each spatial dimension to `[pooled, window]`, and reduces over the windows."""
    windows = filter_shape(ksize, rank)
    for dim, window in zip(spatial_dims(x, rank), windows, strict=True):
        if dim.size < window.size:
            raise UserError(f"cannot pool {dim} in windows of {window.size}")
        pooled = Dimension(dim.name, dim.size // window.size)
        x = mt.slice(x, 0, pooled.size * window.size, dim)
        x = mt.replace_dimensions(x, dim.name, [pooled, window])
    return reduce(x, windows)
