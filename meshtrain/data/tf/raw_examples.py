"""seqio data sources. Importing this module imports TensorFlow."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from meshtrain.data.files.formats import Example

# TensorFlow only reads data. The accelerators' memory is JAX's.
tf.config.set_visible_devices([], "GPU")

_FETCH_SIZE = 64
# With fewer files to a shard than this, one uneven file would skew the sampling.
_MIN_FILES_PER_SHARD = 16


class SequenceSource(seqio.DataSource):
    """Examples that can be read by index. Each epoch is a new permutation of all of them.

    Args:
        splits: For each split, a function that returns its examples. It is called once, if needed.
    """

    def __init__(self, splits: Mapping[str, Callable[[], Sequence[Example]]]) -> None:
        super().__init__(splits, caching_permitted=False, performs_internal_shuffling=True)
        self._examples = functools.cache(lambda split: splits[split]())

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> list[str]:
        return [split]

    def num_input_examples(self, split: str) -> int:
        return len(self._examples(split))

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        *,
        num_epochs: int | None = 1,
        **_: Any,
    ) -> tf.data.Dataset:
        examples, shard = self._examples(split), shard_info or seqio.ShardInfo(0, 1)
        count = len(examples)
        # With fewer examples than shards, the places wrap round so that no shard is empty.
        places = tf.data.Dataset.range(shard.index, max(count, shard.num_shards), shard.num_shards)
        places = places.batch(_FETCH_SIZE).map(lambda batch: batch % count)

        def one_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
            key = tf.stack([tf.constant(seed or 0, tf.int64), epoch])
            shuffle_index = tf.random.experimental.index_shuffle
            return places.map(lambda i: shuffle_index(i, key, count - 1)) if shuffle else places

        epochs = tf.data.Dataset.range(num_epochs) if num_epochs else tf.data.Dataset.counter()
        return epochs.flat_map(one_epoch).map(_fetcher(examples)).unbatch()


def _fetcher(examples: Sequence[Example]) -> Callable[[tf.Tensor], dict[str, tf.Tensor]]:
    first = {name: np.asarray(value) for name, value in examples[0].items()}
    dtypes = [tf.string if v.dtype.kind == "U" else tf.as_dtype(v.dtype) for v in first.values()]

    def fetch(indices: np.ndarray) -> list[np.ndarray]:
        batch = [examples[index] for index in indices.tolist()]
        return [
            np.array([example[name] for example in batch], dtype.as_numpy_dtype)
            for name, dtype in zip(first, dtypes, strict=True)
        ]

    def fetch_tensors(indices: tf.Tensor) -> dict[str, tf.Tensor]:
        columns = tf.numpy_function(fetch, [indices], dtypes, stateful=False)
        return {
            name: tf.ensure_shape(column, [None, *value.shape])
            for (name, value), column in zip(first.items(), tf.nest.flatten(columns), strict=True)
        }

    return fetch_tensors


class EvenlySharded(seqio.DataSource):
    """Another source, sharded by example unless it has files enough to shard evenly by file.

    It is read either once in order, or shuffled and without end.
    """

    def __init__(self, source: seqio.DataSource, shards: int) -> None:
        super().__init__(
            source.splits, None, source.caching_permitted, source.performs_internal_shuffling
        )
        self._source, self._shards = source, shards

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return self._source.supports_arbitrary_sharding

    def list_shards(self, split: str) -> Sequence[str]:
        files = self._source.list_shards(split)
        return files if len(files) >= _MIN_FILES_PER_SHARD * self._shards else [split]

    def get_dataset(self, **arguments: Any) -> tf.data.Dataset:
        if isinstance(self._source, SequenceSource) and arguments["shuffle"]:
            # It counts the epochs itself. seqio's `repeat` would replay the first one's order.
            return self._source.get_dataset(**arguments, num_epochs=None)
        try:
            return self._source.get_dataset(**arguments)
        except ValueError:
            if not isinstance(self._source, seqio.FunctionDataSource):
                raise
            # Its function takes no seed. All shards need one order, so that is the unshuffled one.
            return self._source.get_dataset(**arguments | {"seed": None, "shuffle": False})
