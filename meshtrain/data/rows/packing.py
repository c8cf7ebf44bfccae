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

from meshtrain.data.rows.trimming import Trimmed, trimmed
from meshtrain.data.text.documents import DOCUMENT, Example
from meshtrain.language.errors import UserError, suggest
from meshtrain.language.features import Feature, Features, TokenFeature, TokenIds, token_features
from meshtrain.language.shapes import Shape

# Some rows of a batch: each array by its name, as [rows, ...]. An empty dict has no rows.
Rows = dict[str, np.ndarray]


def row_count(rows: Rows) -> int:
    return len(next(iter(rows.values()), ()))


def select_rows(rows: Rows, index: slice | np.ndarray) -> Rows:
    """The rows that `index` picks, from every array."""
    return {name: array[index] for name, array in rows.items()}


def join_rows(parts: Sequence[Rows]) -> Rows:
    """The rows of all the parts, in order."""
    filled = [part for part in parts if part]
    if not filled:
        return {}
    return {name: np.concatenate([part[name] for part in filled]) for name in filled[0]}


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


class _Slots(NamedTuple):
    """Where each example goes."""

    row: np.ndarray  # [examples]
    segment: np.ndarray  # [examples], from 1 in each row


def make_rows(
    examples: Sequence[Example], features: Features, vocabulary: TokenIds | None, pack: bool = False
) -> Rows:
    """The arrays of `row_arrays(features)`, for tokenised examples. Long examples are trimmed.

    Args:
        pack: Whether a row may hold several examples. Unpacked rows keep the examples' order.
    """
    groups = packed_groups(examples, features) if pack else [[example] for example in examples]
    return rows_of_groups(groups, features, vocabulary)


def packed_groups(examples: Sequence[Example], features: Features) -> list[list[Example]]:
    """Deals examples into as few rows as it can, and returns the examples of each."""
    lengths, capacity = lengths_in_a_row(examples, features), row_capacity(features)
    row_of = first_fit_rows(lengths, capacity)
    groups: list[list[Example]] = [[] for _ in range(row_of.max() + 1)]
    for index in _largest_first(lengths, capacity):
        groups[row_of[index]].append(examples[index])
    return groups


def row_capacity(features: Features) -> np.ndarray:
    """The length of a row: [token features]."""
    return np.array([feature.length.size for feature in token_features(features).values()])


def lengths_in_a_row(examples: Sequence[Example], features: Features) -> np.ndarray:
    """The places that each example takes, once it is trimmed: [examples, token features]."""
    counts = [
        [token_count(example, name, feature) for example in examples]
        for name, feature in token_features(features).items()
    ]
    return np.minimum(np.array(counts, int).T, row_capacity(features))


def first_fit_rows(lengths: np.ndarray, capacity: np.ndarray) -> np.ndarray:
    """Each example's row, if each from the largest down takes the first that has room for it.

    Args:
        lengths: [examples, token features].
        capacity: [token features], the length of a row.
    """
    order = _largest_first(lengths, capacity)
    row_of = np.zeros(len(lengths), int)
    # At worst each example has a row to itself, so there are as many rows as examples.
    room = np.repeat(capacity[:, None], len(lengths), axis=1)  # [token features, rows]
    open_rows = 0
    # Examples of one size are placed together, as many in each row as it has room for.
    changes = np.flatnonzero(np.diff(lengths[order], axis=0).any(axis=1)) + 1
    for alike in np.split(order, changes):
        size = lengths[alike[0], :, None]  # [token features, 1]
        candidates = room[:, : open_rows + len(alike)]
        fits = np.where(size > 0, candidates // np.maximum(size, 1), len(alike)).min(axis=0)
        rows = np.searchsorted(np.cumsum(fits), np.arange(len(alike)), side="right")
        row_of[alike] = rows
        room[:, : rows[-1] + 1] -= size * np.bincount(rows)
        open_rows = max(open_rows, rows[-1] + 1)
    return row_of


def _largest_first(lengths: np.ndarray, capacity: np.ndarray) -> np.ndarray:
    share_of_a_row = (lengths / capacity).sum(axis=1)  # [examples]
    return np.argsort(-share_of_a_row, kind="stable")


def rows_of_groups(
    groups: Sequence[Sequence[Example]], features: Features, vocabulary: TokenIds | None
) -> Rows:
    """A row for each group, with its examples end to end. Once trimmed, they must fit."""
    examples = [example for group in groups for example in group]
    check_has_features(examples, features)
    rows = {
        name: as_feature(_stacked([x[name] for x in examples], name, feature), name, feature)
        for name, feature in features.items()
        if isinstance(feature, Feature)
    }
    if DOCUMENT in examples[0]:  # Such examples are never packed.
        rows[DOCUMENT] = np.fromiter((example[DOCUMENT] for example in examples), object)
    sizes = np.array([len(group) for group in groups])
    row_of = np.repeat(np.arange(len(groups)), sizes)
    slots = _Slots(
        row_of, segment=np.arange(len(examples)) - (np.cumsum(sizes) - sizes)[row_of] + 1
    )
    for name, feature in token_features(features).items():
        sequences = [trimmed(example, name, feature, vocabulary) for example in examples]
        rows |= _token_arrays(name, feature, sequences, slots, vocabulary)
    return rows


def check_has_features(examples: Sequence[Example], features: Features) -> None:
    for name in features:
        if any(name not in example for example in examples):
            hint = suggest(name, examples[0])
            raise UserError(f"the model reads the feature {name}, which the data lacks. {hint}")


def _token_arrays(
    name: str,
    feature: TokenFeature,
    sequences: Sequence[Trimmed],
    slots: _Slots,
    vocabulary: TokenIds | None,
) -> Rows:
    """One token feature's ids, segments, positions and any marks, each [rows, length].

    Args:
        sequences: That feature of each example, in the order of the rows and their segments.
    """
    lengths = np.array([len(sequence.ids) for sequence in sequences])  # [examples]
    offsets = np.cumsum(lengths) - lengths  # [examples]: where each starts in `ids`
    first_of_row = np.arange(len(sequences)) - (slots.segment - 1)  # [examples]

    # All the examples' tokens are written at once. These arrays are [tokens].
    ids = np.concatenate([sequence.ids for sequence in sequences])
    check_range(ids, name, feature.id_limit(vocabulary))
    example_of = np.repeat(np.arange(len(sequences)), lengths)
    positions = np.arange(len(ids)) - offsets[example_of]
    row_of = slots.row[example_of]
    place_in_row = (offsets - offsets[first_of_row])[example_of] + positions

    def scattered(values: np.ndarray, dtype: type | str) -> np.ndarray:
        array: np.ndarray = np.zeros((slots.row.max() + 1, feature.length.size), dtype)
        array[row_of, place_in_row] = values
        return array

    arrays = {
        name: scattered(ids, feature.dtype),
        f"{name}_segments": scattered(slots.segment[example_of], np.int32),
        f"{name}_positions": scattered(positions, np.int32),
    }
    if feature.prefix or feature.has_pairs:
        marks = np.concatenate([sequence.marks for sequence in sequences])
        arrays[f"{name}_in_prefix" if feature.prefix else f"{name}_is_second"] = scattered(
            marks, bool
        )
    return arrays


def _stacked(values: Sequence[np.ndarray], name: str, feature: Feature) -> np.ndarray:
    """Each example's value, as [examples, *shape]."""
    return np.concatenate([_reshaped(np.asarray(x)[None], name, feature) for x in values])


def as_feature(array: np.ndarray, name: str, feature: Feature) -> np.ndarray:
    """Some examples' values as the model reads them: checked, and in its shape and dtype."""
    array, model_reads_floats = (
        _reshaped(array, name, feature),
        np.issubdtype(feature.dtype, np.floating),
    )
    if model_reads_floats and array.dtype == np.uint8:
        array = array / np.float32(255)  # Bytes are pixels.
    elif not model_reads_floats and array.dtype.kind == "f" and (array % 1).any():
        fraction = array[array % 1 != 0][0]
        raise UserError(f"the model reads {name} as whole numbers, but the data has {fraction}")
    check_range(array, name, feature.limit)
    return array.astype(feature.dtype)


def _reshaped(array: np.ndarray, name: str, feature: Feature) -> np.ndarray:
    """Axes of size 1 carry nothing, so a grey image may come with or without its channel."""
    shape, sizes = Shape(feature.shape), array.shape[1:]
    if [x for x in sizes if x != 1] != [x for x in shape.sizes if x != 1]:
        raise UserError(f"the model reads {name} as {shape}, but the data has sizes {sizes}")
    return array.reshape(len(array), *shape.sizes)


def check_range(ids: np.ndarray, name: str, limit: int | None) -> None:
    if not limit:
        return
    outside = ids[(ids < 0) | (ids >= limit)]
    if outside.size:
        raise UserError(
            f"the data's {name} holds {outside[0]}, but the model takes only 0 to {limit - 1}; "
            "raise its vocabulary size or its number of classes"
        )
