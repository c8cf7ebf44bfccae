"""Convolution over any number of named spatial dimensions.

A layout may split a spatial dimension: XLA then exchanges only the borders.
"""

from collections.abc import Sequence
from typing import Literal

import jax

from meshtrain.language.errors import UserError
from meshtrain.language.graph import caller_line
from meshtrain.language.shapes import Dimension, Shape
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

    edges, resized = [], []
    for index, (dim, (_, width), stride) in enumerate(zip(spatial, taps, strides, strict=True)):
        wide_size = dim.size * stride if transposed else dim.size
        given = padding if isinstance(padding, str) else padding[index]
        before, after = _edges(given, wide_size, width, stride)
        if transposed:
            if given == "VALID":
                wide_size += max(width - stride, 0)
            before, size = width - 1 - before, wide_size
            after = size + width - 2 - before - (dim.size - 1) * stride
        else:
            size = (dim.size + before + after - width) // stride + 1
        if size < 1:
            raise UserError(f"a kernel of width {width} ({caller_line()}) does not fit in {dim}")
        edges.append((before, after))
        resized.append(Dimension(dim.name, size))
    shape = outer + resized + outputs
    axes, ones = "DHW"[-rank:], (1,) * rank

    def function(array: jax.Array, weights: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            array.reshape(-1, *array.shape[len(outer) :]),
            jax.lax.rev(weights, range(rank)) if transposed else weights,
            window_strides=ones if transposed else strides,
            padding=edges,
            lhs_dilation=strides if transposed else ones,
            dimension_numbers=(f"N{axes}C", axes + ("OI" if transposed else "IO"), f"N{axes}C"),
        ).reshape(shape.sizes)

    places = (x.shape if transposed else shape).dims[:-1]
    flops = 2 * Shape(places).size * kernel.shape.size
    return apply("convolution", function, [x, kernel], [shape], unsplittable=taps, flops=flops)[0]


def _edges(padding: str | tuple[int, int], size: int, width: int, stride: int) -> tuple[int, int]:
    """The zeros before and after the input of a forward convolution."""
    total = max((-(-size // stride) - 1) * stride + width - size, 0)
    named = {"SAME": (total // 2, total - total // 2), "VALID": (0, 0), "CAUSAL": (width - 1, 0)}
    if not isinstance(padding, str):
        return padding
    if padding not in named:
        raise UserError(f"padding is one of {', '.join(named)}, not {padding!r}")
    return named[padding]
