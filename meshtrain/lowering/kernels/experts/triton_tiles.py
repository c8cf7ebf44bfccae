"""Grouped products on a GPU: the tiles of `tiles.py`, all at once, in two Pallas kernels.

XLA's own `ragged_dot` multiplies every row by every group's weights on a GPU, and masks the result.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from meshtrain.lowering.kernels.experts.tiles import Tiles
from meshtrain.lowering.kernels.scheduling import takes

_NEIGHBOURS = 8  # This many tiles run side by side, so that they share weights in the L2 cache.


@dataclasses.dataclass(frozen=True)
class TritonTiles:
    """`Products` for GPUs. One program computes one `[height, width]` block of the result.

    Args:
        depth_bytes: How much of the summed dimension it loads at a time.
        order: How memory holds the weights' three axes, and their gradient's, the outermost first.
        compute_capability: The GPU's. It and the next are for `takes`.
        occupancy: The share of the rows that are in a group, at an even load.
        interpret: Runs the kernels as plain JAX, on any device.
    """

    height: int = 128
    width: int = 128
    depth_bytes: int = 128
    warps: int = 4
    stages: int = 3
    order: tuple[int, int, int] = (0, 1, 2)
    compute_capability: float = 9.0
    occupancy: float = 1.0
    interpret: bool = False

    def multiply(
        self, x: jax.Array, weights: jax.Array, bounds: jax.Array, transposed: bool
    ) -> jax.Array:
        (rows, inputs), groups = x.shape, len(weights)
        outputs = weights.shape[1 if transposed else 2]
        depth = self.depth_bytes // x.dtype.itemsize
        # The rows after the last group are one group more, whose tiles only write zeros.
        tiles = Tiles.covering(jnp.append(bounds, rows), rows, self.height)
        tiles = Tiles(*(jnp.pad(column, (0, -len(column) % _NEIGHBOURS)) for column in tiles))

        def grouped_product(x_ref: Any, weights_ref: Any, tiles_ref: Any, y_ref: Any) -> None:
            tile = pl.program_id(0) + _NEIGHBOURS * pl.program_id(2)
            group, start, end = (column[tile] for column in tiles_ref)
            own_rows = _Span(start, self.height, end)
            columns = _Span(pl.program_id(1) * self.width, self.width, outputs)

            def add_product(step: jax.Array, total: jax.Array) -> jax.Array:
                summed = _Span(step * depth, depth, inputs)
                spans = (columns, summed) if transposed else (summed, columns)
                block, is_flipped = self._in_memory(group, *spans)
                matrix = _load(weights_ref, *block)
                matrix = matrix.T if is_flipped != transposed else matrix
                return total + _dot(_load(x_ref, own_rows, summed), matrix)

            # Pallas gives a `where` of two Python numbers a type that Triton refuses as a bound.
            steps = ((group < groups) & (start < end)).astype(jnp.int32) * pl.cdiv(inputs, depth)
            _store(y_ref, self._sum(steps, add_product), own_rows, columns)

        grid = _NEIGHBOURS, pl.cdiv(outputs, self.width), len(tiles.group) // _NEIGHBOURS
        weights = weights.transpose(self.order)
        return self._call(
            grouped_product, grid, (rows, outputs), x.size * outputs, x, weights, tiles
        )

    def outer(self, x: jax.Array, y: jax.Array, bounds: jax.Array) -> jax.Array:
        groups, inputs, outputs = len(bounds) - 1, x.shape[1], y.shape[1]
        depth = self.depth_bytes // x.dtype.itemsize

        def grouped_outer_product(x_ref: Any, y_ref: Any, bounds_ref: Any, sums_ref: Any) -> None:
            x_columns = _Span(pl.program_id(0) * self.height, self.height, inputs)
            y_columns = _Span(pl.program_id(1) * self.width, self.width, outputs)
            group = pl.program_id(2)
            start, end = bounds_ref[group], bounds_ref[group + 1]

            block, is_flipped = self._in_memory(group, x_columns, y_columns)

            def add_product(step: jax.Array, total: jax.Array) -> jax.Array:
                rows = _Span(start + step * depth, depth, end)
                return total + _dot(_load(x_ref, rows, x_columns).T, _load(y_ref, rows, y_columns))

            total = self._sum(pl.cdiv(end - start, depth), add_product)
            _store(sums_ref, total.T if is_flipped else total, *block)

        grid = pl.cdiv(inputs, self.height), pl.cdiv(outputs, self.width), groups
        sizes = tuple((groups, inputs, outputs)[axis] for axis in self.order)
        sums = self._call(grouped_outer_product, grid, sizes, x.size * outputs, x, y, bounds)
        return sums.transpose(np.argsort(self.order))

    def _in_memory(self, group: jax.Array, a: "_Span", b: "_Span") -> tuple[list[Any], bool]:
        """The index of a block of one group's `[a, b]` matrix, and whether it lies as `[b, a]`."""
        index = [(group, a, b)[axis] for axis in self.order]
        return index, self.order.index(2) < self.order.index(1)

    def _sum(self, steps: jax.Array, add_product: Callable[..., jax.Array]) -> jax.Array:
        zeros = jnp.zeros((self.height, self.width), jnp.float32)
        return jax.lax.fori_loop(0, steps, add_product, zeros)

    def _call(
        self, kernel: Any, grid: Any, sizes: tuple[int, ...], products: int, *arrays: Any
    ) -> jax.Array:
        dtype = jnp.bfloat16 if arrays[0].dtype.itemsize == 1 else arrays[0].dtype
        call = pl.pallas_call(
            kernel,
            out_shape=jax.ShapeDtypeStruct(sizes, dtype),
            grid=grid,
            compiler_params=pltriton.CompilerParams(num_warps=self.warps, num_stages=self.stages),
            interpret=self.interpret,
            name=kernel.__name__,
        )
        in_float8 = arrays[0].dtype == arrays[1].dtype and arrays[0].dtype.itemsize == 1
        flops = 2 * self.occupancy * products
        with takes(flops / 2 if in_float8 else flops, self.compute_capability):
            return call(*arrays)


@dataclasses.dataclass(frozen=True)
class _Span:
    """`size` indices from `start`, of which those from `end` on are masked."""

    start: jax.Array
    size: int
    end: jax.Array | int

    @property
    def mask(self) -> jax.Array:
        if isinstance(self.end, int) and self.end % self.size == 0:  # Whole blocks need none.
            return jnp.ones(self.size, bool)
        return self.start + jnp.arange(self.size) < self.end


def _block(ref: Any, *index: _Span | jax.Array) -> tuple[Any, jax.Array]:
    """A view of a block of a matrix, and its mask. The index is two spans and any group."""
    rows, columns = (x for x in index if isinstance(x, _Span))
    view = ref.at[tuple(pl.ds(x.start, x.size) if isinstance(x, _Span) else x for x in index)]
    return view, rows.mask[:, None] & columns.mask[None, :]


def _load(ref: Any, *index: _Span | jax.Array) -> jax.Array:
    view, mask = _block(ref, *index)
    return pltriton.load(view, mask=mask, other=0.0)  # Triton casts no integer to fp8.


def _store(ref: Any, block: jax.Array, *index: _Span | jax.Array) -> None:
    view, mask = _block(ref, *index)
    pltriton.store(view, block.astype(ref.dtype), mask=mask)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    if a.dtype != b.dtype:  # Pallas takes no e5m2 gradient with e4m3. Bfloat16 holds both exactly.
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.dot(a, b, preferred_element_type=jnp.float32)
