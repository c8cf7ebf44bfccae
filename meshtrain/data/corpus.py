"""A run's data, joined to its model's features and its vocabulary."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from etils import epath

from meshtrain.data import packing
from meshtrain.data.formats import Example
from meshtrain.data.paths import find_files
from meshtrain.data.records import Records
from meshtrain.data.settings import Data
from meshtrain.data.stream import Reader, Shard, Stream
from meshtrain.data.synthetic import SYNTHETIC, SyntheticReader
from meshtrain.data.vocabulary import (
    MASK,
    Numerals,
    Vocabulary,
    train_sentencepiece,
    trained_token_ids,
)
from meshtrain.language.errors import UserError, located
from meshtrain.language.features import Features, TokenIds, row_arrays

DEFAULT_VOCAB_SIZE = 1024
_SYNTHETIC_EXAMPLES = 32
_EVAL_CHUNK = 128
_TEXT_FIELDS = ("text", "inputs", "targets")
_MAX_VOCABULARY_EXAMPLES = 100_000  # From each registered task, which may be far too big to scan.

logger = logging.getLogger(__name__)


def _seqio() -> ModuleType:
    """Imported on first use, as TensorFlow takes ten seconds and 800 MB."""
    from meshtrain.data import seqio_tasks

    return seqio_tasks


def _token_files(patterns: str | Sequence[str] | None, setting: str) -> list[epath.Path]:
    """The files, if they are named as TFRecords."""
    names = [patterns] if isinstance(patterns, str) else patterns or []
    are_records = names and all(".tfrecord" in epath.Path(name).name for name in names)
    return find_files(names, setting) if are_records else []


@dataclasses.dataclass(frozen=True)
class EvalSet:
    name: str
    originals: Sequence[Example]  # As the task gave them.
    examples: Sequence[Example]  # As the model reads them.
    # As in seqio: functions of (targets, predictions), and of (targets, scores).
    predict_metrics: Sequence[Callable[..., Any]] = ()
    score_metrics: Sequence[Callable[..., Any]] = ()
    postprocess: Callable[..., Any] = lambda output, **_: output


class Corpus:
    """Nothing is read until a method needs it.

    Args:
        vocabulary: For text that the task leaves untokenised. If None, one is trained.
    """

    def __init__(
        self, data: Data, features: Features, vocabulary: Vocabulary | None, seed: int
    ) -> None:
        self.data, self.features, self.seed = data, features, seed
        self._given_vocabulary = vocabulary
        self._spooled: dict[str, Records] = {}
        self._checksums: dict[str, int] = {}
        self._tokens = packing.token_features(features)
        self._fields = sorted({*features, *self.word_features})
        self._lengths = {
            part: feature.length.size
            for name, feature in self._tokens.items()
            for part in (name, feature.prefix)
            if part
        }

    @functools.cached_property
    def token_ids(self) -> TokenIds | None:
        """What the model is told of the vocabulary. Finding it out reads no examples."""
        if not self._tokens:
            return None
        if self._existing_vocabulary is None:
            return trained_token_ids(self.data.vocab_size or DEFAULT_VOCAB_SIZE)
        ids = self._existing_vocabulary.token_ids
        if self.data.vocab_size is None:
            return ids
        if ids.size > self.data.vocab_size:
            raise UserError(
                f"the tokenizer has {ids.size} tokens, but the model's vocabulary has only "
                f"{self.data.vocab_size} (VOCAB_SIZE). Use the model's own tokenizer or, for a new "
                f"model, set VOCAB_SIZE = {ids.size}."
            )
        return dataclasses.replace(ids, size=self.data.vocab_size)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        if self._existing_vocabulary:
            return self._existing_vocabulary
        assert self.token_ids
        logger.info("Training a SentencePiece vocabulary of %d pieces.", self.token_ids.size)
        return train_sentencepiece(self._training_texts(), self.token_ids.size, self._symbols)

    def check_files(self, training: bool) -> None:
        if training and self.data.train_file:
            find_files(self.data.train_file, "TRAIN_FILE")
        if self.data.eval_file:
            find_files(self.data.eval_file, "EVAL_FILE")

    def stream(self, batch_size: int, shards: int, wanted: Iterable[int] | None = None) -> Stream:
        """The training stream, or just the `wanted` shards of it."""
        rows = batch_size // shards
        indices = range(shards) if wanted is None else wanted

        def convert(chunk: list[Example], rng: np.random.Generator) -> packing.Rows:
            return self.rows(self.encode(chunk, rng))

        return Stream(
            {i: Shard(self.reader(i, shards, rows), convert, self.seed, i) for i in indices}, rows
        )

    def reader(self, index: int, shards: int, rows: int) -> Reader:
        if self._is_synthetic:
            return SyntheticReader(self.features, self.token_ids, rows)
        fields = _TEXT_FIELDS if self._is_text(self._provider) else self._fields
        return _seqio().TaskReader(
            self._provider, self.data.train_split, fields, self._lengths, self.seed, (index, shards)
        )

    def eval_sets(self) -> list[EvalSet]:
        """One set for `EVAL_FILE`, or else for each task that has the evaluation split."""
        data, rng = self.data, np.random.default_rng(self.seed)
        if data.eval_file:
            name = ",".join(path.name for path in find_files(data.eval_file, "EVAL_FILE")[:3])
            tasks = {name: self._file_task(data.eval_file, "EVAL_FILE", data.eval_split)}
        elif self._is_synthetic:
            size = data.max_eval_examples or _SYNTHETIC_EXAMPLES
            drawn = SyntheticReader(self.features, self.token_ids, size).read(rng)
            return [EvalSet(SYNTHETIC, drawn, drawn, () if self._tokens else data.metrics)]
        elif data.train_file:
            return []
        else:
            tasks = {
                task.name: task for task in _seqio().tasks_with(self._provider, data.eval_split)
            }
        sets = []
        for name, task in tasks.items():
            every = _seqio().examples_of(task, data.eval_split, self._lengths, self.seed)
            originals = Records(itertools.islice(every, data.max_eval_examples))
            unread = iter(originals)
            chunks = iter(lambda: list(itertools.islice(unread, _EVAL_CHUNK)), [])  # noqa: B023
            encoded = (example for chunk in chunks for example in self.encode(chunk, rng))
            if not (examples := Records(itertools.islice(encoded, data.max_eval_examples))):
                raise UserError(f"{name} has no examples to evaluate on")
            metrics = task.predict_metric_fns, task.score_metric_fns
            if sum(map(len, metrics)) < len(task.metric_objs):
                raise UserError(
                    f"the metrics of {name} must be functions of (targets, predictions) or of "
                    "(targets, scores)"
                )
            sets.append(EvalSet(name, originals, examples, *metrics, task.postprocess_fn))
        return sets

    def encode(self, examples: Sequence[Example], rng: np.random.Generator) -> list[Example]:
        """Tokenises examples of text. Others are returned as they are."""
        first = examples[0] if examples else {}
        texts = {name for name in _TEXT_FIELDS if isinstance(first.get(name), str)} | {
            "text"
        } & first.keys()
        if not self._tokens or not texts or self._tokens.keys() <= first.keys() - texts:
            return list(examples)
        if (objective := self.data.objective) is None:
            raise UserError("the data is text, so Data.objective must say how to tokenise it")
        if "inputs" in texts and "targets" in first:
            return objective.from_pairs(examples, self.vocabulary)
        field = "text" if "text" in texts else texts.pop()
        if isinstance(first[field], str):
            encoded = self.vocabulary.encode([example[field] for example in examples])
        else:
            encoded = [example[field].tolist() for example in examples]
        return [
            example
            for ids in encoded
            for example in objective.from_text(ids, self.vocabulary, self._lengths, rng)
        ]

    def rows(self, examples: Sequence[Example]) -> packing.Rows:
        """Training rows for tokenised examples."""
        if not examples:
            return {}
        return packing.make_rows(examples, self.features, self.token_ids, self.data.pack)

    @property
    def word_features(self) -> list[str]:
        """The features whose ids are the vocabulary's."""
        words = {name: f for name, f in self._tokens.items() if f.limit is None}
        return [*words, *(feature.prefix for feature in words.values() if feature.prefix)]

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a saved position in the stream to mean the same."""
        data = self.data
        if paths := _token_files(data.train_file, "TRAIN_FILE"):
            source = f"{len(paths)} file(s) of {sum(path.stat().length for path in paths):,} bytes"
        elif data.train_file:
            records = self._records(data.train_file, "TRAIN_FILE")
            source = f"{len(records)} examples with checksum {self._checksums['TRAIN_FILE']:08x}"
        else:
            source = f"{data.task_name}, split {data.train_split}"
        arrays = {name: str(shape) for name, (shape, _) in row_arrays(self.features).items()}
        shapes = {f"feature {name}": arrays[name] for name in self.features}
        return {"training data": source, "packing": data.pack, "RANDOM_SEED": self.seed} | shapes

    @property
    def _is_synthetic(self) -> bool:
        return self.data.task_name == SYNTHETIC

    @property
    def _symbols(self) -> Sequence[str]:
        return self.data.objective.symbols if self.data.objective else ()

    def _is_text(self, provider: Any) -> bool:
        return bool(self._tokens) and not provider.output_features

    @functools.cached_property
    def _provider(self) -> Any:
        data = self.data
        if data.train_file:
            return self._file_task(data.train_file, "TRAIN_FILE", data.train_split)
        return _seqio().find_task(
            data.task_name, data.task_modules, data.tfds_data_dir, data.cache_dirs
        )

    @functools.cached_property
    def _existing_vocabulary(self) -> Vocabulary | None:
        vocabulary = self._given_vocabulary
        if self._is_synthetic:
            vocabulary = vocabulary or Numerals(self.data.vocab_size or DEFAULT_VOCAB_SIZE)
        elif not vocabulary and _token_files(self.data.train_file, "TRAIN_FILE"):
            if not self.data.vocab_size:
                raise UserError("TRAIN_FILE holds ids; give their VOCABULARY, or its VOCAB_SIZE")
            vocabulary = Numerals(self.data.vocab_size)
        # Other files and default tasks are text, which is known without importing TensorFlow.
        elif self.data.task and not self._is_text(self._provider):
            if self.data.vocabulary:
                raise UserError(f"the task {self.data.task} has a vocabulary; unset VOCABULARY")
            vocabulary = _seqio().TaskVocabulary(self._provider, self.word_features)
        if vocabulary and MASK in self._symbols:
            vocabulary.reserve_mask()
        return vocabulary

    def _training_texts(self) -> Iterator[str]:
        if self.data.train_file:
            examples: Iterable[Example] = self._records(self.data.train_file, "TRAIN_FILE")
        else:
            split = self.data.train_split
            examples = itertools.chain.from_iterable(
                itertools.islice(
                    _seqio().examples_of(task, split, self._lengths, 0), _MAX_VOCABULARY_EXAMPLES
                )
                for task in _seqio().tasks_with(self._provider, split)
            )
        for example in examples:
            yield from (
                example[name] for name in _TEXT_FIELDS if isinstance(example.get(name), str)
            )

    def _file_task(self, patterns: str | Sequence[str], setting: str, split: str) -> Any:
        if paths := _token_files(patterns, setting):
            from meshtrain.data.token_files import token_task

            return token_task(setting, paths, split)
        records = self._records(patterns, setting)
        metrics = () if "text" in records[0] else self.data.metrics
        return _seqio().example_task(setting, {split: lambda: records}, metric_fns=metrics)

    def _records(self, patterns: str | Sequence[str], setting: str) -> Records:
        """Reads the files once, which also finds every fault in them before training starts."""
        if setting not in self._spooled:
            paths = find_files(patterns, setting)
            records, checksum = Records(), 0
            for example in self._file_examples(paths):
                records.append(example)
                for value in example.values():
                    content = value.encode() if isinstance(value, str) else value.tobytes()
                    checksum = zlib.crc32(content, checksum)
            self._spooled[setting], self._checksums[setting] = records, checksum
            if not self._spooled[setting]:
                raise UserError(f"{setting} holds no examples: {', '.join(map(str, paths[:3]))}")
        return self._spooled[setting]

    def _file_examples(self, paths: Sequence[epath.Path]) -> Iterator[Example]:
        objective, form = self.data.objective, None
        takes = (objective.takes_text, objective.takes_pairs) if objective else (True, True)
        for path in paths:
            for example in self.data.files.examples(path, *takes):
                own = {name: getattr(value, "shape", "text") for name, value in example.items()}
                if form is None and not self._tokens:
                    with located(path):
                        self.rows([example])
                if own != (form := form or own):
                    raise UserError(
                        f"{paths[0]} and {path} must hold the same kind of example, "
                        f"not {form} and {own}"
                    )
                yield example
