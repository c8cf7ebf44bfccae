"""Layout rules: which mesh axes split which dimensions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Iterator, Mapping

from meshtrain.language.errors import UserError
from meshtrain.language.shapes import Pairs, Shape, parse_pairs
from meshtrain.language.tensor import Tensor
from meshtrain.language.variables import Variable

Axes = tuple[str, ...]
Split = Mapping[str, Axes]  # For each dimension of a tensor, in order, the axes that split it.


class LayoutRules(Mapping[str, Axes]):
    """`LayoutRules("batch:data+fsdp,heads:model")` maps a dimension's name to its mesh axes."""

    def __init__(self, rules: Pairs = "") -> None:
        self._axes: dict[str, Axes] = {}
        for name, given in parse_pairs(rules, "batch:data,heads:model"):
            axes = tuple(given if isinstance(given, tuple | list) else str(given).split("+"))
            if self._axes.setdefault(name, axes) != axes or len(set(axes)) < len(axes):
                raise UserError(
                    f"layout {rules!r} splits {name} twice; "
                    f"to span two axes, write one rule such as {name}:data+fsdp"
                )

    def restricted(self, dimensions: Container[str], mesh_shape: Shape) -> LayoutRules:
        """The rules without the dimensions and axes that are absent."""
        kept = {
            name: [axis for axis in axes if axis in mesh_shape]
            for name, axes in self.items()
            if name in dimensions
        }
        return LayoutRules({name: axes for name, axes in kept.items() if axes})

    def rule(self, name: str) -> str:
        return f"{name}:{'+'.join(self[name])}"

    def __getitem__(self, name: str) -> Axes:
        return self._axes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._axes)

    def __len__(self) -> int:
        return len(self._axes)

    def __str__(self) -> str:
        return ",".join(map(self.rule, self))

    def __repr__(self) -> str:
        return f"LayoutRules({str(self)!r})"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How every tensor lies on a mesh of a given shape. It needs no devices."""

    mesh_shape: Shape
    rules: LayoutRules
    storage_rules: LayoutRules

    def split(self, shape: Shape) -> dict[str, Axes]:
        """The axes, larger than 1, that split each dimension while it is computed with."""
        return {name: self._real(self.rules.get(name, ())) for name in shape.names}

    def storage_split(self, variable: Variable) -> dict[str, Axes]:
        """The split at rest. A storage rule passes over a variable that already uses its axis."""
        split = self.split(variable.shape)
        for name, axes in self.storage_rules.items():
            if name in split:
                used = {axis for taken in split.values() for axis in taken}
                split[name] += tuple(axis for axis in self._real(axes) if axis not in used)
        return split

    def tensor_split(self, x: Tensor) -> dict[str, Axes]:
        split = self.storage_split(x.variable) if x.variable else self.split(x.shape)
        return {name: split[name] for name in x.shape.names}

    def ways(self, axes: Axes) -> int:
        """The number of parts into which these axes cut a dimension."""
        return math.prod(self.mesh_shape[axis].size for axis in axes)

    def ways_of(self, dimension: str) -> int:
        return self.ways(self._real(self.rules.get(dimension, ())))

    def _real(self, axes: Axes) -> Axes:
        return tuple(axis for axis in axes if axis in self.mesh_shape and self.ways((axis,)) > 1)
