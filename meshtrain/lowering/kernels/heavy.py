"""What the lowering and the planner ask of a heavy operation, such as attention or a convolution.

An ordinary operation is its JAX function: XLA partitions it, and JAX says what its gradient needs.
A heavy one has an implementation that depends on the devices and the layout. One object both
lowers it and describes it to the planner, so the planner costs the code that will run.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from meshtrain.language import Dimension, Shape
from meshtrain.language.graph import Tensor
from meshtrain.lowering.sharding.layout import Layout, LayoutRules
from meshtrain.lowering.sharding.sharder import Sharder

if TYPE_CHECKING:
    from meshtrain.lowering.kernels.table import Choice, Rung


class Target(NamedTuple):
    """All that decides how a heavy operation is implemented. It needs no devices."""

    platform: str  # "cpu", "gpu" or "tpu".
    layout: Layout = Layout(Shape(), LayoutRules(), LayoutRules())
    device_kind: str = ""  # JAX's name for the chip, such as "TPU v6 lite".
    compute_capability: float = 0  # An NVIDIA GPU's, such as 9.0 for an H100.
    # The most of a TPU's vector memory that a kernel may count on. 0 is the compiler's default.
    scoped_vmem_kib: float = math.inf
    # The kernels that the user asked for, or "auto".
    attention: "str | Rung" = "auto"
    experts: "str | Rung" = "auto"
    unroll: bool | None = None  # As the user set it. See `unrolling.py`.
    refused: frozenset[str] = frozenset()  # What failed on this machine: "ATTENTION_KERNEL=cudnn".

    @property
    def is_a100_or_later(self) -> bool:
        """Whether it is an NVIDIA GPU that cuDNN's attention and Triton have kernels for."""
        return self.compute_capability >= 8


def overflows_a_kernels_memory(error: str) -> bool:
    """Whether a compiler's error is about a TPU's VMEM or a GPU's shared memory, and not HBM.

    Only the headline tells, since a report on HBM goes on to list every kind of memory.
    """
    headline = error.strip().partition("\n")[0]
    return bool(re.search("[vs]mem|shared memory", headline, re.IGNORECASE))


class InnerArray(NamedTuple):
    """An array that exists only inside an operation, and so is no tensor of the graph."""

    name: str
    shape: Shape
    itemsize: int


class Halo(NamedTuple):
    """The `width` slices of `tensor` that a device gets from its neighbours, if `dim` is split."""

    tensor: Tensor
    dim: Dimension
    width: int


class Swap(NamedTuple):
    """If `dim` is split, each device trades half of its shard of `tensor` with another along it."""

    tensor: Tensor
    dim: Dimension


@dataclasses.dataclass(frozen=True)
class Footprint:
    """What an operation costs, besides its FLOPs and its own inputs and outputs.

    Args:
        residuals: The inputs and outputs that its backward pass reads. With None, the planner finds
            them, and what is saved, by differentiating the operation's function.
        saved: Written by the forward pass and held until the backward pass.
        scratch: Held only while the forward or the backward pass runs.
        padded_sizes: The size that a dimension has in memory, in every activation that has it.
        halos, swaps: What it needs from other devices' shards.
        scoped_vmem_kib: The limit on a TPU's vector memory that it needs, if above the default.
        slowdown: An estimate of its time, over that of the platform's best kernel.
        always_reruns: For attention: what it saves is not named `ATTENTION_RESIDUALS`, so its
            forward pass runs again even under a remat policy that keeps its output.
        widened: If it is a product in 8 bits, the passes that run at the rate of 16 even so.
    """

    residuals: tuple[Tensor, ...] | None = None
    saved: tuple[InnerArray, ...] = ()
    scratch: tuple[InnerArray, ...] = ()
    padded_sizes: Mapping[Dimension, int] = dataclasses.field(default_factory=dict)
    halos: tuple[Halo, ...] = ()
    swaps: tuple[Swap, ...] = ()
    scoped_vmem_kib: int = 0
    slowdown: float = 1
    always_reruns: bool = False
    widened: tuple[Literal["forward", "backward"], ...] = ()


class HeavyOperation(Protocol):
    """One operation of a graph, on one `Target`. `lowering/rules.py` says which kinds have one."""

    @property
    def choice(self) -> "Choice | None":
        """Which kernel it uses, and why. None if it has no table of kernels."""

    @property
    def length_multiple(self) -> int:
        """What a device's sequence length should be a multiple of."""

    def lower(self, sharder: Sharder) -> Callable[..., Any]:
        """A JAX function from the operation's whole inputs to its whole outputs."""

    def footprint(self) -> Footprint:
        """What the planner is to count for it."""
