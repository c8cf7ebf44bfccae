"""How the planner treats each kind of operation. No other part of it tests a kind.

An operation with no rule is one kernel, whose time is that of its memory traffic. A heavy operation
needs no row here: its FLOPs count, and it states the rest itself, in its `Footprint`.
"""

import dataclasses

from meshtrain.language.graph import Operation
from meshtrain.lowering.rules import lowering_rule


@dataclasses.dataclass(frozen=True)
class CostRule:
    """What is special about one kind of operation.

    Args:
        is_given: It computes nothing. Its value comes from the caller or from an enclosing loop.
        reads_variable: It is free, unless the variable must be gathered from its storage layout.
        fuses: XLA can compute it inside the operations that read it.
        rearranges: It moves or slices entries, with no arithmetic. Its gradient needs no values.
        reduces: It sums its input over some dimensions, or takes its greatest or least.
        is_product: Its FLOPs count.
        multiplies_matrices: Its first two inputs go through the matrix unit as they are.
        looks_up: It reads only those rows of its first input that it returns.
        is_random: It differs in each pass of a loop, even though it has no inputs.
    """

    is_given: bool = False
    reads_variable: bool = False
    fuses: bool = False
    rearranges: bool = False
    reduces: bool = False
    is_product: bool = False
    multiplies_matrices: bool = False
    looks_up: bool = False
    is_random: bool = False


_ORDINARY = CostRule()
_HEAVY = CostRule(is_product=True)
_RULES = {
    "parameter": CostRule(is_given=True),
    "placeholder": CostRule(is_given=True),
    "variable": CostRule(is_given=True),
    "read": CostRule(reads_variable=True),
    "constant": CostRule(fuses=True),
    "elementwise": CostRule(fuses=True),
    "random": CostRule(fuses=True, is_random=True),
    "reshape": CostRule(fuses=True, rearranges=True),
    "reduction": CostRule(reduces=True),
    "contraction": CostRule(is_product=True, multiplies_matrices=True),
    "grouped_product": CostRule(is_product=True, multiplies_matrices=True),
    "custom": CostRule(is_product=True),
    "gather": CostRule(looks_up=True),
    "update": CostRule(fuses=True),  # It writes in place.
    "lookup": CostRule(looks_up=True),
}


def cost_rule(operation: Operation) -> CostRule:
    return _RULES.get(operation.kind, _HEAVY if lowering_rule(operation).heavy else _ORDINARY)
