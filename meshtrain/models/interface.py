"""The model interface: all that training, evaluation and prediction know of a model."""

import abc
import copy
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
# A count of layers that a Python loop builds one by one, which a huge count would hang.
Depth = Annotated[int, Field(gt=0, le=10_000)]


class Tokens(NamedTuple):
    """The rows of a `TokenFeature`. Each tensor is `[batch, length]`.

    A row that packs two examples:

        ids        7  4  1  9  1  0
        segments   1  1  1  2  2  0
        positions  0  1  2  0  1  0
    """

    ids: Tensor
    segments: Tensor  # 1, 2, ... by example; 0 for padding.
    positions: Tensor  # From 0 in each example.

    @property
    def length(self) -> Dimension:
        """The dimension along a row."""
        return self.ids.shape[-1]

    @property
    def real(self) -> Tensor:
        """True for a token, and False for padding."""
        return self.segments > 0


class Batch:
    """What a model's methods are given: a tensor for each feature, as in `batch["image"]`.

    Each tensor is a placeholder with the batch dimension first. `batch.dim` is that dimension.

    Args:
        features: What `Model.features` returns.
        size: The number of rows.
        training: Whether the graph is for training. A model reads it as `batch.training`.
        vocabulary: The vocabulary's size and special ids, if a feature has tokens.
    """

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
        """The ids, segments and positions of a `TokenFeature`."""
        return Tokens(self[name], self[f"{name}_segments"], self[f"{name}_positions"])

    def with_tokens(self, name: str, tokens: Tokens, in_prefix: Tensor) -> "Batch":
        """The same batch, with these as the rows of a `TokenFeature` that has a prefix."""
        names = [name, *(f"{name}_{x}" for x in ("segments", "positions", "in_prefix"))]
        other = copy.copy(self)
        other._tensors = self._tensors | dict(zip(names, [*tokens, in_prefix], strict=True))
        return other

    def for_inference(self, vocabulary: TokenIds | None) -> "Batch":
        """The same tensors, with no dropout, or for a model with another vocabulary."""
        other = copy.copy(self)
        other.training, other._vocabulary = False, vocabulary
        return other

    @property
    def vocabulary(self) -> TokenIds:
        """The vocabulary's `size`, and its special ids such as `eos`."""
        if self._vocabulary is None:
            raise UserError("the model asks for a vocabulary, but it reads no TokenFeature")
        return self._vocabulary


class Model(abc.ABC):
    """The base class of a model, which names its features and builds its loss.

        class Regression(mt.Model):
            def features(self):
                return {"x": mt.Feature("inputs:8"), "y": mt.Feature()}

            def loss(self, batch):
                guess = mt.layers.dense(batch["x"], [], name="linear")
                mt.add_loss("squared_error", mt.square(guess - batch["y"]))

    `loss`, `predict` and `score` each build on a graph of their own, and share variables by name.
    """

    @abc.abstractmethod
    def features(self) -> Features:
        """The features of one training example."""

    @abc.abstractmethod
    def loss(self, batch: Batch) -> None:
        """Calls `add_loss` for each term of the loss, and `summary` for what else to log."""

    def predict(self, batch: Batch) -> Tensor:
        """One prediction for each row, with `batch` first. `--mode=predict` needs it."""
        raise UserError(f"{type(self).__name__} has no predict method, so it cannot predict")

    def logits(self, batch: Batch) -> Tensor:
        """`[batch, length, vocab]`, or a classifier's `[batch, classes]`. `mt.load` gives them."""
        raise UserError(f"{type(self).__name__} has no logits method")

    def prompt_features(self) -> Features:
        """The features that `predict` is given."""
        return self.features()

    def metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Further metrics, made from a whole evaluation's `loss` and summaries."""
        return {}

    def score(self, batch: Batch) -> Tensor:
        """The log-likelihood of each row's targets, as `[batch]`. `--mode=score` needs it."""
        raise UserError(f"{type(self).__name__} has no score method, so it cannot score")


def adjustable(default: Any = dataclasses.MISSING) -> Any:
    """Declares a field of a model's dataclass that may change when a run is resumed.

        dropout_rate: float = mt.adjustable(0.1)

    A change to any other field is refused, since it could give the saved weights another meaning.
    """
    return dataclasses.field(default=default, compare=False)


def architecture(
    part: object, saved: Container[str] | None = None, path: str = "model"
) -> dict[str, str]:
    """The settings that give a model's weights their meaning, to tell one model from another.

    The result is flat, as in `{"model": "Perceptron", "model.hidden_size": "512", ...}`.

    Args:
        part: The model, or any value within it.
        saved: The paths that a checkpoint recorded. A field that was added since then is left out
            while it has its default, so that older runs still open.
        path: Where `part` is in the model.
    """
    settings = {path: _label(part)}
    for name, child in _children(part, saved, path).items():
        settings |= architecture(child, saved, f"{path}.{name}")
    return settings


def _label(part: object) -> str:
    """A plain value as text, or else the name of the function, the class or the object's type."""
    if isinstance(part, list | tuple):
        return f"a list of {len(part)}"
    if isinstance(part, str | int | float | None):
        return repr(part).removesuffix(".0")  # 1 and 1.0 are one setting.
    return getattr(part, "__name__", type(part).__name__)


def _children(part: object, saved: Container[str] | None, path: str) -> dict[str, object]:
    """The items of a list, or the fields of a dataclass that `architecture` records."""
    if isinstance(part, list | tuple):
        return {str(index): item for index, item in enumerate(part)}
    if not dataclasses.is_dataclass(part) or isinstance(part, type):
        return {}
    children = {}
    for field in dataclasses.fields(part):
        if not field.compare:  # It is adjustable.
            continue
        value = getattr(part, field.name)
        is_new = saved is not None and f"{path}.{field.name}" not in saved
        if is_new and architecture(value) == architecture(field.default):
            continue
        children[field.name] = value
    return children
