"""How the lowering treats each kind of operation. No other part of it tests a kind.

Most kinds need no rule: the interpreter calls the operation's function, and XLA partitions it.
Loops, gradients and random values are subclasses of `Operation`, and are told apart by class.
"""

import dataclasses
from collections.abc import Callable

from meshtrain.language.graph import Operation
from meshtrain.language.operations.control import Loop
from meshtrain.lowering.kernels.attention import KernelAttention
from meshtrain.lowering.kernels.experts.products import KernelGroupedProduct
from meshtrain.lowering.kernels.experts.rounds import SlotsByDevice
from meshtrain.lowering.kernels.halos import HaloConvolution
from meshtrain.lowering.kernels.heavy import HeavyOperation, Target
from meshtrain.lowering.kernels.lookups import StoredLookup


@dataclasses.dataclass(frozen=True)
class LoweringRule:
    """What is special about one kind of operation.

    Args:
        is_fed: The caller gives its value.
        is_input: It is fed from the batch, and so is not a variable.
        reads_variable: It casts a variable, and moves it from its storage layout to its layout.
        unpacks: It makes one layer's weights of packed ones.
        contracts: It is an einsum.
        projects: It is a product that the remat policy "projections" keeps, if it has weights.
        attends: It is attention. Remat policies may keep its first three inputs, and its output.
        is_cheap: Computing it again costs less than keeping it, so no remat policy names it.
        rearranges: It moves or renames entries, with no arithmetic.
        is_chunked: It is the loop of `map_chunks`.
        is_loss: Its outputs are terms of the loss.
        heavy: Makes the object that lowers it, and that tells the planner its cost.
    """

    is_fed: bool = False
    is_input: bool = False
    reads_variable: bool = False
    unpacks: bool = False
    contracts: bool = False
    projects: bool = False
    attends: bool = False
    is_cheap: bool = False
    rearranges: bool = False
    is_chunked: bool = False
    is_loss: bool = False
    heavy: Callable[[Operation, Target], HeavyOperation] | None = None


_ORDINARY = LoweringRule()
_RULES = {
    "placeholder": LoweringRule(is_fed=True, is_input=True),
    "variable": LoweringRule(is_fed=True),
    "parameter": LoweringRule(is_cheap=True),
    "read": LoweringRule(reads_variable=True, is_cheap=True),
    "constant": LoweringRule(is_cheap=True),
    "elementwise": LoweringRule(is_cheap=True),
    "reshape": LoweringRule(is_cheap=True, rearranges=True),
    "gather": LoweringRule(is_cheap=True),
    "update": LoweringRule(is_cheap=True),
    "unpack": LoweringRule(unpacks=True, is_cheap=True),
    "chunks": LoweringRule(is_chunked=True),
    "loss_chunks": LoweringRule(is_chunked=True, is_loss=True),
    "lookup": LoweringRule(heavy=StoredLookup),
    "contraction": LoweringRule(contracts=True, projects=True),
    "convolution": LoweringRule(projects=True, heavy=HaloConvolution),
    "attention": LoweringRule(attends=True, heavy=KernelAttention),
    "grouped_product": LoweringRule(projects=True, heavy=KernelGroupedProduct),
    "slots": LoweringRule(heavy=SlotsByDevice),
}


def lowering_rule(operation: Operation) -> LoweringRule:
    return _RULES.get(operation.kind, _ORDINARY)


def heavy_operation(operation: Operation, target: Target) -> HeavyOperation | None:
    """The object that lowers and costs `operation` on `target`, or None for an ordinary one."""
    make = lowering_rule(operation).heavy
    return make(operation, target) if make else None


def unpacks_weights(loop: Loop) -> bool:
    """Whether each pass unpacks weights that `FROZEN_DTYPE` has packed."""
    return any(lowering_rule(operation).unpacks for operation in loop.body.operations)
