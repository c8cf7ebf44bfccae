"""TFRecord files of ids: `tf.train.Example`s with `text`, or with `targets` and any `inputs`."""

from collections.abc import Iterator, Sequence

import tensorflow as tf
from etils import epath
from google.protobuf.message import DecodeError

from meshtrain.data.findings import Finding, note
from meshtrain.data.seqio.errors import without_node_name
from meshtrain.data.text.documents import Example
from meshtrain.language.errors import UserError, abridge

_MAX_ID = tf.int32.max
_FRAME_BYTES = 16  # On disk a record has its length and two checksums around it.


def read_tfrecords(setting: str, paths: Sequence[epath.Path]) -> Iterator[Example]:
    """Each record's lists of ids. All must have the same fields."""
    first_place, fields = "", None
    for path in paths:
        for place, example in _records(path):
            if fields is None:
                first_place, fields = place, list(example)
            if list(example) != fields:
                raise UserError(
                    f"{place} has {list(example)}, but {first_place} has {fields}. "
                    "All the records must be of one kind."
                )
            yield example
    if fields is None:
        raise UserError(f"{setting} holds no records: {abridge(list(map(str, paths)), 3)}")


def records_in(path: str | tf.Tensor, is_gzipped: bool) -> tf.data.Dataset:
    return tf.data.TFRecordDataset(path, "GZIP" if is_gzipped else "", buffer_size=2**20)


def _records(path: epath.Path) -> Iterator[tuple[str, Example]]:
    """Each record's place, and its lists of ids."""
    number, size, is_gzipped = 0, 0, path.suffix == ".gz"
    try:
        for number, record in enumerate(records_in(str(path), is_gzipped).as_numpy_iterator(), 1):
            place, size = f"{path}, record {number}", size + len(record) + _FRAME_BYTES
            yield place, parse_record(record, place)
        if not is_gzipped and size != path.stat().length:  # TensorFlow does not always notice.
            raise tf.errors.DataLossError(None, None, "")
    except tf.errors.DataLossError as error:
        if number:
            fault = f"is cut short or damaged after record {number}. Copy or write it again."
        else:
            fault = (
                "does not start with a whole record. It is cut short, or it is no TFRecord file, "
                "or it is gzipped and its name does not end in .gz, or the reverse."
            )
        raise UserError(f"{path} {fault}") from error
    except tf.errors.OpError as error:
        raise UserError(f"cannot read {path}: {without_node_name(error.message)}") from error
    if not number:
        note({Finding.NO_ROWS: str(path)})


def parse_record(record: bytes, place: str) -> Example:
    """A serialised record's lists of ids, by name. A record that is of no use is refused."""
    try:
        features = tf.train.Example.FromString(record).features.feature
    except DecodeError as error:
        raise UserError(f"{place}: this is not a tf.train.Example ({error})") from error
    lists = {name for name in features if features[name].HasField("int64_list")}
    fields = [x for x in ("inputs", "targets") if x in lists] if "targets" in lists else ["text"]
    if not lists.issuperset(fields):
        present = [f"{name} ({features[name].WhichOneof('kind')})" for name in sorted(features)]
        raise UserError(
            f"{place}: a record must be a tf.train.Example with ids in an int64 list named "
            f"targets or text, and this one has {abridge(present) or 'no features'}"
        )
    example = {field: list(features[field].int64_list.value) for field in fields}
    for field, ids in example.items():
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token <= _MAX_ID:
                raise UserError(f"{place}: {field} holds {token}, which is no token's id")
    return example
