"""Convolution as a heavy operation: when space is split, neighbours exchange halos.

A halo is the border of a neighbour's shard that a device's own outputs read. For 8 entries on
2 devices, a width of 3 and "SAME" padding:

                   device 0          device 1
    shard          a b c d           e f g h
    with halos   0 a b c d e       d e f g h 0        each is then convolved with no padding

XLA can partition a convolution by itself, but it multiplies the input's gradient by the number of
devices when a halo is as wide as a shard, and it needs twice the memory for a transposed one.

"Wide" and "narrow" name the input and the output of a forward convolution. A transposed one is the
adjoint of that, from narrow to wide.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshtrain.language import Dimension, Shape
from meshtrain.language.graph import Operation, Tensor
from meshtrain.language.operations.convolution import Convolution, Window
from meshtrain.lowering.kernels.heavy import Footprint, Halo, Target
from meshtrain.lowering.sharding.layout import Axes
from meshtrain.lowering.sharding.sharder import Sharder


class HaloConvolution:
    """The `HeavyOperation` of a convolution."""

    choice = None
    length_multiple = 1

    def __init__(self, operation: Operation, target: Target) -> None:
        assert isinstance(operation.function, Convolution)
        self._whole = operation.function
        self._layout = target.layout
        self._input, self._weights = operation.inputs  # [..., *space, channels], [*taps, in, out]
        (self._output,) = operation.outputs  # [..., *space, channels]

    def lower(self, sharder: Sharder) -> Callable[..., Any]:
        layout = self._layout
        output_split = layout.split(self._output.shape)
        spatial_axes = [output_split[dim.name] for dim in self._space(self._output)]
        if not any(spatial_axes):
            return self._whole
        local = self._whole.on_shard([layout.ways(axes) for axes in spatial_axes])

        # A device reads all the input's channels, and makes its own share of the output's.
        input_split = layout.split(self._input.shape)
        input_split[self._input.shape[-1].name] = ()
        output_channels = self._output.shape[-1].name
        weights_split = {
            name: output_split[name] if name == output_channels else ()
            for name in self._weights.shape.names
        }

        def forward(wide: jax.Array, weights: jax.Array) -> jax.Array:
            windows = list(local.windows)
            first_spatial_axis = wide.ndim - 1 - len(windows)
            for index, axes in enumerate(spatial_axes):
                if axes:
                    axis = first_spatial_axis + index
                    wide = _with_halos(wide, axis, windows[index], axes, layout.mesh_shape)
                    windows[index] = windows[index]._replace(edges=(0, 0))  # It is padded now.
            return dataclasses.replace(local, windows=tuple(windows)).forward(wide, weights)

        def on_shard(array: jax.Array, weights: jax.Array) -> jax.Array:
            return local.directed(forward, array, weights)

        return sharder.per_shard(
            on_shard, [input_split, weights_split], [output_split], checked=False
        )

    def footprint(self) -> Footprint:
        wide = self._output if self._whole.transposed else self._input
        halos = [
            Halo(wide, dim, width=max(window.width - window.stride, 0))
            for dim, window in zip(self._space(wide), self._whole.windows, strict=True)
        ]
        return Footprint(halos=tuple(halos))

    def _space(self, x: Tensor) -> tuple[Dimension, ...]:
        """The spatial dimensions, which come just before the channels."""
        return x.shape.dims[-len(self._whole.windows) - 1 : -1]


def _with_halos(shard: jax.Array, axis: int, window: Window, axes: Axes, mesh: Shape) -> jax.Array:
    """Just the entries that this device's outputs read, with zeros beyond the whole array.

    `window` has one device's sizes. Positions count from the start of the device's own shard.
    """
    num_shards, shard_size = jax.lax.axis_size(axes), window.wide_size
    read_size = (window.narrow_size - 1) * window.stride + window.width
    # Without padding the output shrinks, so each device starts `drift` from where the last one did.
    drift = window.narrow_size * window.stride - shard_size
    first_device_start = -window.edges[0]
    last_device_start = first_device_start + (num_shards - 1) * drift

    # All devices run one program, so each fetches the range that covers the needs of any.
    begin = min(0, first_device_start, last_device_start)
    end = max(first_device_start, last_device_start) + read_size
    parts = []
    for distance in range(begin // shard_size, math.ceil(end / shard_size)):
        # The part of that range which lies in the shard `distance` devices further on.
        part_begin = max(begin - distance * shard_size, 0)
        part_end = min(end - distance * shard_size, shard_size)
        part = jax.lax.slice_in_dim(shard, part_begin, part_end, axis=axis)
        if distance != 0:
            part = _from_neighbour(part, distance, axes, mesh)
        parts.append(part)
    fetched = jnp.concat(parts, axis=axis)

    start: Any = first_device_start - begin
    if drift != 0:
        start = start + drift * jax.lax.axis_index(axes)
    return jax.lax.dynamic_slice_in_dim(fetched, start, read_size, axis)


def _from_neighbour(part: jax.Array, distance: int, axes: Axes, mesh: Shape) -> jax.Array:
    """The `part` of the device that is `distance` shards further on, or zeros if there is none."""
    # `ppermute` wants the mesh's order of axes, and numbers the devices in that order.
    grid = Shape([axis for axis in mesh if axis.name in axes])
    numbers = np.arange(grid.size).reshape(grid.sizes)
    device_of_shard = numbers.transpose([grid.axis(name) for name in axes]).ravel().tolist()
    sources_and_destinations = [
        (device_of_shard[shard + distance], device)
        for shard, device in enumerate(device_of_shard)
        if 0 <= shard + distance < grid.size
    ]
    if not sources_and_destinations:
        return jnp.zeros_like(part)
    return jax.lax.ppermute(part, grid.names, sources_and_destinations)
