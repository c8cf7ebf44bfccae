"""The parts of a step, each described apart from any layout: buffers, work and exchanges."""

import dataclasses
from typing import Any, Literal, NamedTuple

Names = frozenset[str]

MEMORY_KINDS = ("variables", "slots", "gradients", "activations", "temporaries")
COLLECTIVES = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")


class Extent(NamedTuple):
    """The dimensions of something, which decide each device's share of it."""

    dims: Names
    stored: bool = False  # Storage rules split it too.


class Place(NamedTuple):
    """Where in the step something happens."""

    passes: float = 1  # Of all the enclosing loops, for each microbatch.
    stacks: Names = frozenset()  # The dimensions of the enclosing `repeat`s.
    once: bool = False  # Once in a step, and not for each microbatch.


@dataclasses.dataclass(eq=False)
class Buffer:
    """An array in a device's memory. Its `bytes` are for the whole batch and all devices.

    Args:
        when: Some exist only if a stored variable is gathered, or if gradients are added up
            over microbatches. A pipeline keeps a copy of some for each tick.
        if_split: It exists only if the layout splits one of these dimensions.
    """

    name: str
    kind: str
    extent: Extent
    bytes: float
    entries: int = 0
    stacks: Names = frozenset()
    when: Literal["always", "gathered", "accumulating", "each tick"] = "always"
    if_split: Names = frozenset()
    owner: Any = None  # The outermost operation that makes it.


class Event(NamedTuple):
    """A moment of the step, at which these buffers must be in memory."""

    name: str
    buffers: tuple[Buffer, ...]


class Work(NamedTuple):
    """One kernel. It takes as long as the slower of its arithmetic and its memory traffic."""

    place: Place
    extent: Extent
    flops: float
    traffic: tuple[tuple[Extent, float], ...]


class Exchange(NamedTuple):
    """A tensor of `bytes` whose split may have to change, if a layout gives it cause.

    Args:
        kind: A `reduce` sums over the axes that split `other` and not the tensor. A `move` comes
            from the split of `other`. A `permute` passes a share to a neighbour along `other`.
        scattered: What a sum is split as next. Over those axes, it is a reduce-scatter.
        aligned: For a move, pairs of names for the same data, between which nothing need move.
        of_weights: It need not wait for the operation before it, so it can overlap with compute.
    """

    kind: Literal["reduce", "move", "permute"]
    place: Place
    extent: Extent
    other: Extent
    bytes: float
    scattered: Extent = Extent(frozenset())
    aligned: tuple[tuple[str, str], ...] = ()
    of_weights: bool = False
