"""Convolution over any number of named spatial dimensions.

A forward convolution goes from a wide side to a narrow one, which is shorter by the stride. A
transposed convolution is its adjoint, and goes from narrow to wide. A `Window` describes both.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax

from meshtrain.language.errors import UserError, caller_line
from meshtrain.language.graph import Tensor, apply
from meshtrain.language.shapes import Dimension, Shape

Padding = Literal["SAME", "VALID", "CAUSAL"] | Sequence[tuple[int, int]]


def convolution(
    x: Tensor,
    kernel: Tensor,
    strides: Sequence[int],
    padding: Padding = "SAME",
    transposed: bool = False,
) -> Tensor:
    """Cross-correlates `x`, `[..., *spatial, input]`, with `kernel`, `[*taps, input, output]`.

    There is one spatial dimension for each stride, and each keeps its name. A layout may split
    them: the devices then exchange borders.

    Args:
        padding: "SAME" gives `size / stride` outputs, with any odd zero after the end. "VALID" adds
            no zeros. "CAUSAL" puts them all before the start. Pairs give those before and after.
        transposed: Applies the adjoint of that convolution, which multiplies sizes by the strides.
            The kernel is then `[*taps, output, input]`.

    >>> x, kernel = mt.ones("batch:8,time:16,input:3"), mt.ones("taps:5,input:3,output:4")
    >>> mt.convolution(x, kernel, strides=[2]).shape
    [batch=8, time=8, output=4]
    """
    rank = len(strides)
    if len(x.shape) <= rank or len(kernel.shape) != rank + 2:
        raise UserError(
            f"a convolution in {rank} dimension(s) ({caller_line()}) takes [..., *spatial, input] "
            f"and a kernel of {rank + 2} dimensions, not {x.shape} and {kernel.shape}"
        )
    if transposed:
        *taps, output_channels, input_channels = kernel.shape
    else:
        *taps, input_channels, output_channels = kernel.shape
    if input_channels.size != x.shape[-1].size:
        raise UserError(f"the kernel {kernel.shape} ({caller_line()}) cannot read {x.shape[-1]}")
    batch_dims = Shape(x.shape.dims[: -rank - 1])
    spatial_dims = x.shape.dims[-rank - 1 : -1]

    windows = []
    output_dims = []
    for index, (dim, tap, stride) in enumerate(zip(spatial_dims, taps, strides, strict=True)):
        dim_padding = padding if isinstance(padding, str) else padding[index]
        window = _window(dim, tap.size, stride, dim_padding, transposed)
        windows.append(window)
        output_size = window.wide_size if transposed else window.narrow_size
        output_dims.append(Dimension(dim.name, output_size))
    shape = batch_dims + output_dims + output_channels

    # The whole kernel is applied once at each position of the narrow side.
    positions = batch_dims.size * math.prod(window.narrow_size for window in windows)
    flops = 2 * positions * kernel.shape.size
    function = Convolution(tuple(windows), transposed)
    return apply("convolution", function, [x, kernel], [shape], unsplittable=taps, flops=flops)[0]


class Window(NamedTuple):
    """One spatial dimension of a forward convolution, from its wide side to its narrow one."""

    wide_size: int
    narrow_size: int
    width: int  # Of the kernel.
    stride: int
    edges: tuple[int, int]  # The zeros before and after the wide side.


@dataclasses.dataclass(frozen=True)
class Convolution:
    """The JAX function of a convolution operation, with a window for each spatial dimension."""

    windows: tuple[Window, ...]
    transposed: bool

    def __call__(self, array: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.directed(self.forward, array, kernel)

    def forward(self, wide: jax.Array, kernel: jax.Array) -> jax.Array:
        """Convolves `[..., *wide sizes, input]` to `[..., *narrow sizes, output]`."""
        rank = len(self.windows)
        spatial = "DHW"[-rank:]
        batch_sizes = wide.shape[: -rank - 1]
        narrow = jax.lax.conv_general_dilated(
            wide.reshape(-1, *wide.shape[-rank - 1 :]),  # XLA takes exactly one batch axis.
            kernel,
            window_strides=[window.stride for window in self.windows],
            padding=[window.edges for window in self.windows],
            dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        )
        return narrow.reshape(*batch_sizes, *narrow.shape[1:])

    def directed(
        self, forward: Callable[..., jax.Array], array: jax.Array, kernel: jax.Array
    ) -> jax.Array:
        """Applies `forward` or, if this is a transposed convolution, its adjoint."""
        if not self.transposed:
            return forward(array, kernel)
        batch_sizes = array.shape[: -len(self.windows) - 1]
        wide_sizes = [window.wide_size for window in self.windows]
        wide = jax.ShapeDtypeStruct((*batch_sizes, *wide_sizes, kernel.shape[-2]), array.dtype)
        adjoint = jax.linear_transpose(lambda x: forward(x, kernel), wide)
        return adjoint(array)[0]

    def on_shard(self, ways: Sequence[int]) -> "Convolution":
        """The convolution of one device, when each spatial dimension has this number of shards."""
        windows = tuple(
            window._replace(
                wide_size=window.wide_size // shards, narrow_size=window.narrow_size // shards
            )
            for window, shards in zip(self.windows, ways, strict=True)
        )
        return dataclasses.replace(self, windows=windows)


def _window(
    dim: Dimension, width: int, stride: int, padding: str | tuple[int, int], transposed: bool
) -> Window:
    """The window along `dim` of the input, which is the narrow side if `transposed`."""
    if not transposed:
        wide_size = dim.size
    elif padding == "VALID":
        wide_size = dim.size * stride + max(width - stride, 0)
    else:
        wide_size = dim.size * stride
    edges = _edges(padding, wide_size, width, stride)
    narrow_size = (wide_size + sum(edges) - width) // stride + 1
    if narrow_size < 1 or (transposed and narrow_size != dim.size):
        raise UserError(
            f"a width of {width} with padding {padding} ({caller_line()}) does not fit {dim}"
        )
    return Window(wide_size, narrow_size, width, stride, edges)


def _edges(padding: str | tuple[int, int], size: int, width: int, stride: int) -> tuple[int, int]:
    """The zeros before and after the input of a forward convolution."""
    if not isinstance(padding, str):
        return padding
    if padding == "VALID":
        return 0, 0
    if padding == "CAUSAL":
        return width - 1, 0
    if padding == "SAME":
        outputs = math.ceil(size / stride)
        zeros = max((outputs - 1) * stride + width - size, 0)
        return zeros // 2, zeros - zeros // 2
    raise UserError(f"padding is one of SAME, VALID, CAUSAL, not {padding!r}")
