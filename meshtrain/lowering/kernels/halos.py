"""A convolution whose spatial dimensions are split, by an exchange of borders between neighbours.

XLA can partition one by itself, but it multiplies the input's gradient by the number of devices
when a border is as wide as a shard, and it needs twice the memory for a transposed convolution.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshtrain.language import Shape
from meshtrain.language.graph import Operation
from meshtrain.language.operations.convolution import Convolution, Window
from meshtrain.lowering.sharding.layout import Axes
from meshtrain.lowering.sharding.sharder import Sharder


def split_convolution(operation: Operation, sharder: Sharder) -> Callable[..., Any] | None:
    """The operation's function for this layout, or None if space is not split."""
    whole, layout = operation.function, sharder.layout
    assert isinstance(whole, Convolution)
    (x, kernel), (y,) = operation.inputs, operation.outputs
    x_split, y_split = layout.split(x.shape), layout.split(y.shape)
    spatial_axes = list(y_split.values())[-len(whole.windows) - 1 : -1]
    if not any(spatial_axes):
        return None
    local = whole.on_shard([layout.ways(axes) for axes in spatial_axes])
    x_split[x.shape[-1].name] = ()
    kernel_split = {
        name: y_split[name] if name == y.shape[-1].name else () for name in kernel.shape.names
    }

    def forward(wide: jax.Array, weights: jax.Array) -> jax.Array:
        windows = list(local.windows)
        for index, axes in enumerate(spatial_axes):
            if axes:
                wide = _with_halo(
                    wide, index - len(windows) - 1, windows[index], axes, layout.mesh_shape
                )
                windows[index] = windows[index]._replace(edges=(0, 0))
        return dataclasses.replace(local, windows=tuple(windows)).forward(wide, weights)

    def function(array: jax.Array, weights: jax.Array) -> jax.Array:
        return local.directed(forward, array, weights)

    return sharder.per_shard(function, [x_split, kernel_split], [y_split], checked=False)


def _with_halo(shard: jax.Array, axis: int, window: Window, axes: Axes, mesh: Shape) -> jax.Array:
    """Just the entries that this device's outputs read, with zeros beyond the whole array."""
    axis, count = axis % shard.ndim, jax.lax.axis_size(axes)
    length = (window.narrow_size - 1) * window.stride + window.width
    # Without padding the output shrinks, so each shard's entries start a little earlier.
    drift = window.narrow_size * window.stride - window.wide_size
    starts = -window.edges[0], (count - 1) * drift - window.edges[0]
    first, last = min(0, *starts), max(starts) + length

    parts = []
    for distance in range(first // window.wide_size, -(-last // window.wide_size)):
        begin, end = (
            min(max(place - distance * window.wide_size, 0), window.wide_size)
            for place in (first, last)
        )
        part = jax.lax.slice_in_dim(shard, begin, end, axis=axis)
        parts.append(_from_neighbour(part, distance, axes, mesh) if distance else part)
    extended = jnp.concat(parts, axis=axis)
    start = starts[0] - first + (drift and drift * jax.lax.axis_index(axes))
    return jax.lax.dynamic_slice_in_dim(extended, start, length, axis)


def _from_neighbour(part: jax.Array, distance: int, axes: Axes, mesh: Shape) -> jax.Array:
    # `ppermute` numbers devices in the mesh's order of axes, whatever order it is given.
    grid = Shape([axis for axis in mesh if axis.name in axes])
    numbers = np.arange(grid.size).reshape(grid.sizes).transpose([grid.axis(a) for a in axes])
    owners = numbers.ravel().tolist()
    pairs = [
        (owners[i + distance], to) for i, to in enumerate(owners) if 0 <= i + distance < grid.size
    ]
    return jax.lax.ppermute(part, grid.names, pairs) if pairs else jnp.zeros_like(part)
