"""Lays examples out in rows of fixed shape, one to a row or several packed end to end.

Three examples whose `targets` are [5 6], [7 8 9 4] and [2 3 1], packed in rows of length 6:

                         row 0          row 1
    targets              7 8 9 4 5 6    2 3 1 0 0 0
    targets_segments     1 1 1 1 2 2    1 1 1 0 0 0     which example of the row; 0 is padding
    targets_positions    0 1 2 3 0 1    0 1 2 0 0 0     the place within that example

The longest example is placed first, and each goes into the first row that has room for it (first
fit decreasing). Attention stays within a segment, so examples cannot see each other. Padding is
told by its segment, so 0 can be a real token.

With several token features, such as `inputs` and `targets`, an example needs room in all of them,
and has the same row and segment in each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshtrain.data.files.formats import Example
from meshtrain.language.errors import UserError, suggest
from meshtrain.language.features import Feature, Features, TokenFeature, TokenIds
from meshtrain.language.shapes import Shape

# Some rows of a batch: each array by its name, as [rows, ...]. An empty dict has no rows.
Rows = dict[str, np.ndarray]


def row_count(rows: Rows) -> int:
    if not rows:
        return 0
    any_array = next(iter(rows.values()))
    return len(any_array)


def select_rows(rows: Rows, index: slice | np.ndarray) -> Rows:
    """The rows that `index` picks, from every array."""
    return {name: array[index] for name, array in rows.items()}


def join_rows(parts: Sequence[Rows]) -> Rows:
    """The rows of all the parts, in order."""
    filled = [part for part in parts if part]
    if not filled:
        return {}
    return {name: np.concatenate([part[name] for part in filled]) for name in filled[0]}


def token_features(features: Features) -> dict[str, TokenFeature]:
    """The features that are sequences of ids, and not arrays of a fixed shape."""
    return {
        name: feature for name, feature in features.items() if isinstance(feature, TokenFeature)
    }


def token_count(example: Example, name: str, feature: TokenFeature) -> int:
    """The places that the feature and its prefix would take in a row, before any trimming."""
    count = np.size(example.get(name, ()))
    if feature.prefix:
        count += np.size(example.get(feature.prefix, ()))
    return count


def is_truncated(example: Example, features: Features) -> bool:
    """Whether some feature of the example is too long for a row."""
    return any(
        token_count(example, name, feature) > feature.length.size
        for name, feature in token_features(features).items()
    )


class _Trimmed(NamedTuple):
    """One token feature of one example, cut to fit a row."""

    ids: np.ndarray  # The prefix's ids, then the feature's.
    prefix_length: int


class _Slots(NamedTuple):
    """Where each example goes."""

    row: np.ndarray  # [examples]
    segment: np.ndarray  # [examples], from 1 in each row
    start: np.ndarray  # [examples, token features]: the column of its first id


def make_rows(
    examples: Sequence[Example], features: Features, vocabulary: TokenIds | None, pack: bool = False
) -> Rows:
    """The arrays of `row_arrays(features)`, for tokenised examples. Long examples are trimmed.

    Args:
        pack: Whether a row may hold several examples, which it can if all the features are token
            features. Unpacked rows keep the order of the examples.
    """
    _check_has_features(examples, features)
    tokens = token_features(features)
    eos = vocabulary.eos if vocabulary else None
    trimmed = {
        name: [_trimmed(example, name, feature, eos) for example in examples]
        for name, feature in tokens.items()
    }
    lengths = np.zeros((len(examples), len(tokens)), int)  # [examples, token features]
    for column, name in enumerate(tokens):
        lengths[:, column] = [len(sequence.ids) for sequence in trimmed[name]]

    if pack and len(tokens) == len(features):
        capacity = np.array([feature.length.size for feature in tokens.values()])
        slots = _first_fit_decreasing(lengths, capacity)
    else:
        slots = _one_to_a_row(lengths)

    rows = {
        name: _stacked([example[name] for example in examples], name, feature)
        for name, feature in features.items()
        if isinstance(feature, Feature)
    }
    for column, (name, feature) in enumerate(tokens.items()):
        rows |= _token_arrays(name, feature, trimmed[name], slots, column, vocabulary)
    return rows


def _check_has_features(examples: Sequence[Example], features: Features) -> None:
    for name in features:
        if any(name not in example for example in examples):
            hint = suggest(name, examples[0])
            raise UserError(f"the model reads the feature {name}, which the data lacks. {hint}")


def _trimmed(example: Example, name: str, feature: TokenFeature, eos: int | None) -> _Trimmed:
    """The ids that fit in a row. A prefix loses its start, and the feature loses its end."""
    row_length = feature.length.size
    ids = np.asarray(example[name], np.int32).ravel()
    prefix = np.asarray(example.get(feature.prefix or "", ()), np.int32)
    if len(prefix) + len(ids) > row_length:
        # The prefix gives way first, but need not give up its half of the row.
        room_for_prefix = max(row_length - len(ids), row_length // 2)
        prefix_length = min(len(prefix), room_for_prefix)
        prefix = prefix[len(prefix) - prefix_length :]
        ids = _cut_keeping_eos(ids, row_length - prefix_length, eos)
    return _Trimmed(np.concatenate([prefix, ids]), len(prefix))


def _cut_keeping_eos(ids: np.ndarray, length: int, eos: int | None) -> np.ndarray:
    if len(ids) <= length:
        return ids
    if ids[-1] == eos:
        return np.append(ids[: length - 1], ids[-1])
    return ids[:length]


def _one_to_a_row(lengths: np.ndarray) -> _Slots:
    count = len(lengths)
    return _Slots(row=np.arange(count), segment=np.ones(count, int), start=np.zeros_like(lengths))


def _first_fit_decreasing(lengths: np.ndarray, capacity: np.ndarray) -> _Slots:
    """Puts each example, from the largest down, into the first row that has room for it.

    Args:
        lengths: [examples, token features].
        capacity: [token features], the length of a row.
    """
    count = len(lengths)
    slots = _Slots(np.zeros(count, int), np.zeros(count, int), np.zeros_like(lengths))
    # At worst each example has a row to itself, so there are as many rows as examples.
    used = np.zeros_like(lengths)  # [rows, token features]
    examples_in_row = np.zeros(count, int)  # [rows]
    open_rows = 0

    share_of_a_row = (lengths / capacity).sum(axis=1)  # [examples]
    for example in np.argsort(-share_of_a_row, kind="stable"):
        # The candidates are the open rows and one empty row, which always has room.
        has_room = (used[: open_rows + 1] <= capacity - lengths[example]).all(axis=1)
        row = has_room.argmax()  # The first that has.
        open_rows = max(open_rows, row + 1)
        examples_in_row[row] += 1
        slots.row[example] = row
        slots.segment[example] = examples_in_row[row]
        slots.start[example] = used[row]
        used[row] += lengths[example]
    return slots


def _token_arrays(
    name: str,
    feature: TokenFeature,
    sequences: Sequence[_Trimmed],
    slots: _Slots,
    column: int,
    vocabulary: TokenIds | None,
) -> Rows:
    """One token feature's ids, segments, positions and any prefix mask, each [rows, length].

    Args:
        sequences: That feature of each example.
        column: The feature's place in `slots.start`.
    """
    lengths = np.array([len(sequence.ids) for sequence in sequences])  # [examples]
    offsets = np.cumsum(lengths) - lengths  # [examples]: where each starts in `ids`

    # All the examples' tokens are written at once. These arrays are [tokens].
    ids = np.concatenate([sequence.ids for sequence in sequences])
    _check_range(ids, name, feature.id_limit(vocabulary))
    example_of = np.repeat(np.arange(len(sequences)), lengths)
    positions = np.arange(len(ids)) - offsets[example_of]
    row_of = slots.row[example_of]
    place_in_row = slots.start[example_of, column] + positions

    def scattered(values: np.ndarray, dtype: type) -> np.ndarray:
        array: np.ndarray = np.zeros((slots.row.max() + 1, feature.length.size), dtype)
        array[row_of, place_in_row] = values
        return array

    arrays = {
        name: scattered(ids, np.int32),
        f"{name}_segments": scattered(slots.segment[example_of], np.int32),
        f"{name}_positions": scattered(positions, np.int32),
    }
    if feature.prefix:
        prefix_lengths = np.array([sequence.prefix_length for sequence in sequences])
        arrays[f"{name}_in_prefix"] = scattered(positions < prefix_lengths[example_of], bool)
    return arrays


def _stacked(values: Sequence[np.ndarray], name: str, feature: Feature) -> np.ndarray:
    """A feature of fixed shape as [examples, *shape], checked and in the model's dtype."""
    shape = Shape(feature.shape)
    for sizes in {np.shape(value) for value in values}:
        # Axes of size 1 carry nothing, so a grey image may come with or without its channel.
        if _without_ones(sizes) != _without_ones(shape.sizes):
            raise UserError(f"the model reads {name} as {shape}, but the data has sizes {sizes}")
    array = np.stack([np.reshape(value, shape.sizes) for value in values])

    model_reads_floats = np.issubdtype(feature.dtype, np.floating)
    if model_reads_floats and array.dtype == np.uint8:
        array = array / np.float32(255)  # Bytes are pixels.
    elif not model_reads_floats and array.dtype.kind == "f":
        _check_whole(array, name)
    _check_range(array, name, feature.limit)
    return array.astype(feature.dtype)


def _without_ones(sizes: Sequence[int]) -> list[int]:
    return [size for size in sizes if size != 1]


def _check_whole(array: np.ndarray, name: str) -> None:
    fractions = array[array % 1 != 0]
    if fractions.size:
        raise UserError(f"the model reads {name} as whole numbers, but the data has {fractions[0]}")


def _check_range(ids: np.ndarray, name: str, limit: int | None) -> None:
    if not limit:
        return
    outside = ids[(ids < 0) | (ids >= limit)]
    if outside.size:
        raise UserError(
            f"the data's {name} holds {outside[0]}, but the model takes only 0 to {limit - 1}; "
            "raise its vocabulary size or its number of classes"
        )
