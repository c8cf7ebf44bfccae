"""Grouped products, one tile of rows at a time. Each tile has one group's weights.

With `bounds` [0, 5, 5, 7], ten rows and tiles of four:

    row       0  1  2  3  4  5  6  7  8  9
    group     0  0  0  0  0  2  2  .  .  .
    tile      0  0  0  0  1  2  2

A group's last tile is partly masked. So at most one tile for each group is wasted, however the rows
are shared out, and a group with no rows has its weights never read.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_SMALLEST_TILE, _LARGEST_TILE = 8, 512


class Tiles(NamedTuple):
    """As many tiles as any `bounds` could need. The spare ones come last, and have no rows."""

    group: jax.Array  # [tiles]
    start: jax.Array  # [tiles]: its first row.
    end: jax.Array  # [tiles]: one past its group's last row.

    @classmethod
    def covering(cls, bounds: jax.Array, rows: int, size: int) -> "Tiles":
        groups = len(bounds) - 1
        counts = (jnp.diff(bounds) + size - 1) // size  # [groups]
        ends = jnp.cumsum(counts)
        tile = jnp.arange(rows // size + groups)
        group = jnp.sum(ends[:-1] <= tile[:, None], axis=1)
        start = bounds[group] + size * (tile - (ends - counts)[group])
        return cls(group, jnp.minimum(start, bounds[group + 1]), bounds[group + 1])

    @property
    def used(self) -> jax.Array:
        return jnp.sum(self.start < self.end)


class TileLoop:
    """`Products` in plain JAX, for CPUs: a loop over the tiles that are in use."""

    def multiply(
        self, x: jax.Array, weights: jax.Array, bounds: jax.Array, transposed: bool
    ) -> jax.Array:
        size = _tile_size(len(x), len(weights))
        tiles = Tiles.covering(bounds, len(x), size)

        def one_tile(index: jax.Array, y: jax.Array) -> jax.Array:
            first, is_own = _window(tiles, index, len(x), size)
            matrix = weights[tiles.group[index]]
            product = _rows(x, first, size) @ (matrix.T if transposed else matrix)
            product = jnp.where(is_own, product, _rows(y, first, size))
            return jax.lax.dynamic_update_slice_in_dim(y, product, first, axis=0)

        width = weights.shape[1 if transposed else 2]
        return jax.lax.fori_loop(0, tiles.used, one_tile, jnp.zeros((len(x), width), x.dtype))

    def outer(self, x: jax.Array, y: jax.Array, bounds: jax.Array) -> jax.Array:
        groups = len(bounds) - 1
        size = _tile_size(len(x), groups)
        tiles = Tiles.covering(bounds, len(x), size)

        def one_tile(index: jax.Array, sums: jax.Array) -> jax.Array:
            first, is_own = _window(tiles, index, len(x), size)
            left, right = (jnp.where(is_own, _rows(z, first, size), 0) for z in (x, y))
            product = jnp.dot(left.T, right, preferred_element_type=jnp.float32)
            group = tiles.group[index]
            return jax.lax.dynamic_update_index_in_dim(sums, sums[group] + product, group, axis=0)

        zeros = jnp.zeros((groups, x.shape[1], y.shape[1]), jnp.float32)
        return jax.lax.fori_loop(0, tiles.used, one_tile, zeros).astype(x.dtype)


def _tile_size(rows: int, groups: int) -> int:
    """A third of an even share. Each tile copies its weights, and larger ones waste more rows."""
    return min(max(rows // groups // 3, _SMALLEST_TILE), _LARGEST_TILE, rows)


def _window(tiles: Tiles, index: jax.Array, rows: int, size: int) -> tuple[jax.Array, jax.Array]:
    """The first of `size` rows that hold a tile, and a `[size, 1]` mask of its own rows."""
    first = jnp.minimum(tiles.start[index], rows - size)
    row = first + jnp.arange(size)[:, None]
    return first, (row >= tiles.start[index]) & (row < tiles.end[index])


def _rows(x: jax.Array, first: jax.Array, size: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, first, size)
