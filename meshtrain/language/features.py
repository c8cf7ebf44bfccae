"""What a model reads from each example: the terms on which models and data meet."""

import dataclasses
from collections.abc import Mapping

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


@dataclasses.dataclass(frozen=True)
class TokenFeature:
    """A part of each example that is a sequence of token ids. Read it with `batch.tokens(name)`.

    A row of the batch holds one example's ids, or several examples' packed end to end.

    Attributes:
        length: The dimension of a row, whose size is the longest sequence length.
        prefix: Another feature of the example, whose ids go before this one's.
        limit: The ids must lie in `range(limit)`. By default it is the size of the vocabulary.
    """

    length: Dimension
    prefix: str | None = None
    limit: int | None = None

    def id_limit(self, vocabulary: "TokenIds | None") -> int:
        """The bound that every id lies below, or 0 if none is known."""
        if self.limit:
            return self.limit
        return vocabulary.size if vocabulary else 0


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


def row_arrays(features: Features) -> dict[str, tuple[Shape, str]]:
    """The shape and dtype of each array in one row of a batch.

    Beside its ids, a token feature has `_segments` (1, 2, ... by example, 0 for padding),
    `_positions` (from 0 in each example) and, if it has a prefix, `_in_prefix`.
    """
    arrays = {}
    for name, feature in features.items():
        if isinstance(feature, Feature):
            arrays[name] = Shape(feature.shape), feature.dtype
            continue
        for suffix in ("", "_segments", "_positions"):
            arrays[name + suffix] = Shape(feature.length), "int32"
        if feature.prefix:
            arrays[f"{name}_in_prefix"] = Shape(feature.length), "bool"
    return arrays
