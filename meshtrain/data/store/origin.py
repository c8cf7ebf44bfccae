"""The training data of a run whose `TRAIN_FILE` is text or ids: a mixture of stores."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from meshtrain.data.files.example_files import names_ids
from meshtrain.data.files.formats import Example
from meshtrain.data.files.text_files import TextFiles
from meshtrain.data.findings import Findings
from meshtrain.data.origins import DATA_FORMAT, Origin, vocabulary_of_ids
from meshtrain.data.rows import packed
from meshtrain.data.rows.packing import Rows, join_rows
from meshtrain.data.rows.stream import Mixture, RowSet, StoreStream
from meshtrain.data.rows.windows import Windows
from meshtrain.data.settings import Data
from meshtrain.data.source import Source, SourceSize, Team
from meshtrain.data.store import cache
from meshtrain.data.store.sources import PreparedFolder, RawFiles, is_prepared
from meshtrain.data.store.storage import write_bytes
from meshtrain.data.store.tokens import STORE_VERSION, TokenStore
from meshtrain.data.text.damage import Damage
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.objectives import Objective
from meshtrain.data.text.run_vocabulary import train_vocabulary
from meshtrain.data.text.vocabulary import SENTENCEPIECE_FILE, SentencePiece, Vocabulary
from meshtrain.language.errors import UserError
from meshtrain.paths.buckets import is_in_bucket

_PACKINGS_FOLDER = "packings"


def suits_a_store(data: Data, encoder: Encoder) -> bool:
    """Whether `TRAIN_FILE` is text or ids, for an objective that works a piece at a time."""
    if not (data.objective and encoder.token_features):
        return False
    has_own_cutting = type(data.objective).from_text is not Objective.from_text
    is_text = isinstance(data.files, TextFiles) or all(map(names_ids, _patterns_by_source(data)))
    return is_text and not has_own_cutting


def _patterns_by_source(data: Data) -> list[Sequence[str]]:
    assert data.train_file
    if isinstance(data.train_file, Mapping):
        return [[pattern] for pattern in data.train_file]
    return [[data.train_file] if isinstance(data.train_file, str) else data.train_file]


class StoreOrigin(Origin):
    """The sources of `TRAIN_FILE`, each read through its store.

    Args:
        model_dir: The run's folder. If it and the files are in buckets, it keeps their stores, as
            a pod's hosts then share the work, and their own disks may not outlive a preemption.
        is_strict: Whether to refuse what earlier releases passed over in silence.
    """

    def __init__(
        self, data: Data, encoder: Encoder, seed: int, model_dir: str, is_strict: bool
    ) -> None:
        super().__init__(data, encoder, seed)
        self._is_strict = is_strict
        self._patterns = _patterns_by_source(data)
        weights = data.train_file
        self._weights = list(weights.values()) if isinstance(weights, Mapping) else [1.0]
        is_in_buckets = all(map(is_in_bucket, [model_dir, *itertools.chain(*self._patterns)]))
        self._cache = cache.cache_folder(f"{model_dir}/stores" if is_in_buckets else None)
        self._opened: tuple[list[TokenStore], Mixture] | None = None

    # What training reads.

    def make_ready(self, team: Team) -> None:
        self._open(team)

    def source(self, rows_per_shard: int, shards: int, wanted: Iterable[int]) -> Source:
        _, mixture = self._open(Team())
        return StoreStream(mixture, rows_per_shard, shards, wanted)

    def sample(self, least_examples: int, batch_size: int) -> tuple[list[Example], Rows]:
        _, mixture = self._open(Team())
        examples: list[Example] = []
        rows = []
        for numbers in (np.arange(batch_size) + first for first in itertools.count(0, batch_size)):
            examples += mixture.examples(numbers)
            rows.append(mixture.read(numbers))
            if len(examples) >= least_examples:
                break
        return examples, join_rows(rows)

    def sizes(self) -> list[SourceSize]:
        stores, mixture = self._open(Team())
        each = zip(self._sources, stores, mixture.sources, mixture.row_shares, strict=True)
        return [
            SourceSize(source.name, store.examples, rows.count, rows.tokens, share)
            for source, store, rows, share in each
        ]

    @property
    def holds_pairs(self) -> bool:
        return any("inputs" in store.fields for store in self._open(Team())[0])

    def damage(self) -> list[Damage]:
        stores, mixture = self._open(Team())
        each = zip(self._sources, stores, mixture.sources, strict=True)
        return [
            Damage(x.name, store.examples, rows.cut, store.with_unknown, rows.unlearnable)
            for x, store, rows in each
        ]

    def findings(self) -> list[Findings]:
        return [store.findings for store in self._open(Team())[0]]

    def identity(self) -> dict[str, Any]:
        stores, _ = self._open(Team())
        words = [
            f"{x.examples} examples whose tokens have checksum {x.checksum:08x}" for x in stores
        ]
        if len(stores) > 1:
            words = [f"{weight!r} of {x}" for weight, x in zip(self._weights, words, strict=True)]
        return {"training data": "; ".join(words), **DATA_FORMAT}

    def check_files(self) -> None:
        for source in self._sources:
            source.check()
        has_raw_source = any(isinstance(source, RawFiles) for source in self._sources)
        for source in self._sources:
            if isinstance(source, PreparedFolder) and self._is_strict:
                is_for_eval = bool(self.data.eval_file) and source.holds_plain_text
                source.check_settings(has_other_readers=has_raw_source or is_for_eval)

    def prepare(self, folder: epath.Path, team: Team) -> SourceSize:
        """Writes the store of `TRAIN_FILE` to a folder, with any packing that this run needs."""
        source, *others = self._sources
        if others or isinstance(source, PreparedFolder):
            raise UserError(
                "--mode=prepare takes the files of one source. Prepare each source into a folder "
                "of its own, and then train with TRAIN_FILE = {'one_folder': 3, 'another': 1}."
            )
        store = source.prepare(folder, team)
        self._check_findings(source.name, store)
        rows = self._row_set(store, team, may_write_beside=True)
        self._opened = [store], Mixture([rows], self._weights, self.seed)
        return SourceSize(str(folder), store.examples, rows.count, rows.tokens)

    # The vocabulary.

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        if supplied:
            return supplied
        for source in self._sources:
            if isinstance(source, PreparedFolder):
                return source.vocabulary()
        return vocabulary_of_ids(self.data) if any(map(names_ids, self._patterns)) else None

    def train_vocabulary(self, size: int, symbols: Sequence[str]) -> Vocabulary:
        """The vocabulary is kept in the cache too, since training it reads every file."""
        sources = [source for source in self._sources if isinstance(source, RawFiles)]
        recipe = [source.reading for source in sources], size, symbols
        path = cache.entry(self._cache, recipe) / SENTENCEPIECE_FILE
        with cache.writing_to_cache(self._cache):
            if not path.exists():
                cache.make_entry(path.parent)
                examples = itertools.chain.from_iterable(x.examples() for x in sources)
                write_bytes(path, train_vocabulary(examples, size, symbols).model)
            return SentencePiece(path.read_bytes())

    # From the settings to rows.

    @functools.cached_property
    def _sources(self) -> list[PreparedFolder | RawFiles]:
        sources: list[PreparedFolder | RawFiles] = []
        for patterns in self._patterns:
            prepared = [pattern for pattern in patterns if is_prepared(pattern)]
            if prepared and len(patterns) > 1:
                raise UserError(
                    f"TRAIN_FILE lists the prepared folder {prepared[0]} among others. Give each "
                    f"its share of the tokens, as in {dict.fromkeys(patterns, 1)}."
                )
            if prepared:
                sources.append(PreparedFolder(prepared[0], self.data, self.encoder))
            else:
                sources.append(RawFiles(patterns, self.data, self.encoder))
        return sources

    def _open(self, team: Team) -> tuple[list[TokenStore], Mixture]:
        """The stores and the mixture of their rows. The first call makes whatever is missing."""
        if self._opened is None:
            stores = [source.store(self._cache, team) for source in self._sources]
            row_sets = []
            for source, store in zip(self._sources, stores, strict=True):
                self._check_findings(source.name, store)
                with cache.writing_to_cache(self._cache):
                    row_sets.append(self._row_set(store, team, isinstance(source, RawFiles)))
            self._opened = stores, Mixture(row_sets, self._weights, self.seed)
        return self._opened

    def _check_findings(self, name: str, store: TokenStore) -> None:
        if self._is_strict and not self.data.allow_dropped_parts:
            store.findings.check(name)

    def _row_set(self, store: TokenStore, team: Team, may_write_beside: bool) -> RowSet:
        """A store's rows. A missing packing is made in the store's folder, or else in the cache."""
        encoder = self.encoder
        is_running_text = store.fields == ["text"] and encoder.objective.reads_running_text
        if is_running_text and encoder.packs and list(encoder.features) == ["targets"]:
            assert encoder.token_ids
            return Windows(store, encoder.token_features["targets"], encoder.token_ids)

        content = store.checksum, store.examples, store.tokens, store.made_with["tokenizer"]
        shape = repr(encoder.objective), repr(encoder.features), encoder.packs
        recipe = STORE_VERSION, content, shape
        folder = store.folder / _PACKINGS_FOLDER / cache.digest(recipe)
        is_in_cache = not (may_write_beside or (folder / packed.SUMMARY_FILE).exists())
        if is_in_cache:
            folder = cache.entry(self._cache, recipe)

        def write_if_missing() -> None:
            if not (folder / packed.SUMMARY_FILE).exists():
                if is_in_cache:
                    cache.make_entry(folder)
                packed.write_packing(store, encoder, folder)

        team.first_host_first(write_if_missing)
        return packed.PackedRows(store, encoder, folder)
