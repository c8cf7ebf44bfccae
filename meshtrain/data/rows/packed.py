"""Rows of whole examples: pairs, and texts that the objective frames or corrupts.

Such an example cannot be cut where a row ends, so no arithmetic says which row holds it. The
examples are instead dealt into rows once, from their lengths alone, and the result is kept as a
*packing*. With pairs of 2+2, 3+2 and 1+1 tokens, in rows of 6:

    rows     3 2 | c d e | y z          row 0: each example's lengths, and then their ids
             2 2 1 1 | a b f | w x v    row 1
    index    the offset, the size and the CRC-32 of each row's record

So a row costs two reads, however many examples it has. A corpus of plain text may be too large to
copy, so its records have only the places of their pieces in the store.

The examples are shuffled before they are dealt, so a row's come from all over the store. They stay
together in every epoch.
"""

import contextlib
import functools
import logging
import tempfile
import zlib
from collections.abc import Callable, Iterator

import numpy as np
from etils import epath

from meshtrain.data.rows.packing import (
    Rows,
    check_has_features,
    first_fit_rows,
    row_capacity,
    rows_of_groups,
)
from meshtrain.data.rows.shuffle import hashed, shuffled
from meshtrain.data.rows.truncation import Shortfall, nothing_to_learn
from meshtrain.data.store.storage import damaged, read_json, read_whole, write_json
from meshtrain.data.store.tokens import WORD, TokenStore, ids_of, numbers_of
from meshtrain.data.text.documents import Example, marked_lengths
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.objectives import text_frame
from meshtrain.language.errors import UserError
from meshtrain.paths import ByteRange, whole_file

VERSION = 3
SUMMARY_FILE = "packing.json"  # Written last.

_ROWS_FILE, _INDEX_FILE = "rows", "index"
_ENTRY = np.dtype([("offset", "<u8"), ("size", "<u4"), ("examples", "<u4"), ("crc", "<u4")])
_PLACE = np.dtype("<i8")
# Examples are dealt a pool at a time, and each pool leaves about half a row empty.
_ROWS_IN_A_POOL = 256
_WORDS_COPIED_AT_ONCE = 2**22
_WORTH_A_MESSAGE = 100_000  # Examples.

logger = logging.getLogger(__name__)


class PackedRows:
    """A `RowSet` that reads the packing in `folder`."""

    def __init__(self, store: TokenStore, encoder: Encoder, folder: epath.Path) -> None:
        self._store, self._encoder, self._folder = store, encoder, folder
        summary = read_json(folder / SUMMARY_FILE)
        self.count: int = summary["rows"]
        self.tokens: int = summary["tokens"]
        self.shortfall = Shortfall(summary["truncated"], store.with_unknown, summary["unlearnable"])

    def read(self, rows: np.ndarray, keys: np.ndarray) -> Rows:
        encoder = self._encoder
        return rows_of_groups(self.examples(rows, keys), encoder.features, encoder.token_ids)

    def examples(self, rows: np.ndarray, keys: np.ndarray) -> list[list[Example]]:
        records = self._records(rows)
        if self._store.fields != ["text"]:
            return [self._pairs_in(record, count) for record, count in records]
        starts, stops = np.frombuffer(b"".join(x for x, _ in records), _PLACE).reshape(-1, 2).T
        ids = ids_of(self._store.read("text", starts, stops))
        stored = iter(np.split(ids, np.cumsum(stops - starts)[:-1]))
        groups = [[next(stored) for _ in range(count)] for _, count in records]
        return [
            [_from_piece(self._encoder, piece.tolist(), rng) for piece in pieces]
            for pieces, rng in zip(
                groups, map(np.random.default_rng, hashed(keys, rows)), strict=True
            )
        ]

    def _records(self, rows: np.ndarray) -> list[tuple[bytes, int]]:
        """Each row's record, and its number of examples."""
        index, path, size = (
            str(self._folder / _INDEX_FILE),
            str(self._folder / _ROWS_FILE),
            _ENTRY.itemsize,
        )
        wanted = [ByteRange(index, row * size, (row + 1) * size) for row in rows.tolist()]
        entries = np.frombuffer(b"".join(read_whole(wanted)), _ENTRY).tolist()
        records = read_whole([ByteRange(path, start, start + n) for start, n, _, _ in entries])
        for row, record, (_, _, count, crc) in zip(rows.tolist(), records, entries, strict=True):
            if _crc(row, count, record) != crc:
                raise damaged(path, f"does not match its checksum at row {row:,}")
        return [(record, entry[2]) for record, entry in zip(records, entries, strict=True)]

    def _pairs_in(self, record: bytes, count: int) -> list[Example]:
        fields, words = self._store.fields, np.frombuffer(record, WORD)
        lengths, words = np.split(words, [count * len(fields)])
        stretches = iter(np.split(words, np.cumsum(lengths[:-1], dtype=int)))
        floats = [name for name, x in self._encoder.token_features.items() if x.dtype == "float32"]
        return [
            {x: (numbers_of if x in floats else ids_of)(next(stretches)) for x in fields}
            for _ in range(count)
        ]


def _crc(row: int, count: int, record: bytes) -> int:
    """It also covers the row's number, so that a record in the wrong place is noticed."""
    return zlib.crc32(record, zlib.crc32(f"{row} {count}".encode()))


def _record_maker(store: TokenStore, stack: contextlib.ExitStack) -> Callable[[np.ndarray], bytes]:
    """A function from one row's spans, [examples, fields, 2], to its record."""
    if store.fields == ["text"]:
        return lambda spans: spans.tobytes()
    copies = []  # In the temporary folder, since a bucket would be asked for every example.
    for field, count in store.tokens.items():
        file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        for start in range(0, count, _WORDS_COPIED_AT_ONCE):
            stop = min(start + _WORDS_COPIED_AT_ONCE, count)
            file.write(store.read(field, np.array([start]), np.array([stop])).tobytes())
        file.flush()
        copies.append(np.asarray(np.memmap(file, WORD, "r")) if count else np.zeros(0, WORD))

    def record(spans: np.ndarray) -> bytes:
        words = (
            copy[start:stop].data
            for example in spans.tolist()
            for copy, (start, stop) in zip(copies, example, strict=True)
        )
        return b"".join([np.diff(spans).astype(WORD).tobytes(), *words])

    return record


def write_packing(store: TokenStore, encoder: Encoder, folder: epath.Path) -> None:
    """Deals a store's examples into the encoder's rows. The result does not depend on the seed."""
    if store.examples > _WORTH_A_MESSAGE:
        logger.info("Packing %s examples into rows, once for these lengths.", f"{store.examples:,}")
    sizes = _Sizes(store, encoder)
    rows = offset = spans_written = tokens = truncated = 0
    with contextlib.ExitStack() as stack:
        records, index = (
            stack.enter_context(whole_file(folder / x)) for x in (_ROWS_FILE, _INDEX_FILE)
        )
        record_of = _record_maker(store, stack)
        for spans in _shuffled_pools(store, sizes):
            lengths = sizes.in_a_row(spans)
            row_of = (
                first_fit_rows(lengths, sizes.capacity) if encoder.packs else np.arange(len(spans))
            )
            ends = np.cumsum(np.bincount(row_of))  # [rows of this pool]
            for of_row in np.split(spans[np.argsort(row_of, kind="stable")], ends[:-1]):
                record, count = record_of(of_row), len(of_row)
                entry = offset, len(record), count, _crc(rows, count, record)
                records.write(record)
                index.write(np.array(entry, _ENTRY).tobytes())
                rows, offset = rows + 1, offset + len(record)
            spans_written += len(spans)
            tokens += int(lengths[:, sizes.are_words].sum())
            truncated += int((sizes.untrimmed(spans) > lengths).any(axis=1).sum())
    unlearnable = store.examples - spans_written if sizes.marks else 0
    summary = {"rows": rows, "tokens": tokens, "truncated": truncated, "unlearnable": unlearnable}
    write_json(folder / SUMMARY_FILE, summary)


def _from_piece(encoder: Encoder, ids: list[int], rng: np.random.Generator) -> Example:
    return encoder.text_objective.from_piece(ids, encoder.tokenizer, rng)


def _shuffled_pools(store: TokenStore, sizes: "_Sizes") -> Iterator[np.ndarray]:
    """The spans of all the examples in a random order, a pool at a time: [spans, fields, 2]."""
    with tempfile.TemporaryFile() as file:
        rows_filled = np.zeros(len(sizes.capacity))  # By each feature, if packing were perfect.
        for whole_examples in store.spans():
            spans = sizes.cut(whole_examples)
            if sizes.marks:
                by_side = [_has_a_token_to_learn(store, spans, *x) for x in sizes.marks.items()]
                spans = spans[np.all(by_side, axis=0)]
            file.write(spans.astype(_PLACE).tobytes())
            rows_filled += sizes.in_a_row(spans).sum(axis=0) / sizes.capacity
        if not rows_filled.any() and sizes.marks:
            raise UserError(nothing_to_learn(store.examples, store.examples, "TRAIN_FILE"))
        if not rows_filled.any():
            raise UserError("the training data gives no examples; its texts are empty or too short")
        file.flush()
        in_order = np.memmap(file, _PLACE, "r").reshape(-1, len(store.fields), 2)
        count, pools = len(in_order), max(int(rows_filled.max() / _ROWS_IN_A_POOL), 1)
        for pool in range(pools):
            places = np.arange(pool * count // pools, (pool + 1) * count // pools)
            yield in_order[shuffled(places, count, hashed(0))]


def _has_a_token_to_learn(
    store: TokenStore, spans: np.ndarray, marks: str, length: int
) -> np.ndarray:
    """For each example of one part, whether any is left once it is cut to `length`."""
    starts, stops = spans[:, store.fields.index(marks)].T
    is_learned = ids_of(store.read(marks, starts[:1], stops[-1:])) == 0
    learned_before = np.concatenate([[0], np.cumsum(is_learned, dtype=np.int32)])
    ends = np.minimum(stops, starts + length) - starts[:1]
    return learned_before[ends] > learned_before[starts - starts[:1] + 1]  # No first token is.


class _Sizes:
    """What the encoder will make of a store's examples, as far as their lengths tell."""

    def __init__(self, store: TokenStore, encoder: Encoder) -> None:
        self._fields, self._encoder = store.fields, encoder
        self._features = features = encoder.token_features
        self.capacity = row_capacity(features)
        self.marks = marked_lengths(encoder.lengths, store.fields)
        self.are_words = np.array([feature.holds_words for feature in features.values()])
        self._of_piece = functools.cache(self._measure_piece)

    def cut(self, spans: np.ndarray) -> np.ndarray:
        """Cuts long texts into pieces that fit a row, and drops what is too short to learn from."""
        if self._fields != ["text"]:
            return spans[(spans[..., 1] > spans[..., 0]).any(axis=1)]
        objective, tokenizer = self._encoder.text_objective, self._encoder.tokenizer
        starts, stops = spans[:, 0].T
        if not objective.reads_running_text:
            before, after = text_frame(tokenizer)
            starts, stops = starts + len(before), stops - len(after)
        longest = objective.longest_piece(tokenizer, self._encoder.lengths)
        counts = -(-(stops - starts) // longest)  # [texts]: the pieces of each.
        text_of = np.repeat(np.arange(len(counts)), counts)  # This and all below are [pieces].
        place_in_text = np.arange(len(text_of)) - (np.cumsum(counts) - counts)[text_of]
        starts = starts[text_of] + place_in_text * longest
        stops = np.minimum(starts + longest, stops[text_of])
        pieces = np.stack([starts, stops], axis=-1)[stops - starts >= objective.shortest_piece]
        return pieces[:, None]

    def in_a_row(self, spans: np.ndarray) -> np.ndarray:
        """The places that each example takes, once it is trimmed: [spans, token features]."""
        return np.minimum(self.untrimmed(spans), self.capacity)

    def untrimmed(self, spans: np.ndarray) -> np.ndarray:
        lengths = spans[..., 1] - spans[..., 0]  # [spans, fields]
        if self._fields != ["text"]:
            return self._of_features(dict(zip(self._fields, lengths.T, strict=True)))
        distinct, index = np.unique(lengths[:, 0], return_inverse=True)
        table = np.array([self._of_piece(int(length)) for length in distinct], int)
        return table.reshape(len(distinct), len(self.capacity))[index]

    def _measure_piece(self, length: int) -> np.ndarray:
        """The places that any piece of text of this length takes: [token features]."""
        example = _from_piece(self._encoder, [0] * length, np.random.default_rng(0))
        return self._of_features({name: np.array([len(ids)]) for name, ids in example.items()})[0]

    def _of_features(self, lengths: dict[str, np.ndarray]) -> np.ndarray:
        """From each field's lengths, [n], to each feature's and its prefix's: [n, features]."""
        check_has_features([lengths], self._encoder.features)
        columns = [
            lengths[name] + lengths.get(feature.prefix or "", 0)
            for name, feature in self._features.items()
        ]
        return np.stack(columns, axis=1)
