"""What a model reads from each example: the terms on which models and data meet."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp

from meshtrain.language.errors import UserError, caller_line
from meshtrain.language.shapes import Dimension, Shape, ShapeLike

NO_TOKEN = -1  # Fills a generated row after its end.


@dataclasses.dataclass(frozen=True)
class Feature:
    """A part of each example that is an array of a fixed shape, such as an image or a label.

    Attributes:
        shape: Its shape in one example, with no batch dimension.
        dtype: The dtype that the model gets. Bytes that are read as floats are pixels, and are
            scaled to lie between 0 and 1.
        limit: If given, its integers must lie in `range(limit)`.
    """

    shape: ShapeLike = ()
    dtype: str = "float32"
    limit: int | None = None

    def __post_init__(self) -> None:
        try:
            Shape(self.shape), jnp.dtype(self.dtype)
        except (TypeError, ValueError) as error:
            raise UserError(
                f'Feature takes named sizes and a dtype, as in mt.Feature("rows:28,cols:28", '
                f'"float32"), not {self.shape!r} and {self.dtype!r} ({caller_line()})'
            ) from error


@dataclasses.dataclass(frozen=True)
class TokenFeature:
    """A part of each example that is a sequence of token ids. Read it with `batch.tokens(name)`.

    A row of the batch holds one example's ids, or several examples' packed end to end.

    Attributes:
        length: The dimension of a row, whose size is the longest sequence length.
        prefix: Another feature of the example, whose ids go before this one's.
        limit: The ids must lie in `range(limit)`. By default it is the size of the vocabulary.
        dtype: "float32" for numbers that are no ids, such as the scores of a row's examples.
        has_pairs: Whether the model reads `<name>_is_second`, which marks a pair's second text.
    """

    length: Dimension
    prefix: str | None = None
    limit: int | None = None
    dtype: str = "int32"
    has_pairs: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.length, Dimension):
            raise UserError(
                f"TokenFeature takes the dimension of a row, not {self.length!r} "
                f'({caller_line()}); write it as mt.Dimension("length", 64)'
            )

    @property
    def holds_words(self) -> bool:
        """Whether its entries are the vocabulary's ids, and not labels or numbers."""
        return self.limit is None and self.dtype == "int32"

    def id_limit(self, vocabulary: "TokenIds | None") -> int:
        """The bound that every id lies below, or 0 if none is known."""
        if self.limit:
            return self.limit
        return vocabulary.size if vocabulary and self.holds_words else 0


Features = Mapping[str, Feature | TokenFeature]


@dataclasses.dataclass(frozen=True)
class TokenIds:
    """What a model needs to know of a vocabulary: its size, and the ids of its special tokens."""

    size: int
    bos: int | None = None
    eos: int | None = None
    mask: int | None = None
    other_stops: tuple[int, ...] = ()  # Ids besides `eos` that end a generated text.

    @property
    def stops(self) -> tuple[int, ...]:
        """The ids that end a generated text."""
        return () if self.eos is None else (self.eos, *self.other_stops)


def token_features(features: Features) -> dict[str, TokenFeature]:
    """The features that are sequences of ids, and not arrays of a fixed shape."""
    return {name: x for name, x in features.items() if isinstance(x, TokenFeature)}


def word_features(features: Features) -> list[str]:
    """The features whose ids are the vocabulary's, prefixes included. A class label is not one."""
    words = {name: x for name, x in token_features(features).items() if x.holds_words}
    return [*words, *(x.prefix for x in words.values() if x.prefix)]


def feature_lengths(features: Features) -> dict[str, int]:
    """The sequence length of each token feature. A prefix has that of the row that it shares."""
    return {
        name: feature.length.size
        for own_name, feature in token_features(features).items()
        for name in filter(None, (own_name, feature.prefix))
    }


def checked_features(features: object, model: str) -> Features:
    """What a model's `features` method returned, unless that is not features by name."""
    if not isinstance(features, Mapping) or not all(
        isinstance(x, Feature | TokenFeature) for x in features.values()
    ):
        raise UserError(
            f"{model}.features must return a dict of mt.Feature and mt.TokenFeature, as in "
            f'{{"image": mt.Feature("rows:28,cols:28")}}, and not {features!r}'
        )
    return features


def row_arrays(features: Features) -> dict[str, tuple[Shape, str]]:
    """The shape and dtype of each array in one row of a batch.

    Beside its ids, a token feature has `_segments` (1, 2, ... by example, 0 for padding),
    `_positions` (from 0 in each example) and, if it has a prefix, `_in_prefix`. That marks every
    token which is only given, such as the user's turns of a conversation.
    """
    arrays = {}
    for name, feature in features.items():
        if isinstance(feature, Feature):
            arrays[name] = Shape(feature.shape), feature.dtype
            continue
        arrays[name] = Shape(feature.length), feature.dtype
        for suffix in ("_segments", "_positions"):
            arrays[name + suffix] = Shape(feature.length), "int32"
        if feature.prefix:
            arrays[f"{name}_in_prefix"] = Shape(feature.length), "bool"
        if feature.has_pairs:
            arrays[f"{name}_is_second"] = Shape(feature.length), "bool"
    return arrays
