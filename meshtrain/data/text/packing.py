"""Lays examples out in rows of fixed shape, one to a row or several packed end to end."""

from collections.abc import Sequence

import numpy as np

from meshtrain.data.files.formats import Example
from meshtrain.language.errors import UserError, suggest
from meshtrain.language.features import Feature, Features, TokenFeature, TokenIds
from meshtrain.language.shapes import Shape

Rows = dict[str, np.ndarray]


def row_count(rows: Rows) -> int:
    return len(next(iter(rows.values()), ()))


def select_rows(rows: Rows, index: slice | np.ndarray) -> Rows:
    return {name: array[index] for name, array in rows.items()}


def join_rows(parts: Sequence[Rows]) -> Rows:
    filled = [part for part in parts if part]
    return {
        name: np.concatenate([part[name] for part in filled]) for name in next(iter(filled), ())
    }


def token_features(features: Features) -> dict[str, TokenFeature]:
    return {name: f for name, f in features.items() if isinstance(f, TokenFeature)}


def token_count(example: Example, name: str, feature: TokenFeature) -> int:
    """The places that the feature would take in a row, before any trimming."""
    return sum(np.size(example.get(part, ())) for part in (name, feature.prefix) if part)


def is_truncated(example: Example, features: Features) -> bool:
    return any(
        token_count(example, n, f) > f.length.size for n, f in token_features(features).items()
    )


def make_rows(
    examples: Sequence[Example], features: Features, vocabulary: TokenIds | None, pack: bool = False
) -> Rows:
    """The arrays of `row_arrays(features)`. Unpacked rows keep the order of the examples."""
    for name in features:
        if any(name not in example for example in examples):
            hint = suggest(name, examples[0])
            raise UserError(f"the model reads the feature {name}, which the data lacks. {hint}")
    tokens = token_features(features)
    eos = vocabulary.eos if vocabulary else None
    trimmed = {
        name: [_trimmed(example, name, feature, eos) for example in examples]
        for name, feature in tokens.items()
    }
    sizes = np.array([[len(ids) for ids, _ in column] for column in trimmed.values()], int)
    sizes = sizes.reshape(len(tokens), len(examples)).T
    if pack and len(tokens) == len(features):
        places = _first_fit(sizes, np.array([feature.length.size for feature in tokens.values()]))
    else:
        places = np.arange(len(examples)), np.ones(len(examples), int), np.zeros_like(sizes)
    row_of, segment_of, starts = places

    rows = {
        name: _stacked([example[name] for example in examples], name, feature)
        for name, feature in features.items()
        if isinstance(feature, Feature)
    }
    for (name, feature), size, start in zip(tokens.items(), sizes.T, starts.T, strict=True):
        ids = np.concatenate([ids for ids, _ in trimmed[name]])
        _check_range(ids, name, feature.id_limit(vocabulary))
        owner = np.repeat(np.arange(len(examples)), size)
        positions = np.arange(len(ids)) - (np.cumsum(size) - size)[owner]
        arrays = {"": ids, "_segments": segment_of[owner], "_positions": positions}
        if feature.prefix:
            arrays["_in_prefix"] = positions < np.array([n for _, n in trimmed[name]])[owner]
        for suffix, values in arrays.items():
            dtype = bool if values.dtype == bool else np.int32
            rows[name + suffix] = np.zeros((row_of.max() + 1, feature.length.size), dtype)
            rows[name + suffix][row_of[owner], start[owner] + positions] = values
    return rows


def _trimmed(
    example: Example, name: str, feature: TokenFeature, eos: int | None
) -> tuple[np.ndarray, int]:
    """The ids that fit, and how many of them are the prefix's."""
    limit = feature.length.size
    ids = np.asarray(example[name], np.int32).ravel()
    prefix = np.asarray(example.get(feature.prefix or "", ()), np.int32)
    if len(prefix) + len(ids) > limit:
        # A prefix gives way from its start, but need not give up its half of the row.
        kept = min(len(prefix), max(limit - len(ids), limit // 2))
        prefix, room = prefix[len(prefix) - kept :], limit - kept
        if len(ids) > room:
            ids = np.append(ids[: room - 1], ids[-1]) if ids[-1] == eos else ids[:room]
    return np.concatenate([prefix, ids]), len(prefix)


def _first_fit(
    sizes: np.ndarray, capacity: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each example's row, segment id and start in each feature, placing the largest first."""
    row_of, segment_of = np.zeros((2, len(sizes)), int)
    starts, used, segments = np.zeros_like(sizes), np.zeros_like(sizes), np.zeros(len(sizes), int)
    opened = 0
    for example in np.argsort(-(sizes / capacity).sum(1), kind="stable"):
        size = sizes[example]
        row = (used[: opened + 1] <= capacity - size).all(1).argmax()
        opened = max(opened, row + 1)
        segments[row] += 1
        row_of[example], segment_of[example], starts[example] = row, segments[row], used[row]
        used[row] += size
    return row_of, segment_of, starts


def _stacked(values: Sequence[np.ndarray], name: str, feature: Feature) -> np.ndarray:
    shape = Shape(feature.shape)
    for sizes in {np.shape(value) for value in values}:
        # Axes of size 1 carry nothing, so a grey image may come with or without its channel.
        if [n for n in sizes if n != 1] != [n for n in shape.sizes if n != 1]:
            raise UserError(f"the model reads {name} as {shape}, but the data has sizes {sizes}")
    array = np.stack([np.reshape(value, shape.sizes) for value in values])
    if np.issubdtype(feature.dtype, np.floating):
        array = array / np.float32(255) if array.dtype == np.uint8 else array
    elif array.dtype.kind == "f" and (fractions := array[array % 1 != 0]).size:
        raise UserError(f"the model reads {name} as whole numbers, but the data has {fractions[0]}")
    _check_range(array, name, feature.limit)
    return array.astype(feature.dtype)


def _check_range(ids: np.ndarray, name: str, limit: int | None) -> None:
    if limit and (outside := ids[(ids < 0) | (ids >= limit)]).size:
        raise UserError(
            f"the data's {name} holds {outside[0]}, but the model takes only 0 to {limit - 1}; "
            "raise its vocabulary size or its number of classes"
        )
