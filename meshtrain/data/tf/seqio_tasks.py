"""Reads seqio tasks and mixtures. Importing this module imports TensorFlow."""

import atexit
import contextlib
import functools
import gc
import glob
import importlib
import io
import logging
import uuid
import weakref
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import seqio
import tensorflow as tf

from meshtrain.data.files.formats import Example
from meshtrain.data.text.objectives import Lengths
from meshtrain.data.text.vocabulary import MASK, SentencePiece, Vocabulary
from meshtrain.data.tf.downloads import ensure_prepared
from meshtrain.data.tf.raw_examples import EvenlySharded, SequenceSource
from meshtrain.language.errors import UserError, suggest
from meshtrain.language.features import TokenIds

Provider: TypeAlias = seqio.Task | seqio.Mixture

_CHUNK_SIZE = 128
_UNTUNED = b" untuned"  # Marks the position of an iterator with no autotuner.

logger = logging.getLogger(__name__)


def example_task(
    name: str, splits: Mapping[str, Callable[[], Sequence[Example]]], **options: Any
) -> seqio.Task:
    """A task of examples that can be read by index. The run tokenises any text in them."""
    source = SequenceSource(splits)
    return seqio.Task(name, source, output_features={}, shuffle_buffer_size=None, **options)


def find_task(
    name: str, modules: Sequence[str], tfds_data_dir: str | None, cache_dirs: Sequence[str] = ()
) -> Provider:
    """The registered task or mixture. `modules` register the shipped ones."""
    if patterns := [folder for folder in cache_dirs if glob.has_magic(folder)]:
        raise UserError(
            f"SEQIO_CACHE_DIRS: seqio would read the [, * or ? in {patterns[0]} as a pattern. "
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
    with reading(provider.name):
        return [task for task in seqio.get_subtasks(provider) if split in task.splits]


@contextlib.contextmanager
def reading(name: str, source: seqio.DataSource | None = None) -> Iterator[None]:
    """Turns what TensorFlow and seqio raise about a task's data into a short message.

    TensorFlow names no file, so a `source` that has `find_fault` is first asked for the place.
    """
    try:
        yield
    except UserError:
        raise
    except (tf.errors.OpError, OSError, ValueError) as error:
        if fault := getattr(source, "find_fault", lambda: None)():
            raise UserError(fault) from error
        cause = str(getattr(error, "message", error)).rpartition("}} ")[2].partition(" [Op:")[0]
        raise UserError(f"cannot read the task {name}: {cause.strip()}") from error


def examples_of(task: seqio.Task, split: str, lengths: Lengths, seed: int) -> Iterator[Example]:
    """One pass over a split, in order."""
    with reading(task.name, task.source):
        dataset = _dataset(task, 1, lengths, split, shuffle=False, seed=seed)
        for example in dataset.as_numpy_iterator():
            yield {name: _decoded(value) for name, value in example.items()}


def _dataset(
    task: seqio.Task, shards: int, lengths: Lengths, split: str, **options: Any
) -> tf.data.Dataset:
    use_cached = bool(seqio.get_global_cache_dirs())
    task = task.replace(source=EvenlySharded(task.source, shards))
    return task.get_dataset(lengths, split, use_cached, trim_output_features=False, **options)


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class TaskReader:
    """One shard of a task or mixture, shuffled and repeated without end."""

    def __init__(
        self,
        provider: Provider,
        split: str,
        fields: Collection[str],
        lengths: Lengths,
        seed: int,
        shard: tuple[int, int],
    ) -> None:
        self._name, self._chunks, self._saveable = provider.name, 0, True
        self._source = getattr(provider, "source", None)  # A mixture has none.
        with reading(provider.name):
            dataset = _shard_of(provider, split, fields, lengths, seed, seqio.ShardInfo(*shard))
            size = _CHUNK_SIZE
            if isinstance(self._source, SequenceSource):
                # A few huge documents should not be read many times over into one chunk.
                size = min(size, -(-provider.num_input_examples(split) // shard[1]))
        self._dataset = dataset.ragged_batch(size)
        self._start_iterator(autotunes=False)
        _readers.add(self)

    def read(self, rng: np.random.Generator | None = None) -> list[Example]:
        with reading(self._name, self._source):
            chunk = next(self._iterator, None)
        if chunk is None:
            raise UserError(
                f"a shard of the task {self._name} is empty: it has fewer examples than "
                "DATA_SHARDS. Add examples, or lower DATA_SHARDS."
            )
        self._chunks += 1
        columns = [_unbatched(column) for column in chunk.values()]
        return [dict(zip(chunk, values, strict=True)) for values in zip(*columns, strict=True)]

    def state(self) -> bytes:
        """A zip of the iterator's checkpoint, whose comment counts the chunks read."""
        state = io.BytesIO()
        with _folder_in_memory() as folder, zipfile.ZipFile(state, "w") as archive:
            archive.comment = b"%d%s" % (self._chunks, b"" if self._autotunes else _UNTUNED)
            if self._write_iterator(folder):
                for name in tf.io.gfile.listdir(folder):
                    with tf.io.gfile.GFile(f"{folder}/{name}", "rb") as file:
                        archive.writestr(name, file.read())
        return state.getvalue()

    def restore(self, state: bytes) -> None:
        with _folder_in_memory() as folder, zipfile.ZipFile(io.BytesIO(state)) as archive:
            for name in archive.namelist():
                with tf.io.gfile.GFile(f"{folder}/{name}", "wb") as file:
                    file.write(archive.read(name))
            self._chunks = int(archive.comment.removesuffix(_UNTUNED))
            with reading(self._name):
                if not archive.comment.endswith(_UNTUNED):
                    self._start_iterator(autotunes=True)
                if archive.namelist():
                    tf.train.Checkpoint(iterator=self._iterator).read(
                        f"{folder}/it"
                    ).assert_consumed()
                else:
                    for _ in range(self._chunks):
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
        self._iterator, self._autotunes = iter(self._dataset.with_options(options)), autotunes

    def _write_iterator(self, folder: str) -> bool:
        try:
            if self._saveable:
                tf.train.Checkpoint(iterator=self._iterator).write(f"{folder}/it")
        except (tf.errors.UnimplementedError, tf.errors.FailedPreconditionError):
            self._saveable = False
            _warn_of_replay(self._name)
        return self._saveable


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


_readers: weakref.WeakSet[TaskReader] = weakref.WeakSet()


@atexit.register
def _end_iterators() -> None:
    """One that is freed as Python shuts down waits for ever for its thread, which calls Python."""
    for reader in _readers:
        del reader._iterator
    gc.collect()


@functools.cache
def _warn_of_replay(name: str) -> None:
    logger.warning(
        "TensorFlow cannot save its place in the task %s (as with from_generator), so resuming "
        "will read it again up to that place.",
        name,
    )


def _shard_of(
    provider: Provider,
    split: str,
    fields: Collection[str],
    lengths: Lengths,
    seed: int,
    shard: seqio.ShardInfo,
) -> tf.data.Dataset:
    tasks = tasks_with(provider, split)
    if not tasks:
        hint = suggest(split, provider.splits)
        raise UserError(f"the task {provider.name} has no split {split!r} to train on. {hint}")

    def dataset_of(task: seqio.Task) -> tf.data.Dataset:
        dataset = _dataset(
            task, shard.num_shards, lengths, split, seed=seed, shard_info=shard, num_epochs=None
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
    return provider._sample_fn(datasets, rates, seed + shard.index)


def _unbatched(column: tf.Tensor | tf.RaggedTensor) -> Sequence[Any]:
    if not isinstance(column, tf.RaggedTensor):
        return [_decoded(value) for value in column.numpy()]
    if column.ragged_rank > 1:
        return list(column.numpy())
    return np.split(column.values.numpy(), column.row_splits.numpy()[1:-1])


class TaskVocabulary(Vocabulary):
    """The vocabulary of a task that tokenises its own text."""

    def __init__(self, provider: Provider, features: Collection[str]) -> None:
        used = [
            f
            for task in seqio.get_subtasks(provider)
            for name, f in task.output_features.items()
            if name in features
        ]
        if not used:
            raise UserError(
                f"the task {provider.name} gives {sorted(provider.output_features)}, "
                f"but the model needs {sorted(features)}"
            )
        self._vocabulary = vocabulary = used[0].vocabulary
        if any(
            feature.vocabulary is not vocabulary and feature.vocabulary != vocabulary
            for feature in used
        ):
            raise UserError(f"the features of {provider.name} must share one vocabulary")
        with reading(provider.name):
            size, model = vocabulary.vocab_size, getattr(vocabulary, "sp_model", None)
        self._pieces = SentencePiece(model) if model else None
        self.token_ids = TokenIds(size, eos=vocabulary.eos_id, mask=self.id_of(MASK))
        self.suffix = (
            [vocabulary.eos_id] if used[0].add_eos and vocabulary.eos_id is not None else []
        )
        self.ends_prompts = "inputs" in provider.output_features

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(self._vocabulary.encode(text)) for text in texts]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        if self._pieces:
            return self._pieces.decode(ids, keep_special)
        return str(
            self._vocabulary.decode([int(i) for i in ids if i < self._vocabulary.vocab_size])
        )

    def id_of(self, piece: str) -> int | None:
        return self._pieces.id_of(piece) if self._pieces else None

    def files(self) -> dict[str, bytes]:
        return self._pieces.files() if self._pieces else {}
