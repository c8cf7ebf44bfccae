"""A model with all that decides its graphs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from meshtrain.data.text.encoding import Encoder
from meshtrain.language import Graph, VariableDType
from meshtrain.language.features import Features
from meshtrain.language.packing import SCALES_SUFFIX
from meshtrain.layers.transforms import Transform, transforming
from meshtrain.models import Batch, Model


@dataclasses.dataclass(frozen=True)
class Definition:
    """It has no devices and no weights, so the planner can use it too.

    Attributes:
        encoder: Has the model's vocabulary, and turns documents into its examples.
    """

    model: Model
    encoder: Encoder
    dtype: VariableDType
    transforms: Sequence[Transform] = ()

    def build(
        self, function: Callable[[Batch], Any], features: Features, size: int, training: bool
    ) -> tuple[Graph, Any]:
        """A new graph on which `function` has built, and what it returned."""
        token_ids = self.encoder.token_ids if training else self.encoder.token_ids_for_inference
        transforms = [x for x in self.transforms if training or not x.is_of_the_step]
        with Graph(self.dtype) as graph, transforming(transforms):
            outputs = function(Batch(features, size, training, token_ids))
        for variable in graph.trainable_variables:
            if self.freezes(variable.name):
                variable.freeze()
        return graph, outputs

    def freezes(self, name: str) -> bool:
        name = name.removesuffix(SCALES_SUFFIX) if name.endswith("kernel" + SCALES_SUFFIX) else name
        return any(transform.freezes(name) for transform in self.transforms)

    def is_added(self, name: str) -> bool:
        """Whether a variable is a transform's, and not the model's own."""
        return any(transform.adds(name) for transform in self.transforms)

    def with_first(self, *transforms: Transform) -> "Definition":
        """With these inside its own transforms."""
        return dataclasses.replace(self, transforms=[*transforms, *self.transforms])

    def with_dtype(self, dtype: VariableDType) -> "Definition":
        return dataclasses.replace(self, dtype=dtype)

    def computing_in(self, activation: Any) -> "Definition":
        return self.with_dtype(VariableDType(self.dtype.master, self.dtype.slice, activation))
