"""A run's data, joined to its model's features and its vocabulary.

`Corpus` is what the other rooms see of the data. It wires together four parts:

    origins.py, store/       each kind of training data, and the `Source` that reads it
    text/encoding.py         from examples to token ids, and from those to rows
    text/run_vocabulary.py   which vocabulary the run uses
    eval_sets.py             the examples and metrics to evaluate on
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from etils import epath

from meshtrain.data import format_1, format_2
from meshtrain.data.eval_sets import EvalSet, check_has_targets, file_eval_set
from meshtrain.data.file_checks import check_held_out_stays_so, check_settings_are_used, listed
from meshtrain.data.files.example_files import example_files
from meshtrain.data.files.formats import Example
from meshtrain.data.findings import collecting
from meshtrain.data.history import History
from meshtrain.data.measuring import longest_examples, warn_of_joined_tokens
from meshtrain.data.origins import FileOrigin, NoOrigin, Origin, SyntheticOrigin, TaskOrigin
from meshtrain.data.rows.packing import Rows, token_features
from meshtrain.data.rows.synthetic import SYNTHETIC
from meshtrain.data.settings import Data
from meshtrain.data.source import Source, SourceSize, Team
from meshtrain.data.store.origin import StoreOrigin, suits_a_store
from meshtrain.data.store.sources import is_prepared
from meshtrain.data.text import chat
from meshtrain.data.text.damage import warn_of
from meshtrain.data.text.encoding import Encoder, word_features
from meshtrain.data.text.objectives import Continuation
from meshtrain.data.text.run_vocabulary import RunVocabulary
from meshtrain.data.text.tokenizer_files import saved_files
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError
from meshtrain.language.features import Features, TokenIds, row_arrays
from meshtrain.paths.names import find_files

logger = logging.getLogger(__name__)


def choose_origin(
    data: Data, encoder: Encoder, seed: int, model_dir: str, is_strict: bool
) -> Origin:
    """The training data that the settings name. Nothing is read yet."""
    if data.train_file and suits_a_store(data, encoder):
        return StoreOrigin(data, encoder, seed, model_dir, is_strict)
    if data.train_file:
        return FileOrigin(data, encoder, seed)
    if data.task_name == SYNTHETIC:
        return SyntheticOrigin(data, encoder, seed)
    return TaskOrigin(data, encoder, seed) if data.task_name else NoOrigin(data, encoder, seed)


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
        self.data = data
        self.features = features
        self.seed = seed
        self.history = history = history or History()
        self._reads_tokens = bool(token_features(features))
        self._run_vocabulary: RunVocabulary = RunVocabulary(
            find_existing=lambda: self._origin.vocabulary(vocabulary),
            train=lambda size, symbols: self._origin.train_vocabulary(size, symbols),
            size=data.vocab_size,
            symbols=data.objective.symbols if data.objective else (),
            find_template=find_template,
            date=history.date,
        )
        self._encoder = Encoder(features, data.objective, self._run_vocabulary, data.pack)
        usual = choose_origin(data, self._encoder, seed, model_dir, history.is_strict)
        self._origin = format_1.origin_to_go_on_with(usual, history.identity, may_restart)
        self._eval_files = None
        if data.eval_file:
            self._eval_files = example_files(data.eval_file, "EVAL_FILE", data, features)

    # Training and evaluation.

    def check_files(self, training: bool) -> None:
        """Refuses what the names of `EVAL_FILE`, and in training `TRAIN_FILE`, show to be wrong."""
        if training:
            self._origin.check_files()
            raw_names = [name for name in listed(self.data.train_file) if not is_prepared(name)]
            find_files(raw_names, "TRAIN_FILE", tell=True)
        for folder in filter(is_prepared, listed(self.data.eval_file)):
            raise UserError(f"EVAL_FILE names the prepared folder {folder}; name files of text")
        find_files(listed(self.data.eval_file), "EVAL_FILE", tell=True)
        if not self.history.identity and (training or not self.data.train_file):
            check_settings_are_used(self.data)
        if self.history.is_strict:
            check_held_out_stays_so(self.data, training)

    @contextlib.contextmanager
    def reading(self, source: str) -> Iterator[None]:
        """Refuses, or else warns of, what the rows that are read inside do not give the model."""
        with collecting() as findings:
            yield
        if self.history.is_strict and not self.data.allow_dropped_parts:
            findings.check(source)
        findings.warn()

    def make_ready(self, team: Team) -> None:
        """Tokenises `TRAIN_FILE`, if that is yet to be done. Every host of the team calls this."""
        self._origin.make_ready(team)

    def prepare(self, folder: epath.Path, team: Team) -> SourceSize:
        """Tokenises `TRAIN_FILE` into a folder that it can then name. Every host calls this."""
        if not isinstance(self._origin, StoreOrigin):
            raise UserError(
                "--mode=prepare tokenises the text or ids of TRAIN_FILE, and this run has none. "
                "Tasks and arrays need no preparing."
            )
        self.check_files(training=True)
        return self._origin.prepare(folder, team)

    def stream(self, batch_size: int, shards: int, wanted: Iterable[int] | None = None) -> Source:
        """The training batches, cut into `shards` shards: all of them, or the `wanted` ones."""
        if wanted is None:
            wanted = range(shards)
        return self._origin.source(batch_size // shards, shards, wanted)

    def sample(self, least_examples: int, batch_size: int) -> tuple[list[Example], Rows]:
        """The first tokenised examples, and the first rows."""
        return self._origin.sample(least_examples, batch_size)

    def sizes(self) -> list[SourceSize]:
        """The size of each source of the training data, or nothing if that is not known."""
        return self._origin.sizes()

    def warn_of_damage(self) -> None:
        """Says what of the training data does not reach the model, or not as it was written."""
        for findings in self._origin.findings():
            findings.warn()
        for damage in self._origin.damage():
            warn_of(damage, self._encoder)
        if not isinstance(self.data.objective, Continuation):
            return
        if isinstance(self._origin, StoreOrigin) and self._origin.holds_pairs:
            warn_of_joined_tokens(self.data, self._encoder)
        if self.vocabulary.token_ids.eos is None:
            logger.warning(
                "The tokenizer names no end token, so texts get none and the model will not learn "
                "to stop. Name one as `eos_token` in a tokenizer_config.json beside it."
            )
        if self.data.chat_template and (texts := chat.stop_texts(self.vocabulary)):
            logger.warning(
                f"CHAT_TEMPLATE ends a turn with {texts[0]}, which is not one token of this "
                "tokenizer. `predict` stops there, but another program must be told to."
            )

    @functools.cached_property
    def corrections_to_identity(self) -> list[str]:
        """The corrections that explain why the data's identity is not that of the checkpoint."""
        saved = self.history.identity.get("training data")
        if not self.history.awaits_corrections or saved == self.identity()["training data"]:
            return []
        return list(format_2.corrections(self.data, self._encoder))

    def corrections(self) -> list[str]:
        """How the batches now differ from those of the release that saved the checkpoint."""
        if not self.history.awaits_corrections:
            return []
        found = format_1.corrections(self._origin) if self.history.saved_format == 1 else []
        if isinstance(self._origin, StoreOrigin) and any(
            x.unlearnable for x in self._origin.damage()
        ):
            found.append("a conversation with nothing left to learn is left out")
        return found + self.corrections_to_identity

    def longest_examples(self) -> dict[str, int]:
        """Each feature's most tokens in the first pairs or conversations of the run's files."""
        return longest_examples(self.data, self._encoder)

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a saved position in the data to mean the same."""
        identity = {**self._origin.identity(), "packing": self.data.pack, "RANDOM_SEED": self.seed}
        arrays = row_arrays(self.features)
        for name in self.features:
            shape, _ = arrays[name]
            identity[f"feature {name}"] = str(shape)
        return identity

    def eval_sets(self) -> list[EvalSet]:
        """One set for `EVAL_FILE`, or else for each task that has the evaluation split."""
        if not self._eval_files:
            return self._origin.eval_sets()
        with self.reading("EVAL_FILE"):
            eval_set = file_eval_set(self._eval_files, self.data, self._encoder, self.seed)
        check_has_targets(eval_set, self._encoder, self.history.is_strict)
        return [eval_set]

    # The vocabulary.

    @property
    def token_ids(self) -> TokenIds | None:
        """What the model is told of the vocabulary, or None if it reads no tokens."""
        return self._encoder.token_ids

    @property
    def token_ids_for_inference(self) -> TokenIds | None:
        """The same, where a token that ends a turn of the chat template also ends a text."""
        if (token_ids := self.token_ids) and (stops := chat.stop_ids(self.vocabulary)):
            return dataclasses.replace(token_ids, eos=stops[0], other_stops=stops[1:])
        return token_ids

    @property
    def vocabulary(self) -> Vocabulary:
        """The run's tokenizer. If nothing gives one, the first use trains it."""
        return self._run_vocabulary.tokenizer

    @property
    def trains_vocabulary(self) -> bool:
        """Whether the model reads tokens, and nothing gives a vocabulary for them."""
        return self._reads_tokens and self._run_vocabulary.existing is None

    def vocabulary_files(self) -> dict[str, bytes]:
        """What a run's folder keeps of the vocabulary: each file's name and content."""
        return saved_files(self.vocabulary) if self._reads_tokens else {}

    @property
    def word_features(self) -> list[str]:
        """The features whose ids are the vocabulary's."""
        return word_features(self.features)
