"""Files as a `seqio.Task`, which is how `older_runs.py` must read them."""

from collections.abc import Sequence

import numpy as np
import seqio
import tensorflow as tf
from etils import epath

from meshtrain.data.seqio.tfrecords import parse_record, read_tfrecords, records_in


class _Files(seqio.FileDataSource):
    def __init__(self, paths: Sequence[epath.Path], split: str) -> None:
        self._names = list(map(str, paths))
        super().__init__(lambda x: records_in(x, paths[0].suffix == ".gz"), {split: self._names})

    def list_shards(self, split: str) -> list[str]:
        return self._names  # seqio's own would read each as a glob.


def tfrecord_task(paths: Sequence[epath.Path], split: str) -> seqio.Task:
    fields = list(next(read_tfrecords("TRAIN_FILE", paths)))

    def ids_of(record: bytes) -> list[np.ndarray]:
        return [np.array(ids, np.int64) for ids in parse_record(record, "TRAIN_FILE").values()]

    def parse(record: tf.Tensor) -> dict[str, tf.Tensor]:
        lists = tf.numpy_function(ids_of, [record], [tf.int64] * len(fields), stateful=False)
        return {
            x: tf.ensure_shape(y, [None])
            for x, y in zip(fields, tf.nest.flatten(lists), strict=True)
        }

    return seqio.Task("TRAIN_FILE", _Files(paths, split), {}, [lambda dataset: dataset.map(parse)])
