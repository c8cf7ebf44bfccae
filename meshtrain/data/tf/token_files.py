"""TFRecord files of ids, which are read where they lie. Importing this imports TensorFlow."""

import functools
import itertools
import logging
import time
from collections.abc import Iterator, Sequence

import numpy as np
import seqio
import tensorflow as tf
from etils import epath
from google.protobuf.message import DecodeError

from meshtrain.data.files.lines import open_bytes
from meshtrain.language.errors import UserError, abridge

_FIELDS = ("text", "inputs", "targets")
_MAX_ID = tf.int32.max
_READ_BYTES = 2**20
_FRAME_BYTES = 16  # Around a record: its length in 8 bytes, and two checksums.
_FILES_CHECKED_FIRST = 64  # A corpus may have thousands, each a request to a bucket.
_SEARCH_SECONDS = 30  # For the place of a fault, in files that may take hours to read.

logger = logging.getLogger(__name__)


def token_task(name: str, paths: Sequence[epath.Path], split: str) -> seqio.Task:
    """Each record is a `tf.train.Example` of int64 lists: `text`, or `targets` and any `inputs`."""
    source = _TokenFiles(name, paths, split)

    def parsed(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(lambda record: _parse(record, source.fields))

    # Parsed after it is sharded, so that no shard parses another's records.
    return seqio.Task(name, source, output_features={}, preprocessors=[parsed])


def _parse(record: tf.Tensor, fields: Sequence[str]) -> dict[str, tf.Tensor]:
    """The ids of a record. It fails unless the record has these fields, and ids that fit int32."""
    feature = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    example = tf.io.parse_single_example(record, dict.fromkeys(fields, feature))
    ids = tf.concat(list(example.values()), 0)
    is_sound = tf.reduce_all((ids >= 0) & (ids <= _MAX_ID))
    for field in fields:
        # The parser gives no ids both for an empty list and for one that is missing.
        is_sound &= tf.cond(
            tf.size(example[field]) > 0, lambda: True, functools.partial(_has, record, field)
        )
    fault = f"a record lacks one of {list(fields)}, or has an id below 0 or above {_MAX_ID}"
    with tf.control_dependencies([tf.Assert(is_sound, [fault])]):
        return {field: tf.identity(value) for field, value in example.items()}


def _has(record: tf.Tensor, field: str) -> tf.Tensor:
    """Whether a serialised record has this key, which is stored after a tag and its length."""
    return tf.size(tf.strings.split(record, f"\n{chr(len(field))}{field}")) > 1


class _TokenFiles(seqio.FileDataSource):
    """Files whose records all have the `fields` of the first."""

    def __init__(self, name: str, paths: Sequence[epath.Path], split: str) -> None:
        self._paths = paths
        compression = _compression(paths[0])
        if others := [path for path in paths if _compression(path) != compression]:
            raise UserError(f"{paths[0]} and {others[0]} must both be gzipped, or neither")
        first = next((record for path in paths for record in _fields_by_record(path)), None)
        if first is None:
            raise UserError(f"{name} holds no records: {abridge(list(map(str, paths)), 3)}")
        self._first_place, self.fields = first
        for path in paths[:_FILES_CHECKED_FIRST]:
            if not any(itertools.islice(self._checked_records(path), 1)):
                logger.warning("%s holds no records.", path)
            elif not compression and _is_cut(path):
                raise UserError(f"{path} is cut short inside a record. Copy or write it again.")
        super().__init__(
            lambda path: tf.data.TFRecordDataset(path, compression, _READ_BYTES),
            {split: list(map(str, paths))},
        )

    def list_shards(self, split: str) -> list[str]:
        return list(map(str, self._paths))  # seqio's own would read each path as a glob.

    def find_fault(self) -> str | None:
        """The first bad record's place and fault, if it can be found soon."""
        deadline = time.monotonic() + _SEARCH_SECONDS
        try:
            for _ in itertools.chain.from_iterable(map(self._checked_records, self._paths)):
                if time.monotonic() > deadline:
                    break
        except UserError as error:
            return str(error)
        return None

    def _checked_records(self, path: epath.Path) -> Iterator[str]:
        """Gives each record's place, once it is checked."""
        for place, fields in _fields_by_record(path):
            if fields != self.fields:
                raise UserError(
                    f"{place} has {fields}, but {self._first_place} has {self.fields}. "
                    "All the records must be of one kind."
                )
            yield place


def _compression(path: epath.Path) -> str:
    return "GZIP" if path.suffix == ".gz" else ""


def _is_cut(path: epath.Path) -> bool:
    """Whether a file ends inside a record, which TensorFlow finds out late or never."""
    size = path.stat().length
    with open_bytes(path) as file:
        # A whole file's last record has a length that reaches just to the end.
        file.seek(max(size - _READ_BYTES, 0))
        tail = file.read()
        count = len(tail) - _FRAME_BYTES + 1
        lengths = np.ndarray(count, "<i8", tail, strides=1)  # As read from each byte on.
        if (lengths == np.arange(count)[::-1]).any():
            return False
        # That record may instead start before the tail, so step from each record to the next.
        place = 0
        while place < size:
            file.seek(place)
            place += _FRAME_BYTES + int.from_bytes(file.read(8), "little")
    return place != size


def _fields_by_record(path: epath.Path) -> Iterator[tuple[str, list[str]]]:
    """Each record's place, and the names of its lists of ids."""
    number = 0
    try:
        records = tf.data.TFRecordDataset(str(path), _compression(path))
        for number, record in enumerate(records.as_numpy_iterator(), 1):
            place = f"{path}, record {number}"
            yield place, _fields(record, place)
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
        raise UserError(f"cannot read {path}: {error.message.rpartition('}} ')[2]}") from error


def _fields(record: bytes, place: str) -> list[str]:
    try:
        found = tf.train.Example.FromString(record).features.feature
    except DecodeError as error:
        raise UserError(f"{place}: this is not a tf.train.Example ({error})") from error
    fields = [field for field in _FIELDS if field in found and found[field].HasField("int64_list")]
    if not {"text", "targets"} & set(fields):
        kinds = [f"{name} ({found[name].WhichOneof('kind')})" for name in sorted(found)]
        raise UserError(
            f"{place}: a record must be a tf.train.Example with ids in an int64 list named "
            f"targets or text, and this one has {abridge(kinds) or 'no features'}"
        )
    for field in fields:
        if outside := [i for i in found[field].int64_list.value if not 0 <= i <= _MAX_ID]:
            raise UserError(f"{place}: {field} holds {outside[0]}, which is no token's id")
    return fields
