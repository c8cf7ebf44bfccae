"""TFRecord files of ids. Importing this imports TensorFlow."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import seqio
import tensorflow as tf
from etils import epath
from google.protobuf.message import DecodeError

from meshtrain.data.files.file_types import open_bytes
from meshtrain.data.files.formats import TEXT_FIELDS, Example
from meshtrain.data.findings import Finding, note
from meshtrain.data.seqio.errors import without_node_name
from meshtrain.language.errors import UserError, abridge

_MAX_ID = tf.int32.max
_READ_BYTES = 2**20
# On disk a record is: its length (8 bytes), a checksum (4), its content, a checksum (4).
_LENGTH_BYTES = 8
_FRAME_BYTES = 16
_FILES_CHECKED_FIRST = 64  # A corpus may have thousands, each a request to a bucket.
_SEARCH_SECONDS = 30  # For the place of a fault, in files that may take hours to read.


def token_task(name: str, paths: Sequence[epath.Path], split: str) -> seqio.Task:
    """A task with one split, of the records in these files.

    Each record is a `tf.train.Example` of int64 lists: `text`, or `targets` and any `inputs`.
    """
    files = _TokenFiles(name, paths, split)

    def parsed(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(lambda record: _parse(record, files.fields))

    # Parsed after it is sharded, so that no shard parses another's records.
    return seqio.Task(name, files, output_features={}, preprocessors=[parsed])


def token_examples(name: str, paths: Sequence[epath.Path]) -> Iterator[Example]:
    """The same records in order, each checked, with a list of ids for each field."""
    files = _TokenFiles(name, paths, split="all")
    for path in paths:
        yield from files.checked_records(path)


def _parse(record: tf.Tensor, fields: Sequence[str]) -> dict[str, tf.Tensor]:
    """The ids of a record. It fails unless the record has these fields, and ids that fit int32."""
    feature = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    example = tf.io.parse_single_example(record, dict.fromkeys(fields, feature))
    ids = tf.concat(list(example.values()), 0)
    is_sound = tf.reduce_all((ids >= 0) & (ids <= _MAX_ID))
    for field in fields:
        # The parser gives no ids both for an empty list and for one that is missing.
        is_sound &= tf.cond(
            tf.size(example[field]) > 0, lambda: True, functools.partial(_has_key, record, field)
        )
    fault = f"a record lacks one of {list(fields)}, or has an id below 0 or above {_MAX_ID}"
    with tf.control_dependencies([tf.Assert(is_sound, [fault])]):
        return {field: tf.identity(value) for field, value in example.items()}


def _has_key(record: tf.Tensor, field: str) -> tf.Tensor:
    """Whether a serialised record has a feature of this name."""
    # Protobuf stores a map's key as the tag 0x0A, the key's length in one byte, and the key.
    serialised_key = f"\n{chr(len(field))}{field}"
    return tf.size(tf.strings.split(record, serialised_key)) > 1


class _TokenFiles(seqio.FileDataSource):
    """Files whose records all have the `fields` of the first. Making one checks how they start."""

    def __init__(self, name: str, paths: Sequence[epath.Path], split: str) -> None:
        self._paths = paths
        compression = _compression(paths[0])
        for path in paths:
            if _compression(path) != compression:
                raise UserError(f"{paths[0]} and {path} must both be gzipped, or neither")

        first = next((record for path in paths for record in _records(path)), None)
        if first is None:
            raise UserError(f"{name} holds no records: {abridge(list(map(str, paths)), 3)}")
        self._first_place, first_example = first
        self.fields = list(first_example)

        for path in paths[:_FILES_CHECKED_FIRST]:
            is_empty = next(self.checked_records(path), None) is None
            if is_empty:
                note({Finding.NO_ROWS: str(path)})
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
            for path in self._paths:
                for _ in self.checked_records(path):
                    if time.monotonic() > deadline:
                        return None
        except UserError as error:
            return str(error)
        return None

    def checked_records(self, path: epath.Path) -> Iterator[Example]:
        for place, example in _records(path):
            if (fields := list(example)) != self.fields:
                raise UserError(
                    f"{place} has {fields}, but {self._first_place} has {self.fields}. "
                    "All the records must be of one kind."
                )
            yield example


def _compression(path: epath.Path) -> str:
    return "GZIP" if path.suffix == ".gz" else ""


def _is_cut(path: epath.Path) -> bool:
    """Whether a file ends inside a record, which TensorFlow finds out late or never."""
    size = path.stat().length
    with open_bytes(path) as file:
        file.seek(max(size - _READ_BYTES, 0))
        if _ends_with_a_whole_record(file.read()):
            return False
        # The last record may instead start before that tail.
        return _end_of_last_record(file, size) != size


def _ends_with_a_whole_record(tail: bytes) -> bool:
    """Whether some 8 bytes of a file's tail, read as a record's length, reach just to its end."""
    starts = len(tail) - _FRAME_BYTES + 1  # The offsets at which a record could start.
    # With a stride of one byte, entry i is the little-endian int64 at offset i.
    stated_lengths = np.ndarray(starts, "<i8", tail, strides=1)  # [starts]
    lengths_to_the_end = len(tail) - _FRAME_BYTES - np.arange(starts)  # [starts]
    return bool((stated_lengths == lengths_to_the_end).any())


def _end_of_last_record(file: IO[bytes], size: int) -> int:
    """Steps from each record to the next, and returns the offset at which the last should end."""
    offset = 0
    while offset < size:
        file.seek(offset)
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        offset += _FRAME_BYTES + length
    return offset


def _records(path: epath.Path) -> Iterator[tuple[str, Example]]:
    """Each record's place, and its lists of ids."""
    number = 0
    try:
        records = tf.data.TFRecordDataset(str(path), _compression(path))
        for number, record in enumerate(records.as_numpy_iterator(), 1):
            place = f"{path}, record {number}"
            yield place, _checked_ids(record, place)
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


def _checked_ids(record: bytes, place: str) -> Example:
    """A serialised record's lists of ids, by name. A record that is of no use is refused."""
    try:
        features = tf.train.Example.FromString(record).features.feature
    except DecodeError as error:
        raise UserError(f"{place}: this is not a tf.train.Example ({error})") from error
    fields = [
        field
        for field in TEXT_FIELDS
        if field in features and features[field].HasField("int64_list")
    ]
    if "text" not in fields and "targets" not in fields:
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
