"""The plans that are legal for a graph, and the small changes that lead from one to the next."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshtrain.language.errors import UserError, refuse, suggest
from meshtrain.language.graph import Graph
from meshtrain.language.operations.control import Loop
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.lowering.remat import REMAT_POLICIES
from meshtrain.lowering.sharding.layout import LayoutRules
from meshtrain.lowering.sharding.mesh import device_count_faults, parse_mesh_shape
from meshtrain.planning.cost.costs import Bits, Layouts
from meshtrain.planning.cost.exchanges import span_of
from meshtrain.planning.cost.workload import Workload
from meshtrain.planning.search.plans import Choices

_MOST_DIMENSIONS = 62  # Each is a bit of an int64. Any others, the lightest, stay whole.


class Axis(NamedTuple):
    size: int
    dims: int = 0
    stored_dims: int = 0


class Candidate(NamedTuple):
    axes: tuple[Axis, ...]
    remat: str
    microbatches: int


class Space:
    def __init__(self, workload: Workload, devices: int, fixed: Choices, max_axes: int) -> None:
        graph = workload.graph
        self._devices, self._fixed = devices, fixed
        self._rules, self._storage = (
            LayoutRules(x or "") for x in (fixed.layout, fixed.storage_layout)
        )
        self._mesh = (
            None if fixed.mesh_shape is None else parse_mesh_shape(fixed.mesh_shape, devices)
        )
        refuse(device_count_faults(self._mesh, devices) if self._mesh is not None else [])

        # Sizes are gathered from the whole graph, as the lowering checks all of it.
        weight: collections.Counter[str] = collections.Counter()
        sizes: dict[str, int] = collections.defaultdict(int)
        for x in graph.tensors:
            for name, size in x.shape:
                weight[name] += x.bytes
                sizes[name] = math.gcd(sizes[name], size)
        ruled = [*self._rules, *self._storage]
        refuse(
            [f"no tensor has a dimension {n}. {suggest(n, sizes)}" for n in ruled if n not in sizes]
        )
        whole, together = _constraints([graph, *workload.other_graphs], sizes)
        names = [
            n for n, _ in weight.most_common() if sizes[n] > 1 and n[0] != "_" and n not in whole
        ]
        self.bits = bits = Bits(
            list(dict.fromkeys([*names[: _MOST_DIMENSIONS - len(ruled)], *ruled]))
        )
        self._free_dims = [bits.of[name] for name in names if name in bits.of]
        self._sizes = np.array([sizes[name] for name in bits.of], np.int64)
        self._conflicts = dict.fromkeys(bits.of.values(), 0)
        for group in set(map(bits, together)):
            for bit in self._conflicts:
                self._conflicts[bit] |= group & ~bit if group & bit else 0

        loops = [operation for operation in graph.operations if isinstance(operation, Loop)]
        self._stacks, self._rows = bits(loop.dim.name for loop in loops), bits(graph.row_dimensions)
        stored = bits(
            name for variable in graph.all_variables for name in variable.layer_shape.names
        )
        self._storable = [bit for bit in self._free_dims if bit & stored]
        self._batch = math.gcd(
            *(size for name, size in sizes.items() if name in graph.row_dimensions)
        )
        trains = bool(workload.slots)
        self.remats = (
            [fixed.remat] if fixed.remat else list(REMAT_POLICIES) if loops and trains else ["none"]
        )
        # Batch statistics are taken for each microbatch, so there the number changes results.
        counts = _divisors(self._batch or 1) if trains and not graph.assignments else [1]
        self.microbatch_counts = [fixed.microbatches] if fixed.microbatches else counts

        used = [
            axis
            for rules in (self._rules, self._storage)
            for axes in rules.values()
            for axis in axes
        ]
        self._names = list(self._mesh.names if self._mesh is not None else dict.fromkeys(used))
        if absent := [axis for axis in used if axis not in self._names]:
            raise UserError(
                f"mesh {self._mesh} has no axis {absent[0]}. {suggest(absent[0], self._names)}"
            )
        is_open = self._mesh is None and fixed.layout is None
        self._axis_count = max(len(self._names), max_axes if is_open else 1)

    def seeds(self) -> Iterator[Candidate]:
        """Each shape of mesh, with a full set of rules on each axis, and then with single rules."""
        for grow in (True, False):
            for sizes in self._mesh_sizes():
                options = [self._seed_axes(i, size, grow) for i, size in enumerate(sizes)]
                for axes in itertools.product(*options):
                    yield Candidate(
                        self._canonical(axes), self.remats[-1], self.microbatch_counts[0]
                    )

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        axes, remat, count = candidate
        yield from (Candidate(axes, other, count) for other in self.remats)
        yield from (Candidate(axes, remat, other) for other in self.microbatch_counts)
        for index, axis in enumerate(axes):
            for changed in self._changes(axis) if axis.size > 1 else ():
                yield Candidate(
                    self._canonical([*axes[:index], changed, *axes[index + 1 :]]), remat, count
                )
        for giver, taker in (
            itertools.permutations(range(len(axes)), 2) if self._mesh is None else ()
        ):
            for factor in _divisors(axes[giver].size)[1:]:
                moved = list(axes)
                moved[giver] = axes[giver]._replace(size=axes[giver].size // factor)
                grown = [axes[taker]._replace(size=axes[taker].size * factor)]
                for axis in grown if axes[taker].size > 1 else self._seed_axes(taker, factor, True):
                    moved[taker] = axis
                    yield Candidate(self._canonical(moved), remat, count)

    def arrays(self, candidates: Sequence[Candidate]) -> Layouts:
        axes = np.array([candidate.axes for candidate in candidates], np.int64)
        counts = np.array([[candidate.microbatches] for candidate in candidates])
        return Layouts(axes[..., 0], axes[..., 1], axes[..., 2], counts)

    def legal(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Those in which every size divides, and every axis splits something."""
        if not candidates:
            return []
        layouts = self.arrays(candidates)
        bits = np.array(list(self.bits.of.values()), np.int64)
        splits = ((layouts.dims | layouts.stored_dims)[..., None] & bits) != 0
        ways = np.where(splits, layouts.sizes[..., None], 1).prod(1)
        ways = ways * np.where(bits & self._rows, layouts.microbatches, 1)
        is_used = ((layouts.dims | layouts.stored_dims) != 0) | (layouts.sizes == 1)
        divides = (self._sizes % ways == 0).all(1) & (self._batch % layouts.microbatches[:, 0] == 0)
        return list(itertools.compress(candidates, divides & is_used.all(1)))

    def family(self, candidate: Candidate) -> tuple[object, ...]:
        """What tells plans apart at a glance: how each axis's heaviest dimension is split."""
        ways: dict[int, int] = collections.defaultdict(lambda: 1)
        for size, dims, _ in candidate.axes:
            ways[dims & -dims] *= size
        is_stored = any(axis.stored_dims for axis in candidate.axes)
        return frozenset(ways.items()) - {(0, 1)}, is_stored, candidate.remat

    def choices(self, candidate: Candidate) -> Choices:
        """The candidate as settings. A new axis is named for the heaviest dimension on it."""
        names = list(self._names)
        for axis in candidate.axes[len(names) :]:
            heaviest = self.bits.names(axis.dims & self._rows or axis.dims or axis.stored_dims)
            options = [*heaviest, *(f"axis_{n}" for n in range(len(candidate.axes) + 1))]
            names.append(next(name for name in options if name not in names))
        pairs = list(zip(names, candidate.axes, strict=True))
        shown = [(name, axis) for name, axis in pairs if axis.size > 1 or name in self._names]

        def rules(given: object, field: str) -> str:
            if given is not None:
                return str(LayoutRules(given))  # type: ignore[arg-type]
            on = {
                d: [n for n, axis in shown if getattr(axis, field) & bit]
                for d, bit in self.bits.of.items()
            }
            return str(LayoutRules({dim: axes for dim, axes in on.items() if axes}))

        return Choices(
            ",".join(f"{name}:{axis.size}" for name, axis in shown) or "batch:1",
            rules(self._fixed.layout, "dims"),
            rules(self._fixed.storage_layout, "stored_dims"),
            candidate.remat,
            candidate.microbatches,
        )

    def _mesh_sizes(self) -> list[tuple[int, ...]]:
        if self._mesh is not None:
            return [self._mesh.sizes or (1,)]
        every = _factorisations(self._devices, self._axis_count)
        named = len(self._names)
        distinct = [sizes for sizes in every if list(sizes[named:]) == sorted(sizes[named:])]
        return sorted(distinct, key=lambda sizes: -sizes.count(1))

    def _seed_axes(self, index: int, size: int, grow: bool) -> list[Axis]:
        name = self._names[index] if index < len(self._names) else None
        dims, stored = (
            self.bits(dim for dim, axes in rules.items() if name in axes)
            for rules in (self._rules, self._storage)
        )
        if self._fixed.layout is not None or size == 1:
            return [Axis(size, dims, stored)]
        divisible = [
            bit for bit in self._free_dims if self._sizes[bit.bit_length() - 1] % size == 0
        ]
        masks = []
        for mask in divisible:
            for bit in divisible if grow else ():
                mask |= 0 if self._conflicts[bit] & mask else bit
            masks.append(mask)
        return [Axis(size, mask, stored) for mask in dict.fromkeys(masks)]

    def _changes(self, axis: Axis) -> Iterator[Axis]:
        for bit in self._free_dims if self._fixed.layout is None else ():
            if dims := (axis.dims ^ bit) & ~self._conflicts[bit]:
                yield axis._replace(dims=dims)
            yield axis._replace(dims=bit)
        for bit in [0, *self._storable] if self._fixed.storage_layout is None else ():
            yield axis._replace(stored_dims=bit)

    def _canonical(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        """One form for each plan. Stages and rows go outermost, where the slow links are."""
        named = list(axes[: len(self._names)])
        rest: dict[tuple[int, int], int] = {}
        for index, (size, dims, stored) in enumerate(named):
            if size == 1:
                named[index] = self._seed_axes(index, 1, False)[0]
            elif self._fixed.storage_layout is None:
                named[index] = Axis(size, dims, stored & ~dims)
        for size, dims, stored in axes[len(named) :]:
            if size > 1:
                rest[dims, stored & ~dims] = rest.get((dims, stored & ~dims), 1) * size
        order = sorted(
            rest, key=lambda k: (not k[0] & self._stacks, not k[0] & self._rows, k[1] > 0, k)
        )
        merged = [*named, *(Axis(rest[key], *key) for key in order)]
        return (*merged, *[Axis(1)] * (len(axes) - len(merged)))


def _constraints(
    graphs: Sequence[Graph], sizes: dict[str, int]
) -> tuple[set[str], list[frozenset[str]]]:
    """The dimensions that must stay whole, and the sets of which no two may share an axis."""
    whole: set[str] = set()
    together = []
    for operation in (operation for graph in graphs for operation in graph.operations):
        whole |= operation.unsplittable
        together += [frozenset(x.shape.names) for x in operation.outputs]
        if operation.function:
            together.append(span_of(operation).dims)
        if isinstance(operation, Loop):
            inner = [
                *operation.body.captures,
                *(x for op in operation.body.walk() for x in op.outputs),
            ]
            together += [frozenset([operation.dim.name, *x.shape.names]) for x in inner]
        if isinstance(plain := operation.function, PlainAttention):
            # A kernel holds whole keys, and query heads lie with the key heads that they share.
            whole |= {plain.memory_length.name, plain.key_dim.name}
            if plain.grouped_heads:
                heads, key_heads = plain.grouped_heads
                together[-1] -= {key_heads.name}
                if key_heads.size > 1 and heads.name in sizes:
                    sizes[heads.name] = math.gcd(sizes[heads.name], key_heads.size)
    return whole, together


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _factorisations(number: int, count: int) -> list[tuple[int, ...]]:
    if count == 1:
        return [(number,)]
    return [
        (n, *rest) for n in _divisors(number) for rest in _factorisations(number // n, count - 1)
    ]
