"""A step's memory and time under many layouts at once.

A mesh axis divides whatever has a dimension that it splits. So all that matters of a buffer or a
kernel is the set of its dimensions, and the costs of a thousand layouts are a few matrix products.
"""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshtrain.planning.cost.parts import COLLECTIVES, Buffer, Exchange, Extent, Names, Place
from meshtrain.planning.cost.trace import Trace
from meshtrain.planning.hardware.chips import Hardware
from meshtrain.planning.hardware.network import links

_EXPOSED = 0.1  # The share of what could overlap that is taken not to.


class Layouts(NamedTuple):
    """A row for each layout and a column for each mesh axis. Dimensions are bits."""

    sizes: np.ndarray
    dims: np.ndarray
    stored_dims: np.ndarray
    microbatches: np.ndarray  # One column.


class Times(NamedTuple):
    """An entry for each layout."""

    compute: np.ndarray
    memory_bound: np.ndarray  # The part of `compute` in kernels that wait for memory.
    collectives: dict[str, np.ndarray]
    collective_bytes: dict[str, np.ndarray]
    step: np.ndarray


class Bits:
    """Gives each dimension that may be split a bit."""

    def __init__(self, names: Iterable[str]) -> None:
        self.of = {name: 1 << index for index, name in enumerate(names)}
        self._mask = functools.cache(lambda names: sum(self.of.get(name, 0) for name in names))

    def __call__(self, names: Iterable[str]) -> int:
        return self._mask(frozenset(names))

    def names(self, mask: int) -> list[str]:
        return [name for name, bit in self.of.items() if mask & bit]


class _Groups:
    """The sets of mesh axes of some layouts. A set is a number, with a bit for each axis."""

    def __init__(self, layouts: Layouts, bits: Bits, rows: Names, stacks: Names) -> None:
        self._layouts, self._bits, self._rows = layouts, bits, rows
        self.microbatches = layouts.microbatches
        self.sizes = _products(layouts.sizes)
        self.is_pipelined = self.ways([Extent(stacks)]) > 1

    def splitting(self, extents: Sequence[Extent]) -> np.ndarray:
        keys = [(self._bits(x.dims), x.stored) for x in extents]
        columns = _columns(keys)
        masks = np.array([(mask, mask * stored) for mask, stored in columns], np.int64)
        _, dims, stored_dims, _ = self._layouts
        hits = (dims[..., None] & masks[:, 0]) | (stored_dims[..., None] & masks[:, 1])
        axes = ((hits != 0) << np.arange(dims.shape[1])[:, None]).sum(1)
        return axes[:, [columns[key] for key in keys]]

    def at(self, table: np.ndarray, axes: np.ndarray) -> np.ndarray:
        return np.take_along_axis(table, axes, 1)

    def ways(self, extents: Sequence[Extent]) -> np.ndarray:
        return self.at(self.sizes, self.splitting(extents))

    def has_rows(self, extents: Sequence[Extent]) -> np.ndarray:
        return np.array([not self._rows.isdisjoint(x.dims) for x in extents], bool)

    def shares(self, extents: Sequence[Extent]) -> np.ndarray:
        """What one device has, of one microbatch."""
        return 1 / (self.ways(extents) * np.where(self.has_rows(extents), self.microbatches, 1))

    def stages(self, stacks: Sequence[Names]) -> np.ndarray:
        return self.ways([Extent(names) for names in stacks])

    def repeats(self, places: Sequence[Place]) -> np.ndarray:
        """How often a device does it in a step, counting the ticks at which a stage is idle."""
        stages = self.stages([place.stacks for place in places])
        ticks = np.where([place.once for place in places], 1, self.microbatches + stages - 1)
        return np.array([place.passes for place in places]) * ticks / stages


def _products(sizes: np.ndarray) -> np.ndarray:
    """For each set of axes, the product of their sizes."""
    table = np.ones((len(sizes), 1))
    for column in sizes.T:
        table = np.concatenate([table, table * column[:, None]], 1)
    return table


def _columns(keys: Iterable[Hashable]) -> dict[Any, int]:
    return {key: index for index, key in enumerate(dict.fromkeys(keys))}


class Costs:
    def __init__(self, trace: Trace, bits: Bits, rows: Iterable[str], hardware: Hardware) -> None:
        self._bits, self._rows, self._hardware = bits, frozenset(rows), hardware
        self._stacks = frozenset().union(*(work.place.stacks for work in trace.work))
        self.events = [event.name for event in trace.events]

        self.lives = trace.lives
        self._classes = _columns(map(_class_of, self.lives))
        live = np.zeros((len(self._classes), len(trace.events)))
        for buffer, (start, end) in self.lives.items():
            live[self._classes[_class_of(buffer)], start:end] += buffer.bytes
        self._live = np.unique(live, axis=1)

        self._work = collections.Counter(trace.work)
        self._extents = _columns(
            extent for work in self._work for extent in (work.extent, *dict(work.traffic))
        )
        self._flops, self._traffic = np.zeros((2, len(self._extents), len(self._work)))
        for column, work in enumerate(self._work):
            self._flops[self._extents[work.extent], column] = work.flops
            for extent, size in work.traffic:
                self._traffic[self._extents[extent], column] += size

        self._exchanges: dict[str, collections.Counter[Exchange]] = {
            kind: collections.Counter(x for x in trace.exchanges if x.kind == kind and x.bytes)
            for kind in ("reduce", "move", "permute")
        }

    def peak_bytes(self, layouts: Layouts) -> np.ndarray:
        return (self._scales(self._groups(layouts)) @ self._live).max(1)

    def buffer_bytes(self, layout: Layouts) -> dict[Buffer, float]:
        """What a device holds of each buffer, under one layout."""
        (scales,) = self._scales(self._groups(layout))
        return {b: float(b.bytes * scales[self._classes[_class_of(b)]]) for b in self.lives}

    def times(self, layouts: Layouts) -> Times:
        chip, groups = self._hardware.chip, self._groups(layouts)
        shares = groups.shares(list(self._extents))
        arithmetic = shares @ self._flops / (chip.flops * chip.efficiency)
        traffic = shares @ self._traffic / chip.memory_bandwidth
        repeats = groups.repeats([work.place for work in self._work]) * list(self._work.values())
        seconds = repeats * (np.maximum(arithmetic, traffic) + chip.kernel_seconds)
        compute = seconds.sum(1)

        by_kind, sizes = ({kind: np.zeros_like(compute) for kind in COLLECTIVES} for _ in range(2))
        early = np.zeros_like(compute)
        for kind, exchanges, each_seconds, each_bytes in self._collectives(groups, layouts):
            by_kind[kind] += each_seconds.sum(1)
            sizes[kind] += each_bytes.sum(1)
            early += each_seconds @ [float(x.of_weights and chip.overlaps) for x in exchanges]
        hidden = (1 - _EXPOSED) * np.minimum(early, compute)
        step = compute + sum(by_kind.values()) - hidden
        return Times(compute, (seconds * (traffic > arithmetic)).sum(1), by_kind, sizes, step)

    def _groups(self, layouts: Layouts) -> _Groups:
        return _Groups(layouts, self._bits, self._rows, self._stacks)

    def _scales(self, groups: _Groups) -> np.ndarray:
        """The share of each class of buffers that is on a device."""
        extents, stacks, when, if_split = map(list, zip(*self._classes, strict=True))
        count, stages, cases = groups.microbatches, groups.stages(stacks), np.array(when)
        # Outside a pipeline's stages, all its microbatches are in memory together.
        together = groups.is_pipelined & (stages == 1) & groups.has_rows(extents)
        is_gathered = groups.ways([x._replace(stored=True) for x in extents]) > groups.ways(extents)
        copies = np.select(
            [cases == "gathered", cases == "accumulating", (cases == "each tick") & (stages > 1)],
            [is_gathered, (count > 1) | groups.is_pipelined, count + stages - 1],
            np.where(together, count, 1),
        )
        exists = (groups.ways([*map(Extent, if_split)]) > 1) | [not names for names in if_split]
        return groups.shares(extents) * copies * exists

    def _collectives(
        self, groups: _Groups, layouts: Layouts
    ) -> Iterable[tuple[str, Any, Any, Any]]:
        """For each kind of collective, its exchanges, and the seconds and bytes of each."""
        left, reach = np.full(len(layouts.sizes), self._hardware.islands), []
        for column in layouts.sizes.T:
            reach.append(np.gcd(column, left))
            left = left // reach[-1]
        link = links(self._hardware, groups.sizes, _products(np.stack(reach, 1)))

        for kind, counts in self._exchanges.items():
            if not (exchanges := list(counts)):
                continue
            own = groups.splitting([x.extent for x in exchanges])
            other = groups.splitting([x.other for x in exchanges])
            local = groups.shares([x.extent for x in exchanges]) * [x.bytes for x in exchanges]
            repeats = groups.repeats([x.place for x in exchanges]) * list(counts.values())
            if kind == "reduce":
                summed = other & ~own
                scattered = summed & groups.splitting([x.scattered for x in exchanges])
                rest = local / groups.at(groups.sizes, scattered)
                parts = [
                    ("reduce-scatter", scattered, local, link.gather_seconds),
                    ("all-reduce", summed & ~scattered, rest, 2 * link.gather_seconds),
                ]
            elif kind == "move":
                parts = [
                    ("all-gather", other & ~own, local, link.gather_seconds),
                    (
                        "all-to-all",
                        other & own & ~_unmoved(groups, exchanges),
                        local,
                        link.all_to_all_seconds,
                    ),
                ]
            else:
                # A stage hands its state on once a tick, not once for each of its layers.
                repeats = repeats * groups.stages(
                    [x.place.stacks & x.other.dims for x in exchanges]
                )
                parts = [("collective-permute", other, local, link.permute_seconds)]
            for name, axes, size, rate in parts:
                seconds = size * groups.at(rate, axes) + groups.at(link.latency, axes)
                is_real = groups.at(groups.sizes, axes) > 1
                yield name, exchanges, repeats * seconds, repeats * size * is_real


def _class_of(buffer: Buffer) -> tuple[Extent, Names, str, Names]:
    return buffer.extent, buffer.stacks, buffer.when, buffer.if_split


def _unmoved(groups: _Groups, moves: Sequence[Exchange]) -> np.ndarray:
    """The axes that split the same data before and after each move."""
    axes = np.zeros((), np.int64)
    for pairs in itertools.zip_longest(*(move.aligned for move in moves), fillvalue=("", "")):
        before, after = (
            groups.splitting([Extent(frozenset([pair[side]])) for pair in pairs]) for side in (0, 1)
        )
        axes = axes | (before & after)
    return axes
