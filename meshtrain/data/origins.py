"""Where the training data comes from: a seqio task, files of arrays, or random numbers.

`corpus.choose_origin` is the one place that tells them apart. A new kind of data is a subclass of
`Origin` and a branch there. Files of text have theirs in `store/origin.py`.

The modules of `data/tf` are imported where they are first needed, because TensorFlow takes ten
seconds and 800 MB.
"""

import abc
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from meshtrain.data.eval_sets import EvalSet, read_eval_sets
from meshtrain.data.files.example_files import example_files
from meshtrain.data.files.formats import TEXT_FIELDS, Example
from meshtrain.data.findings import Findings
from meshtrain.data.rows.packing import Rows
from meshtrain.data.rows.synthetic import SYNTHETIC, SyntheticReader
from meshtrain.data.settings import Data
from meshtrain.data.source import Source, SourceSize, Team
from meshtrain.data.text.damage import Damage, damage_to
from meshtrain.data.text.encoding import Encoder, word_features
from meshtrain.data.text.run_vocabulary import DEFAULT_VOCAB_SIZE, train_vocabulary
from meshtrain.data.text.vocabulary import Numerals, Vocabulary
from meshtrain.language.errors import UserError

if TYPE_CHECKING:
    from meshtrain.data.seqio.shards import Reader

# In the identity of text that is not batched as format 1 batched it. See `format_1.py`.
DATA_FORMAT = {"data format": 2}

_SYNTHETIC_EVAL_EXAMPLES = 32
_SAMPLED_EXAMPLES = 500
_MAX_VOCABULARY_EXAMPLES = 100_000  # From each registered task, which may be far too big to scan.


class Origin(abc.ABC):
    """One kind of training data, and all that differs from one kind to the next."""

    def __init__(self, data: Data, encoder: Encoder, seed: int) -> None:
        self.data = data
        self.encoder = encoder
        self.seed = seed

    def make_ready(self, team: Team) -> None:  # noqa: B027
        """Does with the other hosts any work that each would otherwise do alone, on first use."""

    @abc.abstractmethod
    def source(self, rows_per_shard: int, shards: int, wanted: Iterable[int]) -> Source:
        """The `wanted` shards of the training batches."""

    @abc.abstractmethod
    def sample(self, least_examples: int, batch_size: int) -> tuple[list[Example], Rows]:
        """The first tokenised examples, and the rows that they fill."""

    def sizes(self) -> list[SourceSize]:
        """The size of each source, or nothing if that is not known."""
        return []

    def damage(self) -> list[Damage]:
        """What each source loses as it is tokenised and trimmed."""
        return []

    def findings(self) -> list[Findings]:
        """What each source's files have that does not reach the model."""
        return []

    def identity(self) -> dict[str, Any]:
        """Facts that change when the data does. A resume compares them with the checkpoint's."""
        return {"training data": f"{self.data.task_name}, split {self.data.train_split}"}

    def check_files(self) -> None:  # noqa: B027
        """Refuses, at little cost, settings that name files which are not there."""

    @abc.abstractmethod
    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        """The data's vocabulary, given any that the run supplies. None if one must be trained."""

    def train_vocabulary(self, size: int, symbols: Sequence[str]) -> Vocabulary:
        """A new vocabulary of the data's text. It is called if `vocabulary` gives None."""
        raise NotImplementedError

    def eval_sets(self) -> list[EvalSet]:
        """What to evaluate on when there is no `EVAL_FILE`."""
        return []


class NoOrigin(Origin):
    """The lack of training data, which a trained model can predict and be evaluated without."""

    def source(self, rows_per_shard: int, shards: int, wanted: Iterable[int]) -> Source:
        self.check_files()

    def sample(self, least_examples: int, batch_size: int) -> tuple[list[Example], Rows]:
        self.check_files()

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        return supplied

    def train_vocabulary(self, size: int, symbols: Sequence[str]) -> Vocabulary:
        self.check_files()

    def check_files(self) -> NoReturn:
        raise UserError("there is no data; set MIXTURE_OR_TASK_NAME or TRAIN_FILE")


class _ReaderOrigin(Origin):
    """Data that each shard reads in order, from a `Reader` of its own."""

    fills_rows = False  # Whether a shard holds examples until they fill their rows.

    @abc.abstractmethod
    def reader(self, rows_per_shard: int, shards: int, index: int) -> "Reader":
        """The examples of shard `index` out of `shards`, before they are encoded."""

    def source(self, rows_per_shard: int, shards: int, wanted: Iterable[int]) -> Source:
        from meshtrain.data.seqio.shards import Shard, Stream

        by_index = {}
        for index in wanted:
            reader = self.reader(rows_per_shard, shards, index)
            by_index[index] = Shard(reader, self.encoder, self.seed, index, self.fills_rows)
        return Stream(by_index, rows_per_shard)

    def sample(self, least_examples: int, batch_size: int) -> tuple[list[Example], Rows]:
        examples = self._first_examples(least_examples, batch_size)
        return examples, self.source(batch_size, shards=1, wanted=[0]).read()[0]

    def _first_examples(self, least_examples: int, batch_size: int) -> list[Example]:
        reader, rng = self.reader(batch_size, shards=1, index=0), np.random.default_rng(self.seed)
        examples: list[Example] = []
        while len(examples) < least_examples:
            examples += self.encoder.encode(reader.read(rng), rng)
            if not examples:
                raise UserError(
                    "the training data gives no examples; its texts are empty or too short"
                )
        return examples


class SyntheticOrigin(_ReaderOrigin):
    """Random examples for any model."""

    def reader(self, rows_per_shard: int, shards: int, index: int) -> "Reader":
        return SyntheticReader(self.encoder.features, self.encoder.token_ids, rows_per_shard)

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary:
        return supplied or Numerals(self.data.vocab_size or DEFAULT_VOCAB_SIZE)

    def eval_sets(self) -> list[EvalSet]:
        size = self.data.max_eval_examples or _SYNTHETIC_EVAL_EXAMPLES
        reader = SyntheticReader(self.encoder.features, self.encoder.token_ids, size)
        examples = reader.read(np.random.default_rng(self.seed))
        metrics = () if self.encoder.token_features else self.data.metrics
        return [EvalSet(SYNTHETIC, examples, examples, metrics)]


class _SeqioOrigin(_ReaderOrigin):
    """Data that is read as a seqio task or mixture."""

    tfds_may_cache = False

    @property
    @abc.abstractmethod
    def _provider(self) -> Any:
        """The `seqio.Task` or `seqio.Mixture`. The first use imports TensorFlow."""

    def reader(self, rows_per_shard: int, shards: int, index: int) -> "Reader":
        fields: Sequence[str]
        if self._leaves_text_untokenised():
            fields = TEXT_FIELDS
        else:
            fields = sorted({*self.encoder.features, *word_features(self.encoder.features)})
        provider = self._provider  # Bad files are refused before the slow import.
        from meshtrain.data.seqio.tasks import TaskReader

        split, lengths, shard = self.data.train_split, self.encoder.lengths, (index, shards)
        return TaskReader(provider, split, fields, lengths, self.seed, shard, self.tfds_may_cache)

    def damage(self) -> list[Damage]:
        if not self.encoder.token_features:
            return []
        examples = self._first_examples(_SAMPLED_EXAMPLES, batch_size=1)
        return [damage_to(f"the start of {self._provider.name}", examples, self.encoder)]

    def _leaves_text_untokenised(self) -> bool:
        """Whether the run must tokenise. A task that does so itself has output features."""
        return bool(self.encoder.token_features) and not self._provider.output_features


class TaskOrigin(_SeqioOrigin):
    """A registered task or mixture: `MIXTURE_OR_TASK_NAME`, or the config's default task."""

    fills_rows = True

    def identity(self) -> dict[str, Any]:
        return super().identity() | DATA_FORMAT

    @functools.cached_property
    def _provider(self) -> Any:
        from meshtrain.data.seqio.tasks import find_task

        data = self.data
        assert data.task_name
        return find_task(data.task_name, data.task_modules, data.tfds_data_dir, data.cache_dirs)

    def sizes(self) -> list[SourceSize]:
        """A task of arrays has a row for each example, if it has no preprocessor that drops any."""
        if self.encoder.token_features:
            return []
        from meshtrain.data.seqio.tasks import example_count

        count = example_count(self._provider, self.data.train_split)
        return [SourceSize(self._provider.name, count, rows=count, tokens=0)] if count else []

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        # No default task has a vocabulary, which is known without importing TensorFlow.
        is_default_task = not self.data.task
        if is_default_task or self._leaves_text_untokenised():
            return supplied
        if self.data.vocabulary:
            raise UserError(f"the task {self.data.task} has a vocabulary; unset VOCABULARY")
        from meshtrain.data.seqio.task_vocabulary import TaskVocabulary

        return TaskVocabulary(self._provider, word_features(self.encoder.features))

    def train_vocabulary(self, size: int, symbols: Sequence[str]) -> Vocabulary:
        return train_vocabulary(self._examples_for_vocabulary(), size, symbols)

    def _examples_for_vocabulary(self) -> Iterator[Example]:
        from meshtrain.data.seqio.tasks import examples_of, tasks_with

        split, lengths = self.data.train_split, self.encoder.lengths
        for task in tasks_with(self._provider, split):
            examples = examples_of(task, split, lengths, seed=0)
            yield from itertools.islice(examples, _MAX_VOCABULARY_EXAMPLES)

    def eval_sets(self) -> list[EvalSet]:
        from meshtrain.data.seqio.tasks import tasks_with

        tasks = {task.name: task for task in tasks_with(self._provider, self.data.eval_split)}
        return read_eval_sets(tasks, self.data, self.encoder, self.seed)


class FileOrigin(_SeqioOrigin):
    """The files of `TRAIN_FILE`, where no store serves: arrays, such as images and click logs."""

    def __init__(self, data: Data, encoder: Encoder, seed: int) -> None:
        super().__init__(data, encoder, seed)
        assert data.train_file
        if isinstance(data.train_file, Mapping):
            raise UserError("TRAIN_FILE takes weights only for text and ids; list these files")
        self._files = example_files(data.train_file, "TRAIN_FILE", data, encoder.features)

    @functools.cached_property
    def _provider(self) -> Any:
        return self._files.task(self.data.train_split)

    def sizes(self) -> list[SourceSize]:
        if self.encoder.token_features:  # How many rows they fill is not known.
            return []
        count = len(self._files.records)
        return [SourceSize(", ".join(self._files.patterns), count, rows=count, tokens=0)]

    def findings(self) -> list[Findings]:
        return [self._files.findings]

    def identity(self) -> dict[str, Any]:
        return {"training data": self._files.summary()}

    def check_files(self) -> None:
        self._files.paths()

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        if supplied or not self._files.hold_ids:
            return supplied
        return vocabulary_of_ids(self.data)

    def train_vocabulary(self, size: int, symbols: Sequence[str]) -> Vocabulary:
        return train_vocabulary(self._files.records, size, symbols)


def vocabulary_of_ids(data: Data) -> Vocabulary:
    """The vocabulary of files of ids that come with no tokenizer."""
    if not data.vocab_size:
        raise UserError("TRAIN_FILE holds ids; give their VOCABULARY, or its VOCAB_SIZE")
    return Numerals(data.vocab_size)
