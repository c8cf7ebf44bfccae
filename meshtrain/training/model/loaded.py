"""A model on its devices."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

from meshtrain.data.text.encoding import Encoder
from meshtrain.language import Dimension, Graph, UserError
from meshtrain.language.graph import Variable
from meshtrain.language.packing import SCALES_SUFFIX, Packing
from meshtrain.language.shapes import round_up
from meshtrain.lowering import Lowering
from meshtrain.training.model.definition import Definition
from meshtrain.training.model.sources import WeightSources

_LENGTH_MULTIPLE = 8


@dataclasses.dataclass
class LoadedModel:
    """A model, its vocabulary, its layout and its weights' source. Inference takes only this.

    A run has one that it trains, and one for each frozen model. They share the lowering of the
    training step. The weights are arguments, as anywhere in JAX. `weights.py` reads them.

    Attributes:
        names: Those of its variables in the lowering's graph.
        scope: What those names have before the model's own.
        batch_size: The most rows for one call of inference.
        compiled: The functions that inference has made of it so far.
    """

    definition: Definition
    lowering: Lowering
    sources: WeightSources
    names: list[str]
    scope: str
    seed: int
    batch_size: int
    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def encoder(self) -> Encoder:
        return self.definition.encoder

    @functools.cached_property
    def held(self) -> dict[str, Variable]:
        """What its arrays are, by the names that it has for them alone."""
        variables = (self.lowering.graph.variables[name] for name in self.names)
        return {x.name: x for x in map(self._as_its_own, variables)}

    @functools.cached_property
    def variables(self) -> dict[str, Variable]:
        """The same, with each packed kernel as a source has it. Two arrays hold such a one."""
        scales = {name + SCALES_SUFFIX for name in self.packings}
        return {
            name: self._as_its_own(x.unpacked) if x.unpacked else x
            for name, x in self.held.items()
            if name not in scales
        }

    @property
    def packings(self) -> dict[str, Packing]:
        return {name: x.packing for name, x in self.held.items() if x.packing}

    @property
    def packed_dtypes(self) -> dict[str, str]:
        return {name: packing.dtype for name, packing in self.packings.items()}

    def abstract(self, names: Iterable[str]) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes, types and shardings of some of its variables."""
        return {name: self._abstract(self.variables[name]) for name in names}

    def abstract_arrays(self, names: Iterable[str]) -> dict[str, jax.ShapeDtypeStruct]:
        """The same for the arrays that hold those variables."""
        parts = (
            x
            for name in names
            for x in [name, name + SCALES_SUFFIX][: 1 + bool(self.held[name].packing)]
        )
        return {name: self._abstract(self.held[name]) for name in parts}

    def _abstract(self, variable: Variable) -> jax.ShapeDtypeStruct:
        sharding = self.lowering.sharding(self.held[variable.name].value)
        return jax.ShapeDtypeStruct(variable.shape.sizes, variable.dtype.slice, sharding=sharding)

    def _as_its_own(self, variable: Variable) -> Variable:
        variable = copy.copy(variable)
        variable.name = variable.name.removeprefix(self.scope)
        return variable

    @property
    def row_multiple(self) -> int:
        """What a batch's size must be a multiple of, so that every mesh can split it."""
        names, parts = self.lowering.graph.row_dimensions, self.lowering.parts
        return math.lcm(*(part.layout.ways_of(name) for part in parts for name in names))

    def shortest_length(self, length: Dimension, tokens: int) -> int:
        """The least size, up to `length`'s, that holds so many tokens and suits the layout."""
        layouts = [part.layout for part in self.lowering.parts]
        splits = [layout.ways_of(name) for layout in layouts for name in layout.rules]
        # Models derive other dimensions from a length, and a rule may split any of them.
        ways = math.lcm(*(split for split in splits if length.size % split == 0))
        multiple = math.lcm(_LENGTH_MULTIPLE, self.lowering.length_multiple * ways)
        return min(length.size, round_up(max(tokens, 1), multiple))

    def lowered(self, graph: Graph) -> Lowering:
        """Another graph of the model, under its layout. One with a new variable is refused."""
        known = self.lowering.graph.variables | self.held
        for variable in graph.all_variables:
            if variable.name not in known or known[variable.name].shape != variable.shape:
                raise UserError(
                    f"the model uses the variable {variable.name} {variable.shape} "
                    f"({variable.value.operation.source}), which its training graph does not have"
                )
        return self.lowering.with_graph(graph)

    def compiled_once(self, key: Hashable, compile: Callable[[], Any]) -> Any:
        if key not in self.compiled:
            self.compiled[key] = compile()
        return self.compiled[key]

    def lower_with(self, lowering: Lowering) -> None:
        """Takes another lowering of the same graph, such as one with other kernels."""
        if lowering is not self.lowering:
            self.lowering = lowering
            self.compiled.clear()
