"""TFRecord files of ids, which are read where they lie. Importing this imports TensorFlow."""

import glob
from collections.abc import Sequence

import seqio
import tensorflow as tf
from etils import epath

from meshtrain.data.seqio_tasks import reading
from meshtrain.language.errors import UserError

_FIELDS = ("text", "inputs", "targets")
_READ_BYTES = 2**20


def token_task(name: str, paths: Sequence[epath.Path], split: str) -> seqio.Task:
    """Each record is a `tf.train.Example` of int64 lists: `text`, or `targets` and any `inputs`."""
    compression = "GZIP" if paths[0].suffix == ".gz" else ""

    def records(path: tf.Tensor | str) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(path, compression, _READ_BYTES)

    with reading(str(paths[0])):
        first = next(records(str(paths[0])).as_numpy_iterator(), b"")
    found = tf.train.Example.FromString(first).features.feature
    fields = [field for field in _FIELDS if field in found and found[field].HasField("int64_list")]
    if not {"text", "targets"} & set(fields):
        raise UserError(
            f"{paths[0]}: a record needs ids in an int64 list named targets or text, and the "
            f"first has {sorted(found) or 'nothing'}"
        )
    ids = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)

    def parsed(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(lambda x: tf.io.parse_single_example(x, dict.fromkeys(fields, ids)))

    # Parsed after it is sharded, so that no shard parses another's records.
    source = seqio.FileDataSource(records, {split: [glob.escape(str(path)) for path in paths]})
    return seqio.Task(name, source, output_features={}, preprocessors=[parsed])
