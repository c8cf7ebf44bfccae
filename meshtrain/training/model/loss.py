"""A method's loss for one model, with the frozen models that it calls.

They are all built into one graph, so one program runs them and the planner counts them. A frozen
model's variables lie in a scope of its own:

    embedding                    the model that is trained
    frozen_teacher/embedding     the teacher's
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from meshtrain.language import UserError
from meshtrain.language.errors import suggest
from meshtrain.language.features import Features, row_arrays
from meshtrain.language.graph import current_graph
from meshtrain.layers.transforms import transforming
from meshtrain.methods import HostBatch, Method
from meshtrain.models import Batch, Model
from meshtrain.training.model.definition import Definition
from meshtrain.training.model.sources import WeightSources


@dataclasses.dataclass(frozen=True)
class FrozenModel:
    """A model whose weights a run reads and never changes.

    Attributes:
        sources: None if it has the first weights of the model that is trained.
        in_its_config: Puts its own gin bindings in force, for any function that it calls.
    """

    scope: str
    definition: Definition
    sources: WeightSources | None = None
    in_its_config: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Builds one of the model's methods into the open graph."""
        arguments = tuple(map(self._as_its_own, arguments))
        options = {name: self._as_its_own(value) for name, value in options.items()}
        with self.in_its_config(), transforming(self.definition.transforms), self._apart():
            return method(*arguments, **options)

    def _as_its_own(self, argument: Any) -> Any:
        """Its batch has no dropout, and the size of its own table."""
        if not isinstance(argument, Batch):
            return argument
        return argument.for_inference(self.definition.encoder.token_ids)

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Gives what is built inside its own scope and types, and drops its side outputs."""
        graph = current_graph()
        block, outer = graph.block, (graph.scope, graph.variable_dtype)
        side_outputs = block.losses, block.summaries, block.assignments
        graph.scope, graph.variable_dtype = self.scope, self.definition.dtype
        block.losses, block.summaries, block.assignments = {}, {}, {}
        yield
        graph.scope, graph.variable_dtype = outer
        block.losses, block.summaries, block.assignments = side_outputs
        for variable in graph.all_variables:
            if variable.name.startswith(self.scope):
                variable.freeze()


class _StandIn:
    """What a method is given for a frozen model. It has that model's attributes and methods."""

    def __init__(self, frozen: FrozenModel) -> None:
        self._frozen = frozen

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._frozen.definition.model, name)
        return functools.partial(self._frozen.call, member) if inspect.ismethod(member) else member


@dataclasses.dataclass(frozen=True)
class TrainingLoss:
    """What a run trains on, and evaluates."""

    method: Method
    model: Model
    frozen: Mapping[str, FrozenModel]

    @property
    def data_features(self) -> Features:
        return self.method.features(self.model)

    @property
    def added_features(self) -> Features:
        return self.method.added_features(self.model)

    @property
    def features(self) -> Features:
        return {**self.data_features, **self.added_features}

    def __call__(self, batch: Batch) -> None:
        self.method.loss(self.model, batch, **{k: _StandIn(x) for k, x in self.frozen.items()})

    def prepared(self, batch: HostBatch) -> dict[str, np.ndarray]:
        """What the method makes of a batch on the host, once that is seen to fit the graph."""
        made, name = self.method.prepare(batch), f"{type(self.method).__name__}.prepare"
        if missing := row_arrays(self.added_features).keys() - made.keys():
            raise UserError(f"{name} must return {min(missing)}, which is among its added_features")
        wanted, rows = row_arrays(self.features), len(next(iter(batch.arrays.values())))
        arrays = {}
        for feature, array in made.items():
            if feature not in wanted:
                raise UserError(
                    f"{name} returns {feature}, which is no feature. {suggest(feature, wanted)}"
                )
            shape, dtype = wanted[feature]
            sizes = batch.arrays[feature].shape if feature in batch.arrays else (rows, *shape.sizes)
            if np.shape(array) != sizes:
                raise UserError(f"{name} returns {feature} as {np.shape(array)}, and not {sizes}")
            arrays[feature] = np.asarray(array, dtype)
        return arrays
