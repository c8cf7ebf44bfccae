"""Many layouts as NumPy arrays, and how each of them splits a tensor.

Two kinds of set are written as the bits of an integer:

- A *dimension mask* is a set of tensor dimensions. `DimensionBits` gives each name its bit.
- An *axis set* is a set of mesh axes, with bit i for axis i. Three axes have 8 such sets, so
  whatever depends on the set alone, such as its number of devices, is a table of 8 columns.

With batch = 0b001, d_model = 0b010 and d_ff = 0b100, the mesh x:4,y:2 under the layout
batch:x,d_ff:y has `sizes` [4, 2] and `dims` [0b001, 0b100]. Its table of devices is [1, 4, 2, 8].
A weight [d_model, d_ff] has the mask 0b110. That meets the mask of y alone, so the weight's axis
set is 0b10, and the table says that it is split 2 ways.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from meshtrain.planning.cost.parts import Extent, LoopNest, Names

_Key = TypeVar("_Key", bound=Hashable)


class DimensionBits:
    """Gives a bit to each dimension that may be split."""

    def __init__(self, names: Iterable[str]) -> None:
        self.bit_of = {name: 1 << index for index, name in enumerate(names)}
        self._cached_mask = functools.cache(self._mask)

    def mask(self, names: Iterable[str]) -> int:
        """The dimension mask of these names. A name with no bit is left out."""
        return self._cached_mask(frozenset(names))

    def names(self, mask: int) -> list[str]:
        """The names in a dimension mask, lowest bit first."""
        return [name for name, bit in self.bit_of.items() if mask & bit]

    def _mask(self, names: Names) -> int:
        return sum(self.bit_of.get(name, 0) for name in names)


class Layouts(NamedTuple):
    """Layouts on meshes with the same number of axes. An axis that is not needed has size 1."""

    sizes: np.ndarray  # [layout, axis]: its number of devices.
    dims: np.ndarray  # [layout, axis]: a mask of the dimensions that it splits in every tensor.
    stored_dims: np.ndarray  # [layout, axis]: those that it splits in stored variables (FSDP).
    microbatches: np.ndarray  # [layout, 1]


class Splits:
    """How some layouts split things. Methods take n things, and return [layout, n] arrays."""

    def __init__(self, layouts: Layouts, bits: DimensionBits, batch_dims: Names) -> None:
        self.layouts = layouts
        self.group_sizes = products_by_axis_set(layouts.sizes)  # [layout, axis set]: devices.
        self._bits, self._batch_dims = bits, batch_dims

    def axes(self, extents: Sequence[Extent]) -> np.ndarray:
        """The axis set that splits each extent."""
        columns = index_distinct(extents)  # Most extents are alike, so each is worked out once.
        masks = np.array([self._bits.mask(extent.dims) for extent in columns], np.int64)
        stored_masks = masks * np.array([extent.stored for extent in columns], bool)

        by_layout = self.layouts.dims[..., None] & masks  # [layout, axis, column]
        by_storage = self.layouts.stored_dims[..., None] & stored_masks
        is_split = (by_layout | by_storage) != 0
        axis_sets = (is_split << np.arange(is_split.shape[1])[:, None]).sum(1)  # [layout, column]
        return axis_sets[:, list(map(columns.__getitem__, extents))]

    def devices(self, axis_sets: np.ndarray) -> np.ndarray:
        """The number of devices along each axis set."""
        return look_up(self.group_sizes, axis_sets)

    def ways(self, extents: Sequence[Extent]) -> np.ndarray:
        """The number of shards into which each extent is split."""
        return self.devices(self.axes(extents))

    def has_batch(self, extents: Sequence[Extent]) -> np.ndarray:
        """[n]: whether each extent has a batch dimension, which microbatches divide."""
        return np.array([not self._batch_dims.isdisjoint(x.dims) for x in extents], bool)

    def shares(self, extents: Sequence[Extent]) -> np.ndarray:
        """The fraction of each extent that one device has, of one microbatch."""
        microbatches = np.where(self.has_batch(extents), self.layouts.microbatches, 1)
        return 1 / (self.ways(extents) * microbatches)

    def stages(self, stacks: Sequence[Names]) -> np.ndarray:
        """The number of pipeline stages for each set of layer dimensions; 1 if it is not split."""
        return self.ways([Extent(names) for names in stacks])

    def runs_per_step(self, nests: Sequence[LoopNest]) -> np.ndarray:
        """How often one device runs an operation that is inside each nest of loops.

        That is once for each pass of those loops, for each microbatch. In a pipeline a
        device has 1 / stages of the layers, and runs them at every tick, idle ticks included.
        """
        stages = self.stages([nest.stacks for nest in nests])
        ticks = self.layouts.microbatches + stages - 1
        ticks = np.where([nest.once for nest in nests], 1, ticks)
        return np.array([nest.passes for nest in nests]) * ticks / stages


def products_by_axis_set(values: np.ndarray) -> np.ndarray:
    """[layout, axis] -> [layout, axis set]: the product of the values of the axes in each set."""
    table = np.ones((len(values), 1))
    for of_one_axis in values.T:
        table = np.concatenate([table, table * of_one_axis[:, None]], 1)
    return table


def look_up(table: np.ndarray, axis_sets: np.ndarray) -> np.ndarray:
    """The entries of a [layout, axis set] table at [layout, n] axis sets."""
    return table[np.arange(len(table))[:, None], axis_sets]


def index_distinct(keys: Iterable[_Key]) -> dict[_Key, int]:
    """Numbers the distinct keys from 0, in the order in which they first appear."""
    return {key: index for index, key in enumerate(dict.fromkeys(keys))}
