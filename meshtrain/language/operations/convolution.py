"""Convolution over any number of named spatial dimensions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax

from meshtrain.language.errors import UserError
from meshtrain.language.graph import caller_line
from meshtrain.language.shapes import Shape
from meshtrain.language.tensor import Tensor, apply

Padding = Literal["SAME", "VALID", "CAUSAL"] | Sequence[tuple[int, int]]


def convolution(
    x: Tensor,
    kernel: Tensor,
    strides: Sequence[int],
    padding: Padding = "SAME",
    transposed: bool = False,
) -> Tensor:
    """Cross-correlates `x`, `[..., *spatial, input]`, with `kernel`, `[*taps, input, output]`.

    There is one spatial dimension for each stride, and each keeps its name.

    Args:
        padding: "SAME" gives `size / stride` outputs, with any odd zero after the end. "CAUSAL"
            puts all the zeros before the start. Pairs give the zeros before and after.
        transposed: Applies the adjoint of that convolution, which multiplies sizes by the strides.
            The kernel is then `[*taps, output, input]`.
    """
    rank = len(strides)
    if len(x.shape) <= rank or len(kernel.shape) != rank + 2:
        raise UserError(
            f"a convolution in {rank} dimension(s) ({caller_line()}) takes [..., *spatial, input] "
            f"and a kernel of {rank + 2} dimensions, not {x.shape} and {kernel.shape}"
        )
    *taps, inputs, outputs = kernel.shape
    if transposed:
        inputs, outputs = outputs, inputs
    if inputs.size != x.shape[-1].size:
        raise UserError(f"the kernel {kernel.shape} ({caller_line()}) cannot read {x.shape[-1]}")
    outer, spatial = Shape(x.shape.dims[: -rank - 1]), Shape(x.shape.dims[-rank - 1 : -1])

    windows = []
    for index, (dim, (_, width), stride) in enumerate(zip(spatial, taps, strides, strict=True)):
        given = padding if isinstance(padding, str) else padding[index]
        overhang = max(width - stride, 0) if given == "VALID" else 0
        wide_size = dim.size * stride + overhang if transposed else dim.size
        edges = _edges(given, wide_size, width, stride)
        narrow_size = (wide_size + sum(edges) - width) // stride + 1
        if narrow_size < 1 or (transposed and narrow_size != dim.size):
            raise UserError(
                f"a width of {width} with padding {given} ({caller_line()}) does not fit {dim}"
            )
        windows.append(Window(wide_size, narrow_size, width, stride, edges))
    sizes = [window.wide_size if transposed else window.narrow_size for window in windows]
    shape = outer + Shape(zip(spatial.names, sizes, strict=True)) + outputs
    flops = 2 * Shape((x.shape if transposed else shape).dims[:-1]).size * kernel.shape.size
    function = Convolution(tuple(windows), transposed)
    return apply("convolution", function, [x, kernel], [shape], unsplittable=taps, flops=flops)[0]


class Window(NamedTuple):
    """One spatial dimension of a forward convolution, from its wide side to its narrow one."""

    wide_size: int
    narrow_size: int
    width: int
    stride: int
    edges: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Convolution:
    """The function of a convolution operation."""

    windows: tuple[Window, ...]
    transposed: bool

    def __call__(self, array: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.directed(self.forward, array, kernel)

    def forward(self, wide: jax.Array, kernel: jax.Array) -> jax.Array:
        axes, outer = "DHW"[-len(self.windows) :], wide.shape[: -len(self.windows) - 1]
        narrow = jax.lax.conv_general_dilated(
            wide.reshape(-1, *wide.shape[len(outer) :]),
            kernel,
            window_strides=[window.stride for window in self.windows],
            padding=[window.edges for window in self.windows],
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        )
        return narrow.reshape(*outer, *narrow.shape[1:])

    def directed(
        self, forward: Callable[..., jax.Array], array: jax.Array, kernel: jax.Array
    ) -> jax.Array:
        """Applies `forward` or, if this is a transposed convolution, its adjoint."""
        if not self.transposed:
            return forward(array, kernel)
        space = [window.wide_size for window in self.windows]
        sizes = (*array.shape[: -len(space) - 1], *space, kernel.shape[-2])
        wide = jax.ShapeDtypeStruct(sizes, array.dtype)
        return jax.linear_transpose(lambda x: forward(x, kernel), wide)(array)[0]

    def on_shard(self, ways: Sequence[int]) -> "Convolution":
        """With the sizes that one device has, when each spatial dimension is split these ways."""
        windows = (
            window._replace(wide_size=window.wide_size // n, narrow_size=window.narrow_size // n)
            for window, n in zip(self.windows, ways, strict=True)
        )
        return dataclasses.replace(self, windows=tuple(windows))


def _edges(padding: str | tuple[int, int], size: int, width: int, stride: int) -> tuple[int, int]:
    """The zeros before and after the input of a forward convolution."""
    total = max((-(-size // stride) - 1) * stride + width - size, 0)
    named = {"SAME": (total // 2, total - total // 2), "VALID": (0, 0), "CAUSAL": (width - 1, 0)}
    if not isinstance(padding, str):
        return padding
    if padding not in named:
        raise UserError(f"padding is one of {', '.join(named)}, not {padding!r}")
    return named[padding]
