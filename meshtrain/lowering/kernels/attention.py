"""Attention as a heavy operation, and its table of kernels."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from meshtrain.language.graph import Operation
from meshtrain.lowering.kernels.blockwise import Blockwise
from meshtrain.lowering.kernels.cudnn.kernel import Cudnn, MaskedCudnn
from meshtrain.lowering.kernels.heavy import Footprint, Target
from meshtrain.lowering.kernels.kernel import AttentionCall, Kernel
from meshtrain.lowering.kernels.plain import Plain
from meshtrain.lowering.kernels.splash import SmallSplash, Splash
from meshtrain.lowering.kernels.table import Table
from meshtrain.lowering.kernels.triton.kernel import Triton
from meshtrain.lowering.sharding.sharder import Sharder

# From the most general to the most preferred: "auto" takes the last one that suits a call.
KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for kernel in (Plain(), Blockwise(), SmallSplash(), Splash(), MaskedCudnn(), Triton(), Cudnn())
}
ATTENTION_KERNELS = Table("ATTENTION_KERNEL", KERNELS)

if TYPE_CHECKING:
    KernelName = str | Kernel
else:  # Settings are checked against this annotation, which mypy cannot compute.
    KernelName = Literal["auto", *KERNELS] | Splash


class KernelAttention:
    """The `HeavyOperation` of attention. It passes each question on to the chosen kernel."""

    def __init__(self, operation: Operation, target: Target) -> None:
        self._call = call = AttentionCall(operation, target)
        # A kernel is named for training, and the model must still decode.
        insists = call.whole.shapes.keys().isdisjoint(["offset", "filled"])
        self.choice = ATTENTION_KERNELS.choose(call, target.attention, insists)

    @property
    def length_multiple(self) -> int:
        return self.choice.kernel.length_multiple

    def lower(self, sharder: Sharder) -> Callable[..., Any]:
        return self.choice.kernel.lower(self._call, sharder)

    def footprint(self) -> Footprint:
        return self.choice.kernel.footprint(self._call)
