"""The method interface: how a model is trained, apart from what the model is."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from meshtrain.data import Data
from meshtrain.language import Tensor
from meshtrain.language.features import Features
from meshtrain.methods.rollouts import Completion, Rollouts
from meshtrain.models import Batch, Model


class HostBatch(Protocol):
    """What `Method.prepare` is given.

    Attributes:
        step: The number of steps taken.
        is_logged: Whether the next step gets a row in the log.
        completions: The samples, if the method has `rollouts`. A prompt's are adjacent.
    """

    step: int
    is_logged: bool
    completions: Sequence[Completion]

    def __getitem__(self, name: str) -> np.ndarray:
        """A feature of every row."""

    def by_token(self, values: np.ndarray) -> np.ndarray:
        """From `[completions, ...]` to `[batch, length, ...]`: each token gets its sample's."""

    def evaluate(self, name: str, function: Callable[[Batch], Tensor]) -> np.ndarray:
        """A function of the batch under the present weights. It is compiled once, as `name`."""

    def on_first_host(self, function: Callable[[], Any]) -> Any:
        """Calls the function on one host. All get its JSON value, or its `UserError`."""


class Method(abc.ABC):
    """The base class of a way to train, for `METHOD`. The model stays as it is, and so exports.

    class MatchTheTeacher(mt.Method):
        def frozen_models(self):
            return {"teacher": "runs/large"}

        def loss(self, model, batch, teacher):
            mt.add_loss("squared_error", mt.square(model.logits(batch) - teacher.logits(batch)))
    """

    # With a rate, it is the default for a constant `LEARNING_RATE`. LoRA takes ten times as much.
    learning_rate: ClassVar[float | None] = None

    def data(self, data: Data) -> Data:
        """The data settings to train and evaluate with, such as another reader of the files."""
        return data

    def features(self, model: Model) -> Features:
        """What the data must give for each example."""
        return model.features()

    def frozen_models(self) -> Mapping[str, str | None]:
        """The other models that `loss` is given, by its arguments' names.

        Each is a run, a folder or a hub name; or None for the model as the run began.
        """
        return {}

    def rollouts(self, model: Model) -> Rollouts | None:
        """If it trains on the model's own samples, how they are drawn. The data is then prompts."""
        return None

    def added_features(self, model: Model) -> Features:
        """What `prepare` adds to the batch."""
        return {}

    def prepare(self, model: Model, batch: HostBatch) -> Mapping[str, np.ndarray]:
        """Arrays to add to a batch or to replace in it, made on the host just before its step.

        Every host calls this, and must return the same. So must a resumed run.
        """
        return {}

    @abc.abstractmethod
    def loss(self, model: Model, batch: Batch, **frozen: Any) -> None:
        """Calls `add_loss` for each term of the loss, and `summary` for what else to log."""

    def metrics(self, model: Model, means: Mapping[str, float]) -> dict[str, float]:
        """Further metrics, made from a whole evaluation's `loss` and summaries."""
        return {}


class OwnLoss(Method):
    """The default: a model's own `loss`."""

    def loss(self, model: Model, batch: Batch, **frozen: Any) -> None:
        model.loss(batch)

    def metrics(self, model: Model, means: Mapping[str, float]) -> dict[str, float]:
        return model.metrics(means)
