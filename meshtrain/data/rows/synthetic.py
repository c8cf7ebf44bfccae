"""Random examples for any model."""

import dataclasses

import numpy as np

from meshtrain.data.rows.packing import Rows, make_rows
from meshtrain.data.rows.stream import RowSequence
from meshtrain.data.text.documents import Example
from meshtrain.language.features import Feature, Features, TokenFeature, TokenIds
from meshtrain.language.shapes import Shape


@dataclasses.dataclass(frozen=True)
class RandomRows(RowSequence):
    """Each shard of each batch is drawn by a generator of its own."""

    features: Features
    vocabulary: TokenIds | None
    seed: int
    batch_size: int
    shards: int = 1

    def read(self, numbers: np.ndarray) -> Rows:
        return make_rows(self.examples(numbers), self.features, self.vocabulary)

    def examples(self, numbers: np.ndarray) -> list[Example]:
        size = self.batch_size // self.shards
        blocks, places = np.divmod(numbers, size)
        drawn = {}
        for block in set(blocks.tolist()):
            batch, shard = divmod(block, self.shards)
            rng = np.random.default_rng([self.seed, shard, batch])
            examples = random_examples(self.features, self.vocabulary, size, rng)
            drawn[block] = [examples[index] for index in rng.permutation(size)]
        return [drawn[block][place] for block, place in zip(blocks, places, strict=True)]


def random_examples(
    features: Features, vocabulary: TokenIds | None, count: int, rng: np.random.Generator
) -> list[Example]:
    """Examples that fill every token feature to its length. Integers with no limit are 0 or 1."""

    def draw(feature: Feature | TokenFeature) -> np.ndarray:
        if isinstance(feature, TokenFeature):
            if feature.dtype == "float32":
                return rng.random((count, feature.length.size), np.float32)
            limit = feature.id_limit(vocabulary)
            return rng.integers(0, limit, (count, feature.length.size), np.int32)
        sizes = (count, *Shape(feature.shape).sizes)
        if feature.limit or not np.issubdtype(feature.dtype, np.floating):
            return rng.integers(0, feature.limit or 2, sizes)
        return rng.random(sizes, np.float32)

    columns = {name: draw(feature) for name, feature in features.items()}
    return [{name: column[index] for name, column in columns.items()} for index in range(count)]
