"""A run's data, joined to its model's features and its vocabulary."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from meshtrain.data.files.example_files import ExampleFiles, batched
from meshtrain.data.files.formats import Example
from meshtrain.data.files.records import Records
from meshtrain.data.settings import Data
from meshtrain.data.stream import Reader, Shard, Stream
from meshtrain.data.synthetic import SYNTHETIC, SyntheticReader
from meshtrain.data.text import packing
from meshtrain.data.text.vocabulary import (
    MASK,
    Numerals,
    Vocabulary,
    train_sentencepiece,
    trained_token_ids,
)
from meshtrain.language.errors import UserError
from meshtrain.language.features import Features, TokenIds, row_arrays

DEFAULT_VOCAB_SIZE = 1024
_SYNTHETIC_EXAMPLES = 32
_EVAL_CHUNK = 128
_TEXT_FIELDS = ("text", "inputs", "targets")
_MAX_VOCABULARY_EXAMPLES = 100_000  # From each registered task, which may be far too big to scan.

logger = logging.getLogger(__name__)


def _seqio() -> ModuleType:
    """Imported on first use, as TensorFlow takes ten seconds and 800 MB."""
    from meshtrain.data.tf import seqio_tasks

    return seqio_tasks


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
        self._train_files = self._files(data.train_file, "TRAIN_FILE")
        self._eval_files = self._files(data.eval_file, "EVAL_FILE")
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

    @property
    def trains_vocabulary(self) -> bool:
        """Whether the model reads tokens, and nothing gives a vocabulary for them."""
        return bool(self._tokens) and self._existing_vocabulary is None

    def vocabulary_files(self) -> dict[str, bytes]:
        """What a run's folder keeps of the vocabulary."""
        return self.vocabulary.files() if self._tokens else {}

    def check_files(self, training: bool) -> None:
        if training and self._train_files:
            self._train_files.paths()
        if self._eval_files:
            self._eval_files.paths()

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
        if self._eval_files:
            name = ",".join(path.name for path in self._eval_files.paths()[:3])
            tasks = {name: self._eval_files.task(data.eval_split, data.metrics)}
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
            chunks = batched(originals, _EVAL_CHUNK)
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
        texts = {name for name in _TEXT_FIELDS if isinstance(first.get(name), str)}
        texts |= first.keys() & {"text"}  # Even as ids, a document has yet to be cut and framed.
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
        task = f"{data.task_name}, split {data.train_split}"
        source = self._train_files.summary() if self._train_files else task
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
        if self._train_files:
            return self._train_files.task(data.train_split, data.metrics)
        return _seqio().find_task(
            data.task_name, data.task_modules, data.tfds_data_dir, data.cache_dirs
        )

    @functools.cached_property
    def _existing_vocabulary(self) -> Vocabulary | None:
        vocabulary = self._given_vocabulary
        if self._is_synthetic:
            vocabulary = vocabulary or Numerals(self.data.vocab_size or DEFAULT_VOCAB_SIZE)
        elif not vocabulary and self._train_files and self._train_files.hold_ids:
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
        if self._train_files:
            examples: Iterable[Example] = self._train_files.records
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

    def _files(self, patterns: str | Sequence[str] | None, setting: str) -> ExampleFiles | None:
        if not patterns:
            return None
        objective = self.data.objective
        takes = (objective.takes_text, objective.takes_pairs) if objective else (True, True)
        return ExampleFiles(
            patterns,
            setting,
            read=lambda path: self.data.files.examples(path, *takes),
            check=lambda examples: self._tokens or self.rows(examples),
        )
