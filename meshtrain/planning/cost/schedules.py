"""Orders in which a block's operations may run. The order decides which buffers coexist."""

import collections
from collections.abc import Callable, Sequence
from typing import Literal

from meshtrain.language.graph import Operation

ScheduleName = Literal["creation", "list"]


def _list_schedule(operations: Sequence[Operation]) -> list[Operation]:
    """Always runs the ready operation that frees the most memory, less what it makes.

    A leaf, which reads nothing from this block, waits until something needs it. A constant is one.
    """
    in_block = set(operations)
    leaves = {op for op in operations if in_block.isdisjoint(x.operation for x in op.inputs)}
    waiting = [op for op in operations if op not in leaves]
    readers_left = collections.Counter(x for op in operations for x in set(op.inputs))
    scheduled: dict[Operation, None] = {}  # An ordered set.

    def is_ready(operation: Operation) -> bool:
        producers = (x.operation for x in operation.inputs)
        return all(op in scheduled or op in leaves or op not in in_block for op in producers)

    def net_bytes_freed(operation: Operation) -> int:
        freed = sum(
            x.bytes
            for x in set(operation.inputs)
            if readers_left[x] == 1 and x.operation in in_block and not x.variable
        )
        return freed - sum(y.bytes for y in operation.outputs)

    while waiting:
        chosen = max(filter(is_ready, waiting), key=net_bytes_freed)
        waiting.remove(chosen)
        for x in chosen.inputs:
            if x.operation in leaves:
                scheduled[x.operation] = None
        scheduled[chosen] = None
        readers_left.subtract(set(chosen.inputs))
    unread_leaves = [op for op in operations if op not in scheduled]
    return [*scheduled, *unread_leaves]


SCHEDULES: dict[str, Callable[[Sequence[Operation]], list[Operation]]] = {
    "creation": list,  # The order in which they were made.
    "list": _list_schedule,
}
