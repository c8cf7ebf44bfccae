"""A method's loss for one model, with the frozen models that it calls.

They are all built into one graph, so one program runs them and the planner counts them. A frozen
model's variables lie in a scope of its own:

    embedding                    the model that is trained
    frozen_teacher/embedding     the teacher's

The model as the run began has no copy of a variable that the run never changes.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from meshtrain.language.features import Features, TokenIds
from meshtrain.language.graph import Guest, current_graph
from meshtrain.layers.transforms import transforming, transforms_of_the_step
from meshtrain.methods import Method, Rollouts
from meshtrain.models import Batch, Model
from meshtrain.training.model.definition import Definition
from meshtrain.training.model.sources import WeightSources


@dataclasses.dataclass(frozen=True)
class FrozenModel:
    """A model whose weights a run reads and never changes.

    Attributes:
        sources: None if it has the first weights of the model that is trained.
        in_its_config: Puts its own gin bindings in force, for any function that it calls.
        shares: Whether it reads the trained model's variable of this name.
    """

    scope: str
    definition: Definition
    sources: WeightSources | None = None
    in_its_config: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    shares: Callable[[str], bool] = lambda name: False

    def call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Builds one of the model's methods into the open graph."""
        arguments = tuple(map(self._as_its_own, arguments))
        options = {name: self._as_its_own(value) for name, value in options.items()}
        own = (x for x in self.definition.transforms if not x.is_of_the_step)
        with self.in_its_config(), transforming([*transforms_of_the_step(), *own]), self._apart():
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
        block, outer = graph.block, graph.scope
        side_outputs = block.losses, block.summaries, block.assignments
        graph.scope, graph.guest = self.scope, Guest(self.scope, self.definition.dtype, self.shares)
        block.losses, block.summaries, block.assignments = {}, {}, {}
        yield
        graph.scope, graph.guest = outer, None
        block.losses, block.summaries, block.assignments = side_outputs
        for variable in graph.all_variables:
            if variable.name.startswith(self.scope):
                variable.freeze()


class _StandIn:
    """What a method is given for a frozen model. It has that model's attributes and methods."""

    def __init__(self, frozen: FrozenModel) -> None:
        self._frozen = frozen

    @property
    def vocabulary(self) -> TokenIds | None:
        return self._frozen.definition.encoder.token_ids

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._frozen.definition.model, name)
        return functools.partial(self._frozen.call, member) if inspect.ismethod(member) else member


@dataclasses.dataclass(frozen=True)
class TrainingLoss:
    """What a run trains on, and evaluates."""

    method: Method
    model: Model
    frozen: Mapping[str, FrozenModel]

    @functools.cached_property
    def rollouts(self) -> Rollouts | None:
        return self.method.rollouts(self.model)

    @property
    def rows_per_example(self) -> int:
        """The rows of a step that one row of the data becomes."""
        return self.rollouts.decoding.num_samples if self.rollouts else 1

    @property
    def steps_per_batch(self) -> int:
        return self.rollouts.steps_per_batch if self.rollouts else 1

    @property
    def data_features(self) -> Features:
        return self.rollouts.prompt_features if self.rollouts else self.given_features

    @property
    def given_features(self) -> Features:
        """What `prepare` is given."""
        return self.rollouts.features if self.rollouts else self.method.features(self.model)

    @property
    def added_features(self) -> Features:
        return self.method.added_features(self.model)

    @property
    def features(self) -> Features:
        return {**self.given_features, **self.added_features}

    def __call__(self, batch: Batch) -> None:
        self.method.loss(self.model, batch, **{k: _StandIn(x) for k, x in self.frozen.items()})
