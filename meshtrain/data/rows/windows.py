"""A language model's rows of plain text: equal windows on a store's ids, so every row is full.

With the texts [3 7 8 1], [3 9 1] and [3 5 6 1], and rows of length 4, an epoch that begins at
place 2 has these rows:

    the store     *3  7  8  1 *3  9  1 *3  5  6  1

                  row 0        row 1        row 2
    targets       8 1 3 9      1 3 5 6      1 3 7 0      the ids are a ring
    segments      1 1 2 2      1 2 2 2      1 2 2 0      so that texts cannot see each other
    positions     0 1 0 1      0 0 1 2      0 0 1 0

A text that meets the end of a row goes on in the next, as a segment of its own. Each epoch begins
at a random place, so it cuts the texts elsewhere. Only an epoch's last row has padding.
"""

import numpy as np

from meshtrain.data.rows.packing import Rows, check_range
from meshtrain.data.rows.truncation import Shortfall
from meshtrain.data.store.tokens import STARTS_EXAMPLE, WORD, TokenStore, ids_of
from meshtrain.data.text.documents import Example
from meshtrain.language.features import TokenFeature, TokenIds


class Windows:
    """A `RowSet` of a store's `text`, as the model's feature `targets`."""

    def __init__(self, store: TokenStore, feature: TokenFeature, vocabulary: TokenIds) -> None:
        self._store = store
        self._feature = feature
        self._id_limit = feature.id_limit(vocabulary)
        self._length = feature.length.size
        self.tokens = store.tokens["text"]
        self.shortfall = Shortfall(with_unknown=store.with_unknown)
        self.count = -(-self.tokens // self._length)

    def read(self, rows: np.ndarray, keys: np.ndarray) -> Rows:
        columns = np.arange(self._length, dtype=np.int32)
        sizes = np.minimum(self._length, self.tokens - rows * self._length)  # [rows]
        is_token = columns < sizes[:, None]  # This and all below are [rows, length].
        words = np.zeros(is_token.shape, WORD)
        words[is_token] = self._read_ring(self._first_places(rows, keys), sizes)

        starts_segment = words >= STARTS_EXAMPLE
        starts_segment[:, 0] = True
        start_of_segment = np.maximum.accumulate(starts_segment * columns, axis=1)
        arrays = {
            "targets": ids_of(words),
            "targets_segments": np.cumsum(starts_segment, axis=1, dtype=np.int32) * is_token,
            "targets_positions": (columns - start_of_segment) * is_token,
        }
        check_range(arrays["targets"], "targets", self._id_limit)
        if self._feature.prefix:
            arrays["targets_in_prefix"] = np.zeros_like(is_token)
        return arrays

    def examples(self, rows: np.ndarray, keys: np.ndarray) -> list[list[Example]]:
        arrays = self.read(rows, keys)
        return [
            [{"targets": ids[segments == segment]} for segment in range(1, segments.max() + 1)]
            for ids, segments in zip(arrays["targets"], arrays["targets_segments"], strict=True)
        ]

    def _first_places(self, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Where in the store each row begins. A corpus that fits one row need not be cut."""
        start_of_epoch = (keys % self.tokens).astype(np.int64) if self.count > 1 else 0
        return (start_of_epoch + rows * self._length) % self.tokens

    def _read_ring(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Some stretches end to end. One that passes the store's end goes on from its start."""
        overshoot = np.maximum(starts + sizes - self.tokens, 0)
        both_starts = np.stack([starts, np.zeros_like(starts)], axis=1)
        both_stops = np.stack([starts + sizes - overshoot, overshoot], axis=1)
        return self._store.read("text", both_starts.ravel(), both_stops.ravel())
