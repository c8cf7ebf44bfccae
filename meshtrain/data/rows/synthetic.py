"""Random examples for any model. They need no TensorFlow."""

import dataclasses

import numpy as np

from meshtrain.data.files.formats import Example
from meshtrain.language.features import Feature, Features, TokenFeature, TokenIds
from meshtrain.language.shapes import Shape

SYNTHETIC = "synthetic"


@dataclasses.dataclass(frozen=True)
class SyntheticReader:
    """A `stream.Reader` of random examples, which fill every token feature to its length.

    It has no state, since each chunk is drawn from the generator that `read` is given.
    """

    features: Features
    vocabulary: TokenIds | None
    chunk_size: int

    def read(self, rng: np.random.Generator) -> list[Example]:
        columns = {name: self._draw(feature, rng) for name, feature in self.features.items()}
        return [
            {name: column[index] for name, column in columns.items()}
            for index in range(self.chunk_size)
        ]

    def state(self) -> bytes:
        return b""

    def restore(self, state: bytes) -> None:
        pass

    def _draw(self, feature: Feature | TokenFeature, rng: np.random.Generator) -> np.ndarray:
        """One feature of a chunk, [chunk_size, ...]. Integers with no limit are 0 or 1."""
        if isinstance(feature, TokenFeature):
            if feature.dtype == "float32":
                return rng.random((self.chunk_size, feature.length.size), np.float32)
            limit = feature.id_limit(self.vocabulary)
            return rng.integers(0, limit, (self.chunk_size, feature.length.size), np.int32)
        sizes = (self.chunk_size, *Shape(feature.shape).sizes)
        if feature.limit or not np.issubdtype(feature.dtype, np.floating):
            return rng.integers(0, feature.limit or 2, sizes)
        return rng.random(sizes, np.float32)
