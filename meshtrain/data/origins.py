"""Where the training data comes from: a seqio task, the user's files, or random numbers.

`choose_origin` is the one place that tells them apart. A new kind of data is a subclass of `Origin`
and a branch there.

The modules of `data/tf` are imported where they are first needed, because TensorFlow takes ten
seconds and 800 MB.
"""

import abc
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from meshtrain.data.eval_sets import EvalSet, read_eval_sets
from meshtrain.data.files.example_files import ExampleFiles
from meshtrain.data.files.formats import TEXT_FIELDS, Example
from meshtrain.data.settings import Data
from meshtrain.data.source import Source
from meshtrain.data.stream import Reader, Shard, Stream
from meshtrain.data.synthetic import SYNTHETIC, SyntheticReader
from meshtrain.data.text.encoding import Encoder, feature_lengths, word_features
from meshtrain.data.text.packing import make_rows, token_features
from meshtrain.data.text.run_vocabulary import DEFAULT_VOCAB_SIZE
from meshtrain.data.text.vocabulary import Numerals, Vocabulary
from meshtrain.language.errors import UserError
from meshtrain.language.features import Features

_SYNTHETIC_EVAL_EXAMPLES = 32
_MAX_VOCABULARY_EXAMPLES = 100_000  # From each registered task, which may be far too big to scan.


def choose_origin(data: Data, features: Features, seed: int) -> "Origin":
    """The training data that the settings name. Nothing is read yet."""
    if data.train_file:
        return FileOrigin(data, features, seed)
    if data.task_name == SYNTHETIC:
        return SyntheticOrigin(data, features, seed)
    return TaskOrigin(data, features, seed)


class Origin(abc.ABC):
    """One kind of training data, and all that differs from one kind to the next."""

    def __init__(self, data: Data, features: Features, seed: int) -> None:
        self._data = data
        self._features = features
        self._seed = seed
        self._reads_tokens = bool(token_features(features))

    def source(
        self, encoder: Encoder, rows_per_shard: int, shards: int, wanted: Iterable[int]
    ) -> Source:
        """The `wanted` shards of the training batches: by default, a stream over `reader`s."""
        wanted_shards = {}
        for index in wanted:
            reader = self.reader(encoder, rows_per_shard, shards, index)
            wanted_shards[index] = Shard(reader, encoder.encode_to_rows, self._seed, index)
        return Stream(wanted_shards, rows_per_shard)

    @abc.abstractmethod
    def reader(self, encoder: Encoder, rows_per_shard: int, shards: int, index: int) -> Reader:
        """The examples of shard `index` out of `shards`, before they are encoded."""

    def identity(self) -> str:
        """Words that change when the data does. A resume compares them with the checkpoint's."""
        return f"{self._data.task_name}, split {self._data.train_split}"

    def check_files(self) -> None:  # noqa: B027
        """Refuses, at little cost, settings that name files which are not there."""

    @abc.abstractmethod
    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        """The data's vocabulary, given any that the run supplies. None if one must be trained."""

    def examples_for_vocabulary(self) -> Iterable[Example]:
        """The examples to train a vocabulary on, if `vocabulary` gives None."""
        return ()

    def eval_sets(self, encoder: Encoder) -> list[EvalSet]:
        """What to evaluate on when there is no `EVAL_FILE`."""
        return []


class SyntheticOrigin(Origin):
    """Random examples for any model."""

    def reader(self, encoder: Encoder, rows_per_shard: int, shards: int, index: int) -> Reader:
        return SyntheticReader(self._features, encoder.token_ids, rows_per_shard)

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary:
        return supplied or Numerals(self._data.vocab_size or DEFAULT_VOCAB_SIZE)

    def eval_sets(self, encoder: Encoder) -> list[EvalSet]:
        size = self._data.max_eval_examples or _SYNTHETIC_EVAL_EXAMPLES
        reader = SyntheticReader(self._features, encoder.token_ids, size)
        examples = reader.read(np.random.default_rng(self._seed))
        metrics = () if self._reads_tokens else self._data.metrics
        return [EvalSet(SYNTHETIC, examples, examples, metrics)]


class _SeqioOrigin(Origin):
    """Data that is read as a seqio task or mixture."""

    @property
    @abc.abstractmethod
    def _provider(self) -> Any:
        """The `seqio.Task` or `seqio.Mixture`. The first use imports TensorFlow."""

    def reader(self, encoder: Encoder, rows_per_shard: int, shards: int, index: int) -> Reader:
        fields: Sequence[str]
        if self._leaves_text_untokenised():
            fields = TEXT_FIELDS
        else:
            fields = sorted({*self._features, *word_features(self._features)})
        provider = self._provider  # Bad files are refused before the slow import.
        from meshtrain.data.tf.seqio_tasks import TaskReader

        split = self._data.train_split
        return TaskReader(provider, split, fields, encoder.lengths, self._seed, (index, shards))

    def _leaves_text_untokenised(self) -> bool:
        """Whether the run must tokenise. A task that does so itself has output features."""
        return self._reads_tokens and not self._provider.output_features


class TaskOrigin(_SeqioOrigin):
    """A registered task or mixture: `MIXTURE_OR_TASK_NAME`, or the config's default task."""

    @functools.cached_property
    def _provider(self) -> Any:
        from meshtrain.data.tf.seqio_tasks import find_task

        data = self._data
        assert data.task_name
        return find_task(data.task_name, data.task_modules, data.tfds_data_dir, data.cache_dirs)

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        # No default task has a vocabulary, which is known without importing TensorFlow.
        is_default_task = not self._data.task
        if is_default_task or self._leaves_text_untokenised():
            return supplied
        if self._data.vocabulary:
            raise UserError(f"the task {self._data.task} has a vocabulary; unset VOCABULARY")
        from meshtrain.data.tf.task_vocabulary import TaskVocabulary

        return TaskVocabulary(self._provider, word_features(self._features))

    def examples_for_vocabulary(self) -> Iterator[Example]:
        from meshtrain.data.tf.seqio_tasks import examples_of, tasks_with

        split, lengths = self._data.train_split, feature_lengths(self._features)
        for task in tasks_with(self._provider, split):
            examples = examples_of(task, split, lengths, seed=0)
            yield from itertools.islice(examples, _MAX_VOCABULARY_EXAMPLES)

    def eval_sets(self, encoder: Encoder) -> list[EvalSet]:
        from meshtrain.data.tf.seqio_tasks import tasks_with

        tasks = {task.name: task for task in tasks_with(self._provider, self._data.eval_split)}
        return read_eval_sets(tasks, self._data, encoder, self._seed)


class FileOrigin(_SeqioOrigin):
    """The files of `TRAIN_FILE`."""

    def __init__(self, data: Data, features: Features, seed: int) -> None:
        super().__init__(data, features, seed)
        assert data.train_file
        self._files = example_files(data.train_file, "TRAIN_FILE", data, features)

    @functools.cached_property
    def _provider(self) -> Any:
        return self._files.task(self._data.train_split, self._data.metrics)

    def identity(self) -> str:
        return self._files.summary()

    def check_files(self) -> None:
        self._files.paths()

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        if supplied or not self._files.hold_ids:
            return supplied
        if not self._data.vocab_size:
            raise UserError("TRAIN_FILE holds ids; give their VOCABULARY, or its VOCAB_SIZE")
        return Numerals(self._data.vocab_size)

    def examples_for_vocabulary(self) -> Iterable[Example]:
        return self._files.records


def example_files(
    patterns: str | Sequence[str], setting: str, data: Data, features: Features
) -> ExampleFiles:
    """The files that `setting` names, to be read in the run's format and checked for its model."""

    def read(path: epath.Path) -> Iterator[Example]:
        if data.objective is None:
            return data.files.examples(path, True, True)
        return data.files.examples(path, data.objective.takes_text, data.objective.takes_pairs)

    def check(examples: Sequence[Example]) -> None:
        # Making rows finds arrays of the wrong shape or range. Text has no vocabulary yet.
        if not token_features(features):
            make_rows(examples, features, None, data.pack)

    return ExampleFiles(patterns, setting, read, check)
