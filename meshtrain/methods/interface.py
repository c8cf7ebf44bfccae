"""The method interface: how a model is trained, apart from what the model is."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from meshtrain.language.features import Features
from meshtrain.models import Batch, Model


@dataclasses.dataclass(frozen=True)
class HostBatch:
    """What `Method.prepare` is given. `batch[name]` is a feature of every row, in NumPy.

    Attributes:
        step: The number of steps taken.
        model, variables: The `LoadedModel` that is being trained, and its weights at that step.
    """

    arrays: Mapping[str, Any]
    step: int
    model: Any
    variables: Mapping[str, jax.Array]

    def __getitem__(self, name: str) -> np.ndarray:
        """Only what is asked for is fetched from the devices."""
        array = self.arrays[name]
        if isinstance(array, np.ndarray) or array.is_fully_addressable:
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)


class Method(abc.ABC):
    """The base class of a way to train, for `METHOD`. The model stays as it is, and so exports.

    class MatchTheTeacher(mt.Method):
        def frozen_models(self):
            return {"teacher": "runs/large"}

        def loss(self, model, batch, teacher):
            mt.add_loss("squared_error", mt.square(model.logits(batch) - teacher.logits(batch)))
    """

    def features(self, model: Model) -> Features:
        """What the data must give for each example."""
        return model.features()

    def frozen_models(self) -> Mapping[str, str | None]:
        """The other models that `loss` is given, by its arguments' names.

        Each is a run, a folder or a hub name; or None for the model as the run began.
        """
        return {}

    def added_features(self, model: Model) -> Features:
        """What `prepare` adds to the data's features."""
        return {}

    def prepare(self, batch: HostBatch) -> Mapping[str, np.ndarray]:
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
