"""All that the loops know of a model."""

import abc
import dataclasses
from collections.abc import Container, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor
from meshtrain.language.errors import UserError, suggest
from meshtrain.language.features import Features, TokenIds, row_arrays
from meshtrain.language.graph import BATCH

Rate = Annotated[float, Field(ge=0, lt=1)]
Depth = Annotated[int, Field(gt=0, le=10_000)]  # Of layers that a Python loop builds one by one.


class Tokens(NamedTuple):
    """A token feature. Each tensor is `[batch, length]`."""

    ids: Tensor
    segments: Tensor  # 1, 2, ... by example; 0 for padding.
    positions: Tensor  # From 0 in each example.

    @property
    def length(self) -> Dimension:
        return self.ids.shape[-1]

    @property
    def real(self) -> Tensor:
        return self.segments > 0


class Batch:
    """A placeholder for each feature, `batch["image"]`, with the batch dimension first."""

    def __init__(
        self, features: Features, size: int, training: bool, vocabulary: TokenIds | None = None
    ) -> None:
        self.dim = Dimension(BATCH, size)
        self.training = training
        self._vocabulary = vocabulary
        self._tensors = {
            name: mt.placeholder(name, [self.dim, *shape], dtype)
            for name, (shape, dtype) in row_arrays(features).items()
        }

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise UserError(f"the batch has no feature {name}. {suggest(name, self._tensors)}")
        return self._tensors[name]

    def tokens(self, name: str) -> Tokens:
        return Tokens(self[name], self[f"{name}_segments"], self[f"{name}_positions"])

    @property
    def vocabulary(self) -> TokenIds:
        if self._vocabulary is None:
            raise UserError("the model asks for a vocabulary, but it reads no TokenFeature")
        return self._vocabulary


class Model(abc.ABC):
    """Says which features it reads, and builds on the open graph.

    Each method builds on a graph of its own; they share variables by name.
    """

    @abc.abstractmethod
    def features(self) -> Features:
        """The features of one training example."""

    @abc.abstractmethod
    def loss(self, batch: Batch) -> None:
        """Calls `add_loss` for each term of the loss, and `summary` for what else to log."""

    def predict(self, batch: Batch) -> Tensor:
        """One prediction for each row."""
        raise UserError(f"{type(self).__name__} has no predict method, so it cannot predict")

    def prompt_features(self) -> Features:
        """The features that `predict` is given."""
        return self.features()

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Further metrics, made from a whole evaluation's `loss` and summaries."""
        return {}

    def score(self, batch: Batch) -> Tensor:
        """The log-likelihood of each row's targets."""
        raise UserError(f"{type(self).__name__} has no score method, so it cannot score")


def adjustable(default: Any = dataclasses.MISSING) -> Any:
    """A dataclass field of a model that may change within a run, as a dropout rate may."""
    return dataclasses.field(default=default, compare=False)


def architecture(
    part: object, saved: Container[str] | None = None, path: str = "model"
) -> dict[str, str]:
    """The settings that give a model's weights their meaning, to tell one model from another.

    A field that was added since the `saved` settings is left out while it has its default.
    """
    children: dict[Any, object] = {}
    if isinstance(part, list | tuple):
        label, children = f"a list of {len(part)}", dict(enumerate(part))
    elif isinstance(part, str | int | float | None):
        label = repr(part).removesuffix(".0")  # 1 and 1.0 are one setting.
    else:
        label = getattr(part, "__name__", type(part).__name__)
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        for field in (field for field in dataclasses.fields(part) if field.compare):
            value = getattr(part, field.name)
            is_new = saved is not None and f"{path}.{field.name}" not in saved
            if not (is_new and architecture(value) == architecture(field.default)):
                children[field.name] = value
    settings = {path: label}
    for name, child in children.items():
        settings |= architecture(child, saved, f"{path}.{name}")
    return settings
