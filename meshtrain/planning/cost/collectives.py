"""Turns each kind of exchange into the collectives that it needs under many layouts.

An exchange has the tensor's own `extent` and an `other` one, whose meaning depends on the kind.
`shard_bytes` is one device's share of the tensor. It, `runs` and every axis set are
[layout, exchange]. `layout_arrays.py` says what an axis set is.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshtrain.planning.cost.layout_arrays import Splits
from meshtrain.planning.cost.parts import Exchange, Extent
from meshtrain.planning.hardware.network import Links


class _Collective(NamedTuple):
    """One kind of collective, as a list of exchanges needs it."""

    name: str
    axes: np.ndarray  # [layout, exchange]: the axis set that it runs over. If empty, it is free.
    bytes: np.ndarray  # [layout, exchange]: on one device, each time that it runs.
    runs: np.ndarray  # [layout, exchange]: how often it runs in a step.
    seconds_per_byte: np.ndarray  # [layout, axis set]


def _sums(
    exchanges: Sequence[Exchange],
    shard_bytes: np.ndarray,
    runs: np.ndarray,
    splits: Splits,
    network: Links,
) -> list[_Collective]:
    """The tensor is the result of a sum, and `other` has all the dimensions of its operands.

    An axis that splits the operands and not the result leaves partial sums on its devices. If the
    result is next split over that axis (`scattered`), a reduce-scatter adds them up. Otherwise it
    takes an all-reduce, which costs a reduce-scatter and an all-gather.
    """
    result_axes = splits.axes([x.extent for x in exchanges])
    operand_axes = splits.axes([x.other for x in exchanges])
    summed = operand_axes & ~result_axes
    scattered = summed & splits.axes([x.scattered for x in exchanges])
    bytes_left = shard_bytes / splits.devices(scattered)  # The reduce-scatter goes first.
    rate = network.gather_seconds  # A byte. It includes the 3/4 of the example in `costs.py`.
    return [
        _Collective("reduce-scatter", scattered, shard_bytes, runs, rate),
        _Collective("all-reduce", summed & ~scattered, bytes_left, runs, 2 * rate),
    ]


def _moves(
    exchanges: Sequence[Exchange],
    shard_bytes: np.ndarray,
    runs: np.ndarray,
    splits: Splits,
    network: Links,
) -> list[_Collective]:
    """The same values get another split, by a reshape, a renaming or the read of a stored weight.

    `other` is the extent before. An axis that splits the tensor only before needs an all-gather.
    One that splits it before and after, but along other data, needs an all-to-all. One that
    splits it only after is free, since each device just keeps its slice.
    """
    after = splits.axes([x.extent for x in exchanges])
    before = splits.axes([x.other for x in exchanges])
    resharded = before & after & ~_axes_that_stay(exchanges, splits)
    return [
        _Collective("all-gather", before & ~after, shard_bytes, runs, network.gather_seconds),
        _Collective("all-to-all", resharded, shard_bytes, runs, network.all_to_all_seconds),
    ]


def _permutes(
    exchanges: Sequence[Exchange],
    shard_bytes: np.ndarray,
    runs: np.ndarray,
    splits: Splits,
    network: Links,
) -> list[_Collective]:
    """Each device sends its share to its neighbour, along the axes that split `other`.

    That is how a convolution gets its borders, and how a pipeline's state gets to the next stage.
    """
    axes = splits.axes([x.other for x in exchanges])
    # `runs` gave each stage 1 / stages of the work in a stack. But every stage passes its state on
    # at every tick, so for a permute along the stack itself that division is undone.
    runs = runs * splits.stages([x.loops.stacks & x.other.dims for x in exchanges])
    return [_Collective("collective-permute", axes, shard_bytes, runs, network.permute_seconds)]


COLLECTIVES_FOR = {"reduce": _sums, "move": _moves, "permute": _permutes}


def _axes_that_stay(moves: Sequence[Exchange], splits: Splits) -> np.ndarray:
    """[layout, move]: the axis set that splits the same data before and after each move.

    A move's `aligned` pairs each old dimension with the new one that indexes the same data. When
    `length` is renamed `memory_length`, an axis that splits both stays, and nothing moves. An axis
    that splits `length` before and `heads` after does not stay.
    """
    staying = np.zeros((), np.int64)
    # Takes every move's first pair, then every move's second, and so on. No axis splits "".
    for pairs in itertools.zip_longest(*(move.aligned for move in moves), fillvalue=("", "")):
        before = splits.axes([Extent(frozenset([old])) for old, _ in pairs])
        after = splits.axes([Extent(frozenset([new])) for _, new in pairs])
        staying = staying | (before & after)
    return staying
