"""Reads seqio tasks and mixtures. Importing this module imports TensorFlow.

A saved position holds the state of every stage of the tf.data pipeline that is built here and in
`raw_examples.py`. Adding, removing or reordering a stage makes older positions unreadable.
"""

import atexit
import contextlib
import dataclasses
import functools
import gc
import glob
import importlib
import io
import json
import logging
import math
import uuid
import weakref
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import seqio
import tensorflow as tf

from meshtrain.data.seqio.downloads import ensure_prepared
from meshtrain.data.seqio.errors import reading
from meshtrain.data.seqio.raw_examples import EvenlySharded, IndexedExamples
from meshtrain.data.text.documents import Conversation, Example, Pair, Record, Text
from meshtrain.data.text.objectives import Lengths
from meshtrain.language.errors import UserError, suggest

Provider: TypeAlias = seqio.Task | seqio.Mixture

TEXT_FIELDS = ("text", "inputs", "second_inputs", "targets", "messages")

_CHUNK_SIZE = 128
_UNTUNED = b" untuned"  # Marks the position of an iterator with no autotuner.
_CHECKPOINT_PREFIX = "it"  # Of the files in a saved position.

logger = logging.getLogger(__name__)


def example_task(
    name: str, splits: Mapping[str, Callable[[], Sequence[Example]]], **options: Any
) -> seqio.Task:
    """Makes a seqio task of examples that can be read by index, such as a list of dicts.

    Training shuffles them as a whole, afresh in each epoch. The task has no vocabulary: the run
    tokenises any text in the fields `text`, or `inputs` and `targets`.

        lines = [{"text": "the cat sat"}, {"text": "the dog ran"}]
        task = example_task("pets", {"train": lambda: lines})
        seqio.TaskRegistry.add_provider("pets", task)  # Now MIXTURE_OR_TASK_NAME can name it.

    Args:
        name: The task's name.
        splits: For each split, such as `train` and `validation`, a function that returns its
            examples. It is called once, if the split is read. All the examples of a split have the
            same fields, and each field is a string, or an array of one shape and dtype.
        **options: Further arguments of `seqio.Task`, such as `metric_fns` and `postprocess_fn`.
    """
    raw_examples = IndexedExamples(splits)
    return seqio.Task(name, raw_examples, output_features={}, shuffle_buffer_size=None, **options)


def find_task(
    name: str, modules: Sequence[str], tfds_data_dir: str | None, cache_dirs: Sequence[str] = ()
) -> Provider:
    """The registered task or mixture, with any TFDS data that it needs downloaded.

    Args:
        modules: Python modules to import first, which register tasks.
        cache_dirs: Where seqio has cached the task. If there are any, only the cache is read.
    """
    for folder in cache_dirs:
        if glob.has_magic(folder):
            raise UserError(
                f"SEQIO_CACHE_DIRS: seqio would read the [, * or ? in {folder} as a pattern. "
                "Rename the folder, or name a symbolic link to it whose path has none of those."
            )
    seqio.set_global_cache_dirs(list(cache_dirs))
    seqio.set_tfds_data_dir_override(tfds_data_dir)
    for module in modules:
        importlib.import_module(module)

    known = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]
    if name not in known:
        raise UserError(
            f"MIXTURE_OR_TASK_NAME: no seqio task or mixture is named {name!r}. "
            f"{suggest(name, [*known, 'synthetic'])} Load your own with --module_import."
        )
    provider = seqio.get_mixture_or_task(name)
    for task in seqio.get_subtasks(provider):
        with reading(task.name):
            if not cache_dirs:
                ensure_prepared(task, tfds_data_dir)
            elif not task.cache_dir:
                raise UserError(f"SEQIO_CACHE_DIRS: {list(cache_dirs)} has no cache of {task.name}")
    return provider


def tasks_with(provider: Provider, split: str) -> list[seqio.Task]:
    """The tasks of a mixture that have this split. A task counts as a mixture of itself."""
    with reading(provider.name):
        return [task for task in seqio.get_subtasks(provider) if split in task.splits]


def example_count(provider: Provider, split: str) -> int | None:
    """How many raw examples a split has, if its source says. A mixture has no such number."""
    if not isinstance(provider, seqio.Task) or split not in provider.splits:
        return None
    with reading(provider.name):
        return provider.num_input_examples(split)


def examples_of(task: seqio.Task, split: str, lengths: Lengths, seed: int) -> Iterator[Example]:
    """One pass over a split, in order."""
    with reading(task.name):
        dataset = _task_dataset(task, split, lengths, shards=1, shuffle=False, seed=seed)
        for example in dataset.as_numpy_iterator():
            yield {name: _decoded(value) for name, value in example.items()}


def as_record(example: Example, token_features: Collection[str]) -> Record:
    """The document that a task's example holds, unless the task has tokenised it."""
    texts = [name for name in TEXT_FIELDS if isinstance(example.get(name), str)]
    if not texts or all(name in example and name not in texts for name in token_features):
        return example
    if "messages" in texts:
        return Conversation(json.loads(example["messages"]))
    if "inputs" in texts and "targets" in example:
        return Pair(example["inputs"], example["targets"], example.get("second_inputs"))
    return Text(example[texts[0]])


class TaskReader:
    """One shard of a task or mixture, shuffled and repeated without end.

    Args:
        fields: The fields of each example to keep, of those that it has.
        lengths: Each feature's sequence length, for the task's preprocessors.
        shard: This shard's number, and the number of shards.
        tfds_may_cache: Whether TFDS may keep a small set in memory, and so in every position.
    """

    def __init__(
        self,
        provider: Provider,
        split: str,
        fields: Collection[str],
        lengths: Lengths,
        seed: int,
        shard: tuple[int, int],
        tfds_may_cache: bool = False,
    ) -> None:
        self._name = provider.name
        self._chunks_read = 0
        self._iterator_is_saveable = True
        shard_info = seqio.ShardInfo(*shard)
        with reading(provider.name), _tfds_autocache(tfds_may_cache):
            dataset = _shard_dataset(provider, split, fields, lengths, seed, shard_info)
            chunk_size = _CHUNK_SIZE
            if isinstance(getattr(provider, "source", None), IndexedExamples):
                # A few huge documents should not be read many times over into one chunk.
                shard_size = math.ceil(provider.num_input_examples(split) / shard_info.num_shards)
                chunk_size = min(chunk_size, shard_size)
        self._dataset = dataset.ragged_batch(chunk_size)
        self._start_iterator(autotunes=False)
        _live_readers.add(self)

    def read(self) -> list[Example]:
        """The next chunk of examples."""
        with reading(self._name):
            chunk = next(self._iterator, None)
        if chunk is None:
            raise UserError(
                f"a shard of the task {self._name} is empty: it has fewer examples than "
                "DATA_SHARDS. Add examples, or lower DATA_SHARDS."
            )
        self._chunks_read += 1
        columns = [_unbatched(column) for column in chunk.values()]
        return [dict(zip(chunk, values, strict=True)) for values in zip(*columns, strict=True)]

    def state(self) -> bytes:
        """The position, as a zip of the files of the iterator's TensorFlow checkpoint.

        The zip has no files if TensorFlow cannot save this pipeline. Its comment is the number of
        chunks read, and whether the autotuner is off: `12 untuned`, or `12`.
        """
        comment = str(self._chunks_read).encode()
        if not self._autotunes:
            comment += _UNTUNED
        state = io.BytesIO()
        with zipfile.ZipFile(state, "w") as archive:
            archive.comment = comment
            for name, content in self._checkpoint_files().items():
                archive.writestr(name, content)
        return state.getvalue()

    def restore(self, state: bytes) -> None:
        """Moves a new reader to a position. With no checkpoint in it, that means reading to it."""
        with zipfile.ZipFile(io.BytesIO(state)) as archive:
            comment = archive.comment
            files = {name: archive.read(name) for name in archive.namelist()}
        self._chunks_read = int(comment.removesuffix(_UNTUNED))
        with reading(self._name):
            if not comment.endswith(_UNTUNED):
                self._start_iterator(autotunes=True)
            if files:
                _restore_iterator(self._iterator, files)
            else:
                for _ in range(self._chunks_read):
                    next(self._iterator)

    def _start_iterator(self, autotunes: bool) -> None:
        """Starts at the beginning. Only a position that format 1 began needs the autotuner.

        Autotuning adds stages to the pipeline, and so to its position. It is otherwise off, because
        freeing an iterator can wait a minute for the autotuner's thread, for each shard in turn.
        """
        options = tf.data.Options()
        options.deterministic = True
        options.autotune.enabled = autotunes
        # The SentencePiece op counts as stateful, though it has nothing to save.
        options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        self._iterator = iter(self._dataset.with_options(options))
        self._autotunes = autotunes

    def _checkpoint_files(self) -> dict[str, bytes]:
        """The iterator's checkpoint, or no files if TensorFlow cannot save this pipeline."""
        if not self._iterator_is_saveable:
            return {}
        try:
            return _save_iterator(self._iterator)
        except (tf.errors.UnimplementedError, tf.errors.FailedPreconditionError):
            self._iterator_is_saveable = False
            _warn_once_of_replay(self._name)
            return {}


_live_readers: weakref.WeakSet[TaskReader] = weakref.WeakSet()


@atexit.register
def _free_iterators() -> None:
    """Frees every reader's iterator before Python shuts down.

    An iterator that is freed later waits for ever for its thread, which calls Python.
    """
    for reader in _live_readers:
        del reader._iterator
    gc.collect()


@functools.cache
def _warn_once_of_replay(task_name: str) -> None:
    logger.warning(
        "TensorFlow cannot save its place in the task %s (as with from_generator), so resuming "
        "will read it again up to that place.",
        task_name,
    )


def _save_iterator(iterator: tf.data.Iterator) -> dict[str, bytes]:
    """The name and content of each file of an iterator's checkpoint."""
    files = {}
    with _folder_in_memory() as folder:
        tf.train.Checkpoint(iterator=iterator).write(f"{folder}/{_CHECKPOINT_PREFIX}")
        for name in tf.io.gfile.listdir(folder):
            with tf.io.gfile.GFile(f"{folder}/{name}", "rb") as file:
                files[name] = file.read()
    return files


def _restore_iterator(iterator: tf.data.Iterator, files: Mapping[str, bytes]) -> None:
    with _folder_in_memory() as folder:
        for name, content in files.items():
            with tf.io.gfile.GFile(f"{folder}/{name}", "wb") as file:
                file.write(content)
        status = tf.train.Checkpoint(iterator=iterator).read(f"{folder}/{_CHECKPOINT_PREFIX}")
        status.assert_consumed()


@contextlib.contextmanager
def _folder_in_memory() -> Iterator[str]:
    """A folder in TensorFlow's in-memory file system.

    The temporary folder may be full, and TensorFlow would read its path as a pattern.
    """
    folder = f"ram://{uuid.uuid4().hex}"
    tf.io.gfile.mkdir(folder)
    try:
        yield folder
    finally:
        tf.io.gfile.rmtree(folder)


@contextlib.contextmanager
def _tfds_autocache(is_allowed: bool) -> Iterator[None]:
    """Decides it for the pipelines that are built inside. A user's other TFDS options stay."""
    config = seqio.utils.LazyTfdsLoader("any:1.0.0").read_config  # It is seqio's global one.
    may_cache = is_allowed and config.try_autocache
    seqio.set_tfds_read_config_override(dataclasses.replace(config, try_autocache=may_cache))
    try:
        yield
    finally:
        seqio.set_tfds_read_config_override(config)


def _task_dataset(
    task: seqio.Task, split: str, lengths: Lengths, shards: int, **options: Any
) -> tf.data.Dataset:
    """A task's preprocessed examples, untrimmed. `options` go to `Task.get_dataset`."""
    use_cached = bool(seqio.get_global_cache_dirs())
    task = task.replace(source=EvenlySharded(task.source, shards))
    return task.get_dataset(lengths, split, use_cached, trim_output_features=False, **options)


def _shard_dataset(
    provider: Provider,
    split: str,
    fields: Collection[str],
    lengths: Lengths,
    seed: int,
    shard: seqio.ShardInfo,
) -> tf.data.Dataset:
    """One shard's endless examples. A mixture samples from that shard of each of its tasks."""
    tasks = tasks_with(provider, split)
    if not tasks:
        hint = suggest(split, provider.splits)
        raise UserError(f"the task {provider.name} has no split {split!r} to train on. {hint}")

    def dataset_of(task: seqio.Task) -> tf.data.Dataset:
        dataset = _task_dataset(
            task, split, lengths, shard.num_shards, seed=seed, shard_info=shard, num_epochs=None
        )
        present = [name for name in fields if name in dataset.element_spec]
        if not present:
            raise UserError(
                f"the task {task.name} gives {sorted(dataset.element_spec)}, "
                f"but the model needs {sorted(fields)}"
            )
        return dataset.map(lambda example: {name: example[name] for name in present})

    if isinstance(provider, seqio.Task):
        return dataset_of(provider)
    datasets = [dataset_of(task) for task in tasks]
    if len({tuple(dataset.element_spec) for dataset in datasets}) > 1:
        raise UserError(f"the tasks of {provider.name} must all give text, or all give pairs")
    rates = [provider.get_rate(task) for task in tasks]
    return _sample_as_mixture(provider, datasets, rates, seed + shard.index)


def _sample_as_mixture(
    mixture: seqio.Mixture, datasets: list[tf.data.Dataset], rates: list[float], seed: int
) -> tf.data.Dataset:
    """Interleaves the tasks' datasets with the `sample_fn` that the mixture was made with.

    This is the one use of a private name of seqio, which pyproject.toml pins: seqio==0.0.20. The
    public `Mixture.get_dataset` builds another pipeline. It cannot shard a task evenly, and it has
    one seed both to shuffle, which all shards must do alike, and to sample, which they must not.
    """
    return mixture._sample_fn(datasets, rates, seed)


def _unbatched(column: tf.Tensor | tf.RaggedTensor) -> Sequence[Any]:
    """One field of a chunk, [examples, ...], as a value for each example."""
    if not isinstance(column, tf.RaggedTensor):
        return [_decoded(value) for value in column.numpy()]
    if column.ragged_rank > 1:
        return list(column.numpy())
    return np.split(column.values.numpy(), column.row_splits.numpy()[1:-1])


def _decoded(value: Any) -> Any:
    """TensorFlow's strings, which are bytes, as text. Other values are returned as they are."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
