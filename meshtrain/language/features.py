"""What a model reads from each example: the terms on which models and data meet."""

import dataclasses
from collections.abc import Mapping

from meshtrain.language.shapes import Dimension, Shape, ShapeLike

NO_TOKEN = -1  # Fills a generated row after its end.


@dataclasses.dataclass(frozen=True)
class Feature:
    """An array of one shape in every example.

    Integers lie in `range(limit)`, if that is given. Bytes that are read as floats are pixels,
    and are scaled to lie between 0 and 1.
    """

    shape: ShapeLike = ()
    dtype: str = "float32"
    limit: int | None = None


@dataclasses.dataclass(frozen=True)
class TokenFeature:
    """Ids of any number up to `length`. A row holds one example's, or several packed end to end.

    Args:
        prefix: Another feature of the example, whose ids go before this one's.
        limit: The ids lie in `range(limit)`; by default, the vocabulary.
    """

    length: Dimension
    prefix: str | None = None
    limit: int | None = None

    def id_limit(self, vocabulary: "TokenIds | None") -> int:
        return self.limit or (vocabulary.size if vocabulary else 0)


Features = Mapping[str, Feature | TokenFeature]


@dataclasses.dataclass(frozen=True)
class TokenIds:
    """What a model needs to know of a vocabulary."""

    size: int
    bos: int | None = None
    eos: int | None = None
    mask: int | None = None
    other_stops: tuple[int, ...] = ()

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
