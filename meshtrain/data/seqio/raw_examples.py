"""Where a seqio task gets its raw examples, before its preprocessors: `seqio.DataSource`s.

Importing this module imports TensorFlow. Saved positions depend on the stages of these pipelines.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from meshtrain.data.text.documents import Example

_FETCH_SIZE = 64  # Examples fetched in one call from TensorFlow to Python.
# With fewer files to a shard than this, one uneven file would skew the sampling.
_MIN_FILES_PER_SHARD = 16


class IndexedExamples(seqio.DataSource):
    """Examples that can be read by index. Each epoch is a new permutation of all of them.

    Args:
        splits: For each split, a function that returns its examples. It is called once, if needed.
    """

    def __init__(self, splits: Mapping[str, Callable[[], Sequence[Example]]]) -> None:
        super().__init__(splits, caching_permitted=False, performs_internal_shuffling=True)
        self._examples_of = functools.cache(lambda split: splits[split]())

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> list[str]:
        return [split]

    def num_input_examples(self, split: str) -> int:
        return len(self._examples_of(split))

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
        """Shard `i` of `n` takes places `i`, `i + n`, ... of each epoch's permutation."""
        examples = self._examples_of(split)
        count = len(examples)
        shard = shard_info or seqio.ShardInfo(0, 1)
        # With fewer examples than shards, the places wrap round so that no shard is empty.
        places = tf.data.Dataset.range(shard.index, max(count, shard.num_shards), shard.num_shards)
        places = places.batch(_FETCH_SIZE).map(lambda batch: batch % count)

        def indices_of_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
            if not shuffle:
                return places
            # `index_shuffle` computes one entry of a permutation, so none is held or saved.
            key = tf.stack([tf.constant(seed or 0, tf.int64), epoch])
            index_shuffle = tf.random.experimental.index_shuffle
            return places.map(lambda batch: index_shuffle(batch, key, count - 1))

        epochs = tf.data.Dataset.range(num_epochs) if num_epochs else tf.data.Dataset.counter()
        return epochs.flat_map(indices_of_epoch).map(_fetcher(examples)).unbatch()


def _fetcher(examples: Sequence[Example]) -> Callable[[tf.Tensor], dict[str, tf.Tensor]]:
    """A function for `Dataset.map`, from indices [n] to those examples' fields, each [n, ...].

    The first example gives every field's name, shape and dtype.
    """
    first = {name: np.asarray(value) for name, value in examples[0].items()}
    dtypes = [_tf_dtype(value) for value in first.values()]

    def fetch_arrays(indices: np.ndarray) -> list[np.ndarray]:
        batch = [examples[index] for index in indices.tolist()]
        return [
            np.array([example[name] for example in batch], dtype.as_numpy_dtype)
            for name, dtype in zip(first, dtypes, strict=True)
        ]

    def fetch_tensors(indices: tf.Tensor) -> dict[str, tf.Tensor]:
        columns = tf.numpy_function(fetch_arrays, [indices], dtypes, stateful=False)
        return {
            name: tf.ensure_shape(column, [None, *value.shape])
            for (name, value), column in zip(first.items(), tf.nest.flatten(columns), strict=True)
        }

    return fetch_tensors


def _tf_dtype(value: np.ndarray) -> tf.DType:
    is_text = value.dtype.kind == "U"
    return tf.string if is_text else tf.as_dtype(value.dtype)


class EvenlySharded(seqio.DataSource):
    """A task's raw examples, sharded by example unless there are files enough to shard by file.

    It is read either once in order, or shuffled and without end.
    """

    def __init__(self, wrapped: seqio.DataSource, shards: int) -> None:
        super().__init__(
            wrapped.splits,
            caching_permitted=wrapped.caching_permitted,
            performs_internal_shuffling=wrapped.performs_internal_shuffling,
        )
        self._wrapped = wrapped
        self._shards = shards

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return self._wrapped.supports_arbitrary_sharding

    def list_shards(self, split: str) -> Sequence[str]:
        """The files, or one name for them all: seqio shards by example if it sees too few."""
        files = self._wrapped.list_shards(split)
        return files if len(files) >= _MIN_FILES_PER_SHARD * self._shards else [split]

    def get_dataset(self, **arguments: Any) -> tf.data.Dataset:
        if isinstance(self._wrapped, IndexedExamples) and arguments["shuffle"]:
            # It counts the epochs itself. seqio's `repeat` would replay the first one's order.
            return self._wrapped.get_dataset(**arguments, num_epochs=None)
        try:
            return self._wrapped.get_dataset(**arguments)
        except ValueError:
            if not isinstance(self._wrapped, seqio.FunctionDataSource):
                raise
            # Its function takes no seed. All shards need one order, so that is the unshuffled one.
            unshuffled = arguments | {"seed": None, "shuffle": False}
            return self._wrapped.get_dataset(**unshuffled)
