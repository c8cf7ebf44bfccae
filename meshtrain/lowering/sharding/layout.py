"""Layout rules: which mesh axes split which dimensions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Iterator, Mapping

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Tensor, Variable
from meshtrain.language.shapes import Pairs, Shape, parse_pairs

Axes = tuple[str, ...]
Split = Mapping[str, Axes]  # For each dimension of a tensor, in order, the axes that split it.


class LayoutRules(Mapping[str, Axes]):
    """Maps the name of a dimension to the mesh axes that split it, in every tensor that has it.

    A dimension with no rule is whole on every device.

        rules = mt.LayoutRules("batch:data+fsdp,heads:model")
        rules["batch"]  # ("data", "fsdp")

    Args:
        rules: A string as above, in which `+` joins axes. A mapping or a list of pairs works too:
            `{"batch": ["data", "fsdp"], "heads": "model"}`.
    """

    def __init__(self, rules: Pairs = "") -> None:
        self._axes: dict[str, Axes] = {}
        for name, value in parse_pairs(rules, "batch:data,heads:model"):
            axes = tuple(value) if isinstance(value, tuple | list) else tuple(str(value).split("+"))
            has_other_rule = name in self._axes and self._axes[name] != axes
            repeats_an_axis = len(set(axes)) < len(axes)
            if has_other_rule or repeats_an_axis:
                raise UserError(
                    f"layout {rules!r} splits {name} twice; "
                    f"to span two axes, write one rule such as {name}:data+fsdp"
                )
            self._axes[name] = axes

    def restricted(self, dimensions: Container[str], mesh_shape: Shape) -> LayoutRules:
        """The rules for these dimensions alone, without the axes that the mesh lacks."""
        kept = {}
        for name, axes in self.items():
            present = [axis for axis in axes if axis in mesh_shape]
            if name in dimensions and present:
                kept[name] = present
        return LayoutRules(kept)

    def rule(self, name: str) -> str:
        """One dimension's rule as text, such as `batch:data+fsdp`."""
        return f"{name}:{'+'.join(self[name])}"

    def __getitem__(self, name: str) -> Axes:
        return self._axes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._axes)

    def __len__(self) -> int:
        return len(self._axes)

    def __hash__(self) -> int:
        return hash(frozenset(self._axes.items()))

    def __str__(self) -> str:
        return ",".join(map(self.rule, self))

    def __repr__(self) -> str:
        return f"LayoutRules({str(self)!r})"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How every tensor lies on a mesh of a given shape. It needs no devices.

    `storage_rules` split variables further while they are at rest. That is FSDP: a weight is
    all-gathered for its use. With the rule `d_ff:model` and the storage rule `d_model:data`, a
    kernel `[d_model, d_ff]` has these splits:

        split           {"d_model": (),        "d_ff": ("model",)}
        storage_split   {"d_model": ("data",), "d_ff": ("model",)}
    """

    mesh_shape: Shape
    rules: LayoutRules
    storage_rules: LayoutRules

    def split(self, shape: Shape) -> dict[str, Axes]:
        """The axes, larger than 1, that split each dimension while it is computed with."""
        return {name: self._effective(self.rules.get(name, ())) for name in shape.names}

    def storage_split(self, variable: Variable) -> dict[str, Axes]:
        """The split at rest. A storage rule skips a variable that already uses the rule's axis.

        It also skips the layers' norms and biases, whose collectives would be all latency.
        """
        split = self.split(variable.shape)
        for name, axes in self.storage_rules.items() if not variable.is_stack_of_vectors else ():
            if name in split:
                used = {axis for axes_in_use in split.values() for axis in axes_in_use}
                split[name] += tuple(axis for axis in self._effective(axes) if axis not in used)
        return split

    def tensor_split(self, x: Tensor) -> dict[str, Axes]:
        """`storage_split` for a stored variable or one layer of it, and otherwise `split`."""
        split = self.storage_split(x.variable) if x.variable else self.split(x.shape)
        return {name: split[name] for name in x.shape.names}

    def ways(self, axes: Axes) -> int:
        """The number of parts into which these axes cut a dimension."""
        return math.prod(self.mesh_shape[axis].size for axis in axes)

    def ways_of(self, dimension: str) -> int:
        """The number of parts into which the rules cut this dimension."""
        return self.ways(self._effective(self.rules.get(dimension, ())))

    def _effective(self, axes: Axes) -> Axes:
        """Those of the axes that split anything: the mesh has them, with more than one device."""
        mesh_shape = self.mesh_shape
        return tuple(axis for axis in axes if axis in mesh_shape and mesh_shape[axis].size > 1)
