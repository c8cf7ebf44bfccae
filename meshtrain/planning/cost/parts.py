"""The parts of a step, each described apart from any layout: buffers, work and exchanges.

Every size here is for the whole batch on all devices. Each part also names its dimensions, and from
those `costs.py` finds one device's share under any layout.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

from meshtrain.language.graph import Tensor
from meshtrain.lowering.offload import Offloadable

Names = frozenset[str]  # Of dimensions.

MEMORY_KINDS = ("variables", "slots", "gradients", "activations", "temporaries")


class Extent(NamedTuple):
    """The dimensions of something, which decide each device's share of it."""

    dims: Names
    stored: bool = False  # It is a variable at rest, so the storage layout splits it too.


def extent_of(x: Tensor) -> Extent:
    stored = x.variable is not None and not x.variable.is_stack_of_vectors
    return Extent(frozenset(x.shape.names), stored)


class LoopNest(NamedTuple):
    """The loops that enclose something, which decide how often it happens in a step."""

    passes: float = 1  # The product of the loops' lengths.
    stacks: Names = frozenset()  # The dimensions of the `repeat`s, which a pipeline may split.
    once: bool = False  # It is outside the loop over microbatches too, as the optimizer is.
    if_split: Names = frozenset()  # If there are any, it runs only where one of them is split.


@dataclasses.dataclass(eq=False)
class Buffer:
    """An array in the devices' memory.

    Args:
        kind: One of `MEMORY_KINDS`. "slots" is the optimizer state.
        entries: How many numbers it holds, without padding.
        stacks: The dimensions of the enclosing `repeat`s.
        when: "gathered" exists only if a variable is all-gathered from its storage layout.
            "accumulating" exists only if gradients are summed over microbatches. Of an
            "each tick", a pipeline keeps one copy for each of its ticks. Microbatches do
            not divide an "unsplit".
        if_split: Unless this is empty, it exists only if the layout splits one of these dimensions.
        owner: The outermost operation that makes it.
        offload: The kind of offload, if any, that moves it to host memory.
        in_transit: The share of it that is on the device even so, on its way there or back.
    """

    name: str
    kind: str
    extent: Extent
    bytes: float
    entries: int = 0
    stacks: Names = frozenset()
    when: Literal["always", "gathered", "accumulating", "each tick", "unsplit"] = "always"
    if_split: Names = frozenset()
    owner: Any = None
    offload: Offloadable | None = None
    in_transit: float = 0.0


class Event(NamedTuple):
    """A moment of the step, at which these buffers must be in memory."""

    name: str
    buffers: tuple[Buffer, ...]


class Work(NamedTuple):
    """One kernel launch. It takes as long as the slower of its arithmetic and its memory traffic.

    Args:
        extent: The dimensions that its arithmetic ranges over.
        traffic: For each array that it reads or writes, the array's extent and the bytes moved.
        sides: The extent and the size of each side of its products, which are padded to tiles.
        attends: It is attention, and so reaches less of the peak than a plain product.
    """

    loops: LoopNest
    extent: Extent
    flops: float
    traffic: tuple[tuple[Extent, float], ...]
    sides: tuple[tuple[Extent, int], ...] = ()
    attends: bool = False
    matmul_dtype: str | None = None


class Exchange(NamedTuple):
    """A collective that a tensor needs under some layouts, and that is free under the others.

    Args:
        kind: A "reduce" sums over the mesh axes that split `other` and not the tensor: it is an
            all-reduce or a reduce-scatter. A "move" changes from the split of `other` to the
            tensor's: it is an all-gather or an all-to-all. A "permute" passes a shard to a
            neighbour along the axes that split `other`.
        extent: The tensor's.
        scattered: For a reduce, how the sum is split next. Over those axes it is a reduce-scatter.
        aligned: For a move, pairs of names for the same data, between which nothing need move.
        of_weights: It need not wait for the operation before it, so it can overlap with compute.
    """

    kind: Literal["reduce", "move", "permute"]
    loops: LoopNest
    extent: Extent
    other: Extent
    bytes: float
    scattered: Extent = Extent(frozenset())
    aligned: tuple[tuple[str, str], ...] = ()
    of_weights: bool = False
