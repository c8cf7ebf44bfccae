"""A run's data, joined to its model's features and its vocabulary. The other rooms see this."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from meshtrain.data import older_runs
from meshtrain.data.dataset import Dataset, SourceSize, Stream
from meshtrain.data.eval_sets import EvalSet, check_has_targets, read_eval_set, with_metrics
from meshtrain.data.files.folders import find_files
from meshtrain.data.findings import collecting
from meshtrain.data.identity import FIRST_STRICT_FORMAT, DataIdentity, History
from meshtrain.data.settings import SYNTHETIC, Data
from meshtrain.data.sources.checks import check_held_out_stays_so, check_settings_are_used
from meshtrain.data.sources.dataset import FileDataset, SyntheticDataset
from meshtrain.data.sources.file_set import FileSet
from meshtrain.data.sources.measuring import longest_examples
from meshtrain.data.sources.prepared import is_prepared
from meshtrain.data.store.hosts import Hosts
from meshtrain.data.task_dataset import TaskDataset
from meshtrain.data.text import chat
from meshtrain.data.text.encoding import Encoder
from meshtrain.data.text.objectives import Continuation
from meshtrain.data.text.run_vocabulary import RunVocabulary
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError, differences
from meshtrain.language.features import Features, row_arrays

logger = logging.getLogger(__name__)


class Corpus:
    """The training data, evaluation sets and vocabulary of one run.

    Nothing is read until a method needs it.

    Args:
        features: What the model reads from each example.
        vocabulary: For text that the task leaves untokenised. If None, one is trained.
        model_dir: The run's folder.
        history: What the run's checkpoint says of its data, if it has one.
        may_restart: Whether the run may lose its place in the data (`RESTART_DATA`).
        find_template: Gives a chat template to use in place of the vocabulary's, or None.
    """

    def __init__(
        self,
        data: Data,
        features: Features,
        vocabulary: Vocabulary | None,
        seed: int,
        model_dir: str = "",
        history: History | None = None,
        may_restart: bool = False,
        find_template: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.data, self.history = data, history or History()
        self._seed, self._model_dir, self._may_restart = seed, model_dir, may_restart
        run_vocabulary = RunVocabulary(
            find_existing=lambda: self.dataset.vocabulary(vocabulary),
            train=lambda size, symbols: self.dataset.train_vocabulary(size, symbols),
            size=data.vocab_size,
            symbols=data.objective.symbols if data.objective else (),
            find_template=find_template,
            date=self.history.date,
        )
        self.encoder: Encoder = Encoder(features, data.objective, run_vocabulary, data.pack)

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The training data that the settings name."""
        arguments = self.data, self.encoder, self._seed
        if self.data.task_name == SYNTHETIC:
            return SyntheticDataset(*arguments)
        dataset: Dataset = TaskDataset(*arguments)
        if not self.data.task_name:
            dataset = FileDataset(*arguments, self._model_dir, self.history.is_strict)
        if saved := self.history.identity:
            return older_runs.dataset_as_it_began(
                dataset, saved.content, *arguments, self._may_restart
            )
        return dataset

    def stream(
        self, batch_size: int, shards: int, wanted: Iterable[int] | None = None, step: int = 0
    ) -> Stream:
        """The training batches, cut into `shards` shards: all of them, or the `wanted` ones."""
        wanted = range(shards) if wanted is None else wanted
        return self.dataset.stream(batch_size, shards, wanted, step)

    def eval_sets(self) -> list[EvalSet]:
        """Those of `EVAL_FILE`, or else one for each task that has the evaluation split."""
        if not self.data.eval_file:
            return self.dataset.eval_sets()
        return [self._eval_set(name, patterns) for name, patterns in self.data.eval_sets.items()]

    def _eval_set(self, name: str | None, patterns: list[str]) -> EvalSet:
        data, encoder = self.data, self.encoder
        files = FileSet(patterns, "EVAL_FILE", data.files, encoder)
        if name is None:
            name = ",".join(path.name for path in files.paths[:3])
            if len(files.paths) > 3:
                name += f" and {len(files.paths) - 3:,} more"
        with self.reading("EVAL_FILE"):
            rng = np.random.default_rng(self._seed)
            eval_set = read_eval_set(name, files.records(), data, encoder, rng)
        check_has_targets(eval_set, encoder, self.history.is_strict)
        return eval_set if files.hold_ids else with_metrics(eval_set, data.metrics)

    def prepare(self, folder: epath.Path, hosts: Hosts) -> SourceSize:
        """Tokenises `TRAIN_FILE` into a folder that it can then name. Every host calls this."""
        if not (self.data.train_file and isinstance(self.dataset, FileDataset)):
            raise UserError(
                "--mode=prepare tokenises the text or ids of TRAIN_FILE, and this run has none. "
                "Tasks and arrays need no preparing."
            )
        self.check_files(training=True)
        return self.dataset.prepare(folder, hosts)

    def longest_examples(self) -> dict[str, int]:
        """Each feature's most tokens in the first pairs or conversations of the run's files."""
        names = {"TRAIN_FILE": self.data.train_patterns, "EVAL_FILE": self.data.eval_patterns}
        file_sets = (
            FileSet([name], setting, self.data.files, self.encoder)
            for setting, patterns in names.items()
            for name in patterns
            if not is_prepared(name)
        )
        return longest_examples(file_sets, self.encoder)

    # Checks and warnings.

    def check_files(self, training: bool) -> None:
        """Refuses what the names of `EVAL_FILE`, and in training `TRAIN_FILE`, show to be wrong."""
        data = self.data
        if training:
            self.dataset.check()
            find_files(
                [x for x in data.train_patterns if not is_prepared(x)], "TRAIN_FILE", tell=True
            )
        for folder in filter(is_prepared, data.eval_patterns):
            raise UserError(f"EVAL_FILE names the prepared folder {folder}; name files of text")
        find_files(data.eval_patterns, "EVAL_FILE", tell=True)
        if not self.history.identity and (training or not data.train_file):
            check_settings_are_used(data)
        if self.history.is_strict:
            check_held_out_stays_so(data, training)

    @contextlib.contextmanager
    def reading(self, source: str) -> Iterator[None]:
        """Refuses, or else warns of, what the rows that are read inside do not give the model."""
        with collecting() as findings:
            yield
        if self.history.is_strict and not self.data.allow_dropped_parts:
            findings.check(source)
        findings.warn()

    def warn(self) -> None:
        """Says what of the training data does not reach the model, or not as it was written."""
        self.dataset.warn()
        if not isinstance(self.data.objective, Continuation):
            return
        if self.encoder.tokenizer.token_ids.eos is None:
            logger.warning(
                "The tokenizer names no end token, so texts get none and the model will not learn "
                "to stop. Name one as `eos_token` in a tokenizer_config.json beside it."
            )
        if self.data.chat_template and (texts := chat.stop_texts(self.encoder.tokenizer)):
            logger.warning(
                f"CHAT_TEMPLATE ends a turn with {texts[0]}, which is not one token of this "
                "tokenizer. `predict` stops there, but another program must be told to."
            )

    # Resuming.

    def identity(self, batch_size: int, shards: int) -> DataIdentity:
        features, arrays = self.encoder.features, row_arrays(self.encoder.features)
        return DataIdentity(
            content=self.dataset.content(),
            batch_size=batch_size,
            shards=shards,
            seed=self._seed,
            packing=self.data.pack,
            features={name: str(arrays[name][0]) for name in features},
        )

    def changes(self, now: DataIdentity) -> str:
        """How the data differs from the checkpoint's in a way that loses the run's place in it."""
        if (saved := self.history.identity) is None:
            return ""
        kept: dict[str, Any] = {"batch_size": saved.batch_size}
        if not isinstance(self.dataset, TaskDataset):
            kept["shards"] = saved.shards
        is_by_order = self._awaits_corrections  # Such a position does not name its sources.
        if self._corrections_to_tokens or now.content.continues(saved.content, is_by_order):
            kept["content"] = saved.content
        return differences(saved.described(), now.model_copy(update=kept).described())

    def corrections(self) -> list[str]:
        """How the batches now differ from those of the release that saved the checkpoint."""
        if not self._awaits_corrections:
            return []
        found = [*older_runs.corrections_to_rows(self.dataset), *self._corrections_to_tokens]
        if self.history.saved_format == 1:
            found += older_runs.corrections_since_format_1(self.dataset, self.encoder)
        return list(dict.fromkeys(found))

    @property
    def _awaits_corrections(self) -> bool:
        return (self.history.saved_format or FIRST_STRICT_FORMAT) < FIRST_STRICT_FORMAT

    @functools.cached_property
    def _corrections_to_tokens(self) -> list[str]:
        saved = self.history.identity
        if not (saved and self._awaits_corrections) or saved.content == self.dataset.content():
            return []
        return older_runs.corrections_to_tokens(self.dataset, saved.content, self.encoder)
