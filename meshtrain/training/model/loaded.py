"""A model on its devices."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

from meshtrain.data.text.encoding import Encoder
from meshtrain.language.graph import Variable
from meshtrain.lowering import Lowering
from meshtrain.training.model.definition import Definition
from meshtrain.training.model.sources import WeightSources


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

    @property
    def variables(self) -> dict[str, Variable]:
        """Its variables, by the names that it has for them alone."""
        variables = {}
        for name in self.names:
            variable = copy.copy(self.lowering.graph.variables[name])
            variable.name = name.removeprefix(self.scope)
            variables[variable.name] = variable
        return variables

    def abstract(self, names: Iterable[str]) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes, types and shardings of some of them."""
        every = self.lowering.abstract_variables
        return {name: every[self.scope + name] for name in names}

    def lower_with(self, lowering: Lowering) -> None:
        """Takes another lowering of the same graph, such as one with other kernels."""
        if lowering is not self.lowering:
            self.lowering = lowering
            self.compiled.clear()
