"""Which kernels each layout of a search would get, from the lowering's own tables.

A kernel may do an operation under one layout and not under another. cuDNN, for one, takes no causal
mask once the queries are split. A choice depends only on how many ways each of the operation's
dimensions is split, so a search of thousands of layouts asks the tables a few hundred times.
"""

import collections
import functools

from meshtrain.language import Shape, UserError
from meshtrain.language.graph import Graph
from meshtrain.lowering.kernels.heavy import Target
from meshtrain.lowering.rules import heavy_operation, lowering_rule
from meshtrain.lowering.sharding.layout import Layout, LayoutRules
from meshtrain.planning.cost.layout_arrays import Splits
from meshtrain.planning.cost.parts import Extent


class KernelChooser:
    """Sorts layouts by their attention kernels. No other kernel depends on the layout."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._target = target
        self._operations = [op for op in graph.operations if lowering_rule(op).attends]
        names = (name for op in self._operations for x in op.inputs for name in x.shape.names)
        self._dimensions = list(dict.fromkeys(names))
        self._targets: dict[tuple[str, ...], Target] = {}  # The first to have each set of kernels.
        self._target_for = functools.cache(self._choose)

    def groups(self, splits: Splits) -> dict[Target, list[int]]:
        """The layouts' indices, under one target for all those that have the same kernels.

        A layout that the user's named kernel cannot do is left out. If it has done none so
        far, that is an error.
        """
        ways = splits.ways([Extent(frozenset([name])) for name in self._dimensions])
        targets = [self._target_for(tuple(of_layout)) for of_layout in ways.astype(int).tolist()]
        groups = collections.defaultdict(list)
        for index, target in enumerate(targets):
            if isinstance(target, Target):
                groups[target].append(index)
        if not self._targets and isinstance(targets[0], UserError):
            raise targets[0]
        return groups

    def _choose(self, ways: tuple[int, ...]) -> Target | UserError:
        # Each dimension gets a mesh axis of its own name.
        mesh_shape = Shape(zip(self._dimensions, ways, strict=True))
        rules = LayoutRules({name: name for name in self._dimensions})
        target = self._target._replace(layout=Layout(mesh_shape, rules, LayoutRules()))
        try:
            heavies = [heavy_operation(operation, target) for operation in self._operations]
        except UserError as error:
            return error
        names = tuple(x.choice.kernel.name for x in heavies if x and x.choice)
        return self._targets.setdefault(names, target)
