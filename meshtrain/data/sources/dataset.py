"""The datasets whose rows are a function of the seed and the step: files, and random numbers."""

import abc
import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from etils import epath

from meshtrain.data.dataset import Dataset, SourceSize, Stream
from meshtrain.data.eval_sets import EvalSet
from meshtrain.data.identity import Content, SourceIdentity
from meshtrain.data.rows.packing import Rows
from meshtrain.data.rows.prompts import PromptRows, share_columns
from meshtrain.data.rows.stream import IndexedStream, Mixture, RowSequence, Share, row_shares
from meshtrain.data.rows.synthetic import RandomRows, random_examples
from meshtrain.data.settings import SYNTHETIC, Data
from meshtrain.data.sources.file_set import FileSet
from meshtrain.data.sources.measuring import warn_of_joined_tokens
from meshtrain.data.sources.prepared import PreparedFolder, is_prepared
from meshtrain.data.sources.source import CopiedSource, OpenSource, Source
from meshtrain.data.sources.text import TextSource
from meshtrain.data.store import cache
from meshtrain.data.store.hosts import Hosts
from meshtrain.data.text.documents import Example
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.run_vocabulary import DEFAULT_VOCAB_SIZE
from meshtrain.data.text.vocabulary import (
    SENTENCEPIECE_FILE,
    Numerals,
    SentencePiece,
    Vocabulary,
    train_sentencepiece,
)
from meshtrain.language.errors import UserError
from meshtrain.paths import is_in_bucket, write_bytes

_SYNTHETIC_EVAL_EXAMPLES = 32


class IndexedDataset(Dataset):
    def __init__(self, data: Data, encoder: Encoder, seed: int) -> None:
        self._data, self._encoder, self._seed = data, encoder, seed

    @abc.abstractmethod
    def _sequence(self, batch_size: int, shards: int) -> RowSequence: ...

    def stream(self, batch_size: int, shards: int, wanted: Iterable[int], step: int = 0) -> Stream:
        return IndexedStream(self._sequence(batch_size, shards), batch_size, shards, wanted, step)

    def sample(self, least_examples: int, batch_size: int) -> tuple[list[Example], Rows]:
        sequence, rows = self._sequence(batch_size, shards=1).from_step(0, 0), 0
        examples: list[Example] = []
        while len(examples) < least_examples:
            examples += sequence.examples(np.arange(rows, rows := rows + batch_size))
        return examples, sequence.read(np.arange(rows))


class SyntheticDataset(IndexedDataset):
    """Random examples for any model."""

    def _sequence(self, batch_size: int, shards: int) -> RowSequence:
        encoder = self._encoder
        return RandomRows(encoder.features, encoder.token_ids, self._seed, batch_size, shards)

    def content(self) -> Content:
        return Content(task=SYNTHETIC, split=self._data.train_split)

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary:
        return supplied or Numerals(self._data.vocab_size or DEFAULT_VOCAB_SIZE)

    def eval_sets(self) -> list[EvalSet]:
        encoder, size = self._encoder, self._data.max_eval_examples or _SYNTHETIC_EVAL_EXAMPLES
        rng = np.random.default_rng(self._seed)
        examples = random_examples(encoder.features, encoder.token_ids, size, rng)
        metrics = () if encoder.token_features else self._data.metrics
        return [EvalSet(SYNTHETIC, examples, examples, metrics)]


class FileDataset(IndexedDataset):
    """The mixture of the sources of `TRAIN_FILE`. With none, a model can still predict.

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
        is_in_buckets = all(map(is_in_bucket, [model_dir, *data.train_patterns]))
        self._cache = cache.cache_folder(f"{model_dir}/stores" if is_in_buckets else None)
        self._opened: list[OpenSource] = []

    @functools.cached_property
    def sources(self) -> list[Source]:
        if not self._data.train_sources:
            raise UserError("there is no data; set MIXTURE_OR_TASK_NAME or TRAIN_FILE")
        return [self._source(patterns) for patterns, _ in self._data.train_sources]

    def _source(self, patterns: Sequence[str]) -> Source:
        file_format, encoder = self._data.files, self._encoder
        if prepared := next(filter(is_prepared, patterns), None):
            if len(patterns) > 1:
                raise UserError(
                    f"TRAIN_FILE lists the prepared folder {prepared} among others. Give each "
                    f"its share of the tokens, as in {dict.fromkeys(patterns, 1)}."
                )
            return PreparedFolder(prepared, file_format, encoder, self._cache)
        files = FileSet(patterns, "TRAIN_FILE", file_format, encoder)
        if files.hold_ids or (encoder.token_features and file_format.gives == "documents"):
            return TextSource(files, encoder, self._cache)
        return CopiedSource(files, encoder)

    def check(self) -> None:
        has_files = any(source.files for source in self.sources)
        for source in self.sources:
            if isinstance(source, PreparedFolder) and self._is_strict:
                is_for_eval = bool(self._data.eval_file) and source.store.fields == ["text"]
                source.check_settings(has_other_readers=has_files or is_for_eval)

    def make_ready(self, hosts: Hosts) -> None:
        if not self._opened:
            self._opened = [self._checked(source.open(hosts)) for source in self.sources]
            share_columns([x.rows for x in self._opened if isinstance(x.rows, PromptRows)])

    def prepare(self, folder: epath.Path, hosts: Hosts) -> SourceSize:
        """Writes the store of `TRAIN_FILE` to a folder, with any packing that this run needs."""
        source, *others = self.sources
        if others or not isinstance(source, TextSource):
            raise UserError(
                "--mode=prepare takes the text or ids of one source. Prepare each into a folder of "
                "its own, and then train with TRAIN_FILE = {'one_folder': 3, 'another': 1}. Arrays "
                "and the prompts of a method that samples need no preparing."
            )
        self._opened = [self._checked(source.prepare(folder, hosts))]
        return self.sizes()[0]

    def _checked(self, source: OpenSource) -> OpenSource:
        if self._is_strict and not self._data.allow_dropped_parts:
            source.findings.check(source.name)
        return source

    @property
    def opened(self) -> list[OpenSource]:
        self.make_ready(Hosts())
        return self._opened

    def _weights_at(self, step: int) -> list[float]:
        return [source.weight_at(step) for source in self._data.train_sources]

    def _sequence(self, batch_size: int, shards: int) -> RowSequence:
        sources = dict(zip(self.content().keys, (x.rows for x in self.opened), strict=True))
        return Mixture(sources, self._weights_at, self._data.weight_changes, self._seed)

    def sizes(self, step: int = 0) -> list[SourceSize]:
        weighted = zip(self.opened, self._weights_at(step), strict=True)
        shares = row_shares(Share(weight, x.rows.count, x.rows.tokens) for x, weight in weighted)
        return [
            SourceSize(x.name, x.examples, x.rows.count, x.rows.tokens, share)
            for x, share in zip(self.opened, shares, strict=True)
        ]

    def content(self) -> Content:
        return Content(
            sources=[
                SourceIdentity(checksum=x.checksum, examples=x.examples, weights=names.weights)
                for x, names in zip(self.opened, self._data.train_sources, strict=True)
            ]
        )

    def warn(self) -> None:
        for source, opened in zip(self.sources, self.opened, strict=True):
            opened.findings.warn()
            opened.rows.shortfall.warn(opened.name, opened.examples, self._encoder.features)
            if source.files and opened.holds_pairs:
                warn_of_joined_tokens(source.files, self._encoder)

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        if supplied or not self._data.train_file:
            return supplied
        if prepared := [x for x in self.sources if isinstance(x, PreparedFolder)]:
            return prepared[0].vocabulary()
        if not any(source.files and source.files.hold_ids for source in self.sources):
            return None
        if not self._data.vocab_size:
            raise UserError("TRAIN_FILE holds ids; give their VOCABULARY, or its VOCAB_SIZE")
        return Numerals(self._data.vocab_size)

    def train_vocabulary(self, size: int, symbols: Sequence[str]) -> Vocabulary:
        """The vocabulary is kept in the cache too, since training it reads every file."""
        sources = [source for source in self.sources if isinstance(source, TextSource)]
        if self._data.files.gives == "prompts":
            raise UserError("prompts are too little for a vocabulary; set PRETRAINED or VOCABULARY")
        key = [source.reading for source in sources], size, symbols
        path = cache.entry(self._cache, key) / SENTENCEPIECE_FILE
        with cache.writing_to_cache(self._cache):
            if not path.exists():
                cache.make_entry(path.parent)
                records = itertools.chain.from_iterable(x.files.records() for x in sources)
                texts = (text for x in records if not isinstance(x, dict) for text in x.texts)
                write_bytes(path, train_sentencepiece(texts, size, symbols).model)
            return SentencePiece(path.read_bytes())
