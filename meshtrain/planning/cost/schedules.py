"""Orders in which a block's operations may run."""

import collections
from collections.abc import Callable, Sequence
from typing import Literal

from meshtrain.language.graph import Operation

ScheduleName = Literal["creation", "list"]


def _freeing_first(operations: Sequence[Operation]) -> list[Operation]:
    """Of the operations that are ready, always the one that frees the most, less what it makes.

    One with no inputs, such as a constant, waits until something needs it.
    """
    members = set(operations)
    sources = {op for op in operations if members.isdisjoint(x.operation for x in op.inputs)}
    uses = collections.Counter(x for operation in operations for x in set(operation.inputs))
    waiting = [operation for operation in operations if operation not in sources]
    order: dict[Operation, None] = {}

    def is_ready(operation: Operation) -> bool:
        makers = (x.operation for x in operation.inputs)
        return all(op in order or op in sources or op not in members for op in makers)

    def gain(operation: Operation) -> int:
        last_uses = [x for x in set(operation.inputs) if uses[x] == 1 and x.operation in members]
        freed = sum(x.bytes for x in last_uses if not x.variable)
        return freed - sum(x.bytes for x in operation.outputs)

    while waiting:
        chosen = max(filter(is_ready, waiting), key=gain)
        waiting.remove(chosen)
        order |= dict.fromkeys([x.operation for x in chosen.inputs if x.operation in sources])
        order[chosen] = None
        uses.subtract(set(chosen.inputs))
    return list(order | dict.fromkeys(operations))


SCHEDULES: dict[str, Callable[[Sequence[Operation]], list[Operation]]] = {
    "creation": list,
    "list": _freeing_first,
}
