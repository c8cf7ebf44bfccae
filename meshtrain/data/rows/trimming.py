"""Cuts an example that is too long for a row. With a row of 6, and `$` for the end token:

a decoder's pair       a b c d | W X Y Z $   ->   b c d | W X Y    it has not ended, so no `$`
an encoder's text      a b c d e f g $       ->   a b c d e $      as in transformers
a classifier's pair    a $ | V W X Y Z $     ->   a $ | V W X $    the longer text gives way
"""

from typing import NamedTuple

import numpy as np

from meshtrain.data.text.documents import SECOND, Example, given_marks
from meshtrain.language.features import TokenFeature, TokenIds


class Trimmed(NamedTuple):
    """One token feature of one example, cut to fit a row."""

    ids: np.ndarray  # The prefix's ids, then the feature's.
    marks: np.ndarray  # For each, whether it is only given; or in a pair, of the second text.


def trimmed(
    example: Example, name: str, feature: TokenFeature, vocabulary: TokenIds | None
) -> Trimmed:
    ids, room = np.asarray(example[name], feature.dtype).ravel(), feature.length.size
    if feature.prefix:
        prefix = np.asarray(example.get(feature.prefix, ()), np.int32)
        # The prefix gives way first, but need not give up its half of the row.
        prefix = prefix[max(len(prefix) - max(room - len(ids), room // 2), 0) :]
        own_marks = example.get(given_marks(name), np.zeros(len(ids)))
        is_given = np.concatenate([np.ones(len(prefix)), own_marks])
        return Trimmed(np.concatenate([prefix, ids])[:room], is_given[:room].astype(bool))

    marks = example.get(SECOND) if feature.holds_words else None
    is_second = np.zeros(len(ids), bool) if marks is None else np.asarray(marks, bool)
    if len(ids) <= room:
        return Trimmed(ids, is_second)
    eos = vocabulary.eos if vocabulary else None
    first, second = ids[~is_second], ids[is_second]
    first_room = _room_for_first(first, second, room, eos) if len(second) else room
    first, second = _cut(first, first_room, eos), _cut(second, room - first_room, eos)
    return Trimmed(np.concatenate([first, second]), np.arange(room) >= len(first))


def _room_for_first(first: np.ndarray, second: np.ndarray, room: int, eos: int | None) -> int:
    """Shares a row between two texts as transformers' `longest_first` does."""
    first_frame, second_frame = 2, 2 if second[0] == eos else 1  # RoBERTa's has `</s>` twice.
    sizes = len(first) - first_frame, len(second) - second_frame
    for_text = max(room - first_frame - second_frame, 0)
    shorter = min(*sizes, for_text // 2)
    return min(first_frame + (shorter if sizes[0] <= sizes[1] else for_text - shorter), room)


def _cut(ids: np.ndarray, length: int, eos: int | None) -> np.ndarray:
    if 0 < length < len(ids) and ids[-1] == eos:
        return np.append(ids[: length - 1], ids[-1])
    return ids[:length]
