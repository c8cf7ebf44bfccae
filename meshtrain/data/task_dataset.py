"""A seqio task or mixture as a run's training data.

The modules of `data/seqio` are imported where they are first needed, because TensorFlow takes ten
seconds and 800 MB.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from meshtrain.data.dataset import Dataset, SourceSize, Stream
from meshtrain.data.eval_sets import EvalSet, read_eval_set, unknown_metric_error
from meshtrain.data.identity import Content
from meshtrain.data.rows.packing import Rows, is_truncated
from meshtrain.data.rows.truncation import Shortfall
from meshtrain.data.settings import Data
from meshtrain.data.text.documents import Example
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.vocabulary import Vocabulary, train_sentencepiece
from meshtrain.language.errors import UserError
from meshtrain.language.features import word_features

_SAMPLED_EXAMPLES = 500
_MAX_VOCABULARY_EXAMPLES = 100_000  # From each registered task, which may be far too big to scan.


class TaskDataset(Dataset):
    """`MIXTURE_OR_TASK_NAME`, or the config's default task.

    Args:
        in_chunks: Whether to pack each chunk of examples by itself, as `older_runs.py` needs.
    """

    def __init__(self, data: Data, encoder: Encoder, seed: int, in_chunks: bool = False) -> None:
        self._data, self._encoder, self._seed, self._in_chunks = data, encoder, seed, in_chunks

    @functools.cached_property
    def _provider(self) -> Any:
        """The `seqio.Task` or `seqio.Mixture`."""
        from meshtrain.data.seqio.tasks import find_task

        data = self._data
        assert data.task_name
        return find_task(data.task_name, data.task_modules, data.tfds_data_dir, data.cache_dirs)

    def stream(self, batch_size: int, shards: int, wanted: Iterable[int], step: int = 0) -> Stream:
        from meshtrain.data.seqio.shards import Shard, TaskStream

        by_index = {
            i: Shard(self.reader(i, shards), self._encoder, self._seed, i, not self._in_chunks)
            for i in wanted
        }
        return TaskStream(by_index, batch_size // shards)

    def reader(self, index: int = 0, shards: int = 1) -> Any:
        """The `TaskReader` of one shard."""
        from meshtrain.data.seqio.tasks import TEXT_FIELDS, TaskReader

        features = self._encoder.features
        fields = TEXT_FIELDS if self._leaves_text else sorted({*features, *word_features(features)})
        split, lengths, shard = self._data.train_split, self._encoder.lengths, (index, shards)
        return TaskReader(
            self._provider, split, fields, lengths, self._seed, shard, self._in_chunks
        )

    def sample(self, least_examples: int, batch_size: int) -> tuple[list[Example], Rows]:
        return self._first_examples(least_examples), self.stream(batch_size, 1, [0]).read()[0]

    def _first_examples(self, at_least: int) -> list[Example]:
        from meshtrain.data.seqio.shards import next_examples

        reader, rng = self.reader(), np.random.default_rng(self._seed)
        examples: list[Example] = []
        while len(examples) < at_least:
            examples += next_examples(reader, self._encoder, rng)
            if not examples:
                raise UserError(
                    "the training data gives no examples; its texts are empty or too short"
                )
        return examples

    def content(self) -> Content:
        data = self._data
        return Content(task=data.task_name, split=data.train_split, in_chunks=self._in_chunks)

    def sizes(self, step: int = 0) -> list[SourceSize]:
        """A task of arrays has a row for each example, if it has no preprocessor that drops any."""
        if self._encoder.token_features:
            return []
        from meshtrain.data.seqio.tasks import example_count

        count = example_count(self._provider, self._data.train_split)
        return [SourceSize(self._provider.name, count, rows=count, tokens=0)] if count else []

    def warn(self) -> None:
        if not self._encoder.token_features:
            return
        examples, features = self._first_examples(_SAMPLED_EXAMPLES), self._encoder.features
        words, unknown = word_features(features), self._encoder.tokenizer.unknown
        shortfall = Shortfall(
            sum(is_truncated(example, features) for example in examples),
            sum(any(unknown in np.ravel(x.get(name, ())) for name in words) for x in examples),
        )
        shortfall.warn(f"the start of {self._provider.name}", len(examples), features)

    def eval_sets(self) -> list[EvalSet]:
        """One for each task that has the evaluation split."""
        from meshtrain.data.seqio.tasks import as_record, examples_of, tasks_with

        data, encoder, rng = self._data, self._encoder, np.random.default_rng(self._seed)
        typed = functools.partial(as_record, token_features=encoder.token_features)
        eval_sets = []
        for task in tasks_with(self._provider, data.eval_split):
            predicting, scoring = task.predict_metric_fns, task.score_metric_fns
            if len(predicting) + len(scoring) < len(task.metric_objs):
                raise unknown_metric_error(task.name)
            originals = examples_of(task, data.eval_split, encoder.lengths, self._seed)
            eval_sets.append(
                dataclasses.replace(
                    read_eval_set(task.name, originals, data, encoder, rng, typed),
                    predict_metrics=predicting,
                    score_metrics=scoring,
                    postprocess=task.postprocess_fn,
                )
            )
        return eval_sets

    @property
    def _leaves_text(self) -> bool:
        """Whether the run must tokenise. A task that does so itself has output features."""
        return bool(self._encoder.token_features) and not self._provider.output_features

    def vocabulary(self, supplied: Vocabulary | None) -> Vocabulary | None:
        # No default task has a vocabulary, which is known without importing TensorFlow.
        if not self._data.task or self._leaves_text:
            return supplied
        if self._data.vocabulary:
            raise UserError(f"the task {self._data.task} has a vocabulary; unset VOCABULARY")
        from meshtrain.data.seqio.task_vocabulary import TaskVocabulary

        return TaskVocabulary(self._provider, word_features(self._encoder.features))

    def train_vocabulary(self, size: int, symbols: Sequence[str]) -> Vocabulary:
        return train_sentencepiece(self._texts(), size, symbols)

    def _texts(self) -> Iterator[str]:
        from meshtrain.data.seqio.tasks import TEXT_FIELDS, examples_of, tasks_with

        split, lengths = self._data.train_split, self._encoder.lengths
        for task in tasks_with(self._provider, split):
            examples = examples_of(task, split, lengths, seed=0)
            for example in itertools.islice(examples, _MAX_VOCABULARY_EXAMPLES):
                yield from (x for x in map(example.get, TEXT_FIELDS) if isinstance(x, str))
