"""A run's data, joined to its model's features and its vocabulary.

`Corpus` is what the other rooms see of the data. It wires together four parts:

    origins.py, store/       each kind of training data, and the `Source` that reads it
    text/encoding.py         from examples to token ids, and from those to rows
    text/run_vocabulary.py   which vocabulary the run uses
    eval_sets.py             the examples and metrics to evaluate on
"""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from meshtrain.data import format_1
from meshtrain.data.eval_sets import EvalSet, file_eval_set
from meshtrain.data.file_checks import check_new_files
from meshtrain.data.files.example_files import example_files
from meshtrain.data.files.formats import Example
from meshtrain.data.files.paths import find_files
from meshtrain.data.measuring import longest_examples, warn_of_joined_tokens
from meshtrain.data.origins import FileOrigin, NoOrigin, Origin, SyntheticOrigin, TaskOrigin
from meshtrain.data.settings import Data
from meshtrain.data.source import Source, SourceSize, Team
from meshtrain.data.store.origin import StoreOrigin, suits_a_store
from meshtrain.data.store.sources import is_prepared
from meshtrain.data.synthetic import SYNTHETIC
from meshtrain.data.text.damage import warn_of
from meshtrain.data.text.encoding import Encoder, word_features
from meshtrain.data.text.objectives import Continuation
from meshtrain.data.text.packing import Rows, token_features
from meshtrain.data.text.run_vocabulary import RunVocabulary
from meshtrain.data.text.tokenizer_files import saved_files
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError
from meshtrain.language.features import Features, TokenIds, row_arrays

logger = logging.getLogger(__name__)


def choose_origin(data: Data, encoder: Encoder, seed: int, model_dir: str) -> Origin:
    """The training data that the settings name. Nothing is read yet."""
    if data.train_file and suits_a_store(data, encoder):
        return StoreOrigin(data, encoder, seed, model_dir)
    if data.train_file:
        return FileOrigin(data, encoder, seed)
    if data.task_name == SYNTHETIC:
        return SyntheticOrigin(data, encoder, seed)
    return TaskOrigin(data, encoder, seed) if data.task_name else NoOrigin(data, encoder, seed)


def _chat_template(data: Data, is_saved: bool) -> str | None:
    """The text of `CHAT_TEMPLATE`. A saved run has a copy, and does not need the file."""
    if not data.chat_template or (is_saved and not epath.Path(data.chat_template).exists()):
        return None
    (path,) = find_files(data.chat_template, "CHAT_TEMPLATE")[:1]
    return path.read_text(encoding="utf-8-sig")


class Corpus:
    """The training data, evaluation sets and vocabulary of one run.

    Nothing is read until a method needs it.

    Args:
        features: What the model reads from each example.
        vocabulary: For text that the task leaves untokenised. If None, one is trained.
        model_dir: The run's folder.
        saved_identity: What `identity` gave for the run's checkpoint, if it has one.
        may_restart: Whether the run may lose its place in the data (`RESTART_DATA`).
    """

    def __init__(
        self,
        data: Data,
        features: Features,
        vocabulary: Vocabulary | None,
        seed: int,
        model_dir: str = "",
        saved_identity: Mapping[str, Any] | None = None,
        may_restart: bool = False,
    ) -> None:
        self.data = data
        self.features = features
        self.seed = seed
        self._is_new = not saved_identity
        self._reads_tokens = bool(token_features(features))
        self._run_vocabulary: RunVocabulary = RunVocabulary(
            find_existing=lambda: self._origin.vocabulary(vocabulary),
            train=lambda size, symbols: self._origin.train_vocabulary(size, symbols),
            size=data.vocab_size,
            symbols=data.objective.symbols if data.objective else (),
            find_template=lambda: _chat_template(data, is_saved=bool(saved_identity)),
        )
        self._encoder = Encoder(features, data.objective, self._run_vocabulary, data.pack)
        usual = choose_origin(data, self._encoder, seed, model_dir)
        self._origin = format_1.origin_to_go_on_with(usual, saved_identity or {}, may_restart)
        self._eval_files = None
        if data.eval_file:
            self._eval_files = example_files(data.eval_file, "EVAL_FILE", data, features)

    # Training and evaluation.

    def check_files(self, training: bool) -> None:
        """Refuses an `EVAL_FILE`, or in training a `TRAIN_FILE`, that matches no file."""
        if training:
            self._origin.check_files()
        if self._eval_files:
            for folder in filter(is_prepared, self._eval_files.patterns):
                raise UserError(f"EVAL_FILE names the prepared folder {folder}; name files of text")
            self._eval_files.paths()
        # Earlier releases ignored some settings, and their runs must still open.
        if self._is_new and (training or not self.data.train_file):
            check_new_files(self.data)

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
        check_new_files(self.data)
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
        """Says how many training examples are cut, and how many hold unknown tokens."""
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

    def corrections_since_format_1(self) -> list[str]:
        """How the batches of a run that format 1 began now differ, as far as its start shows."""
        return format_1.corrections(self._origin)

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
        return [file_eval_set(self._eval_files, self.data, self._encoder, self.seed)]

    # The vocabulary.

    @property
    def token_ids(self) -> TokenIds | None:
        """What the model is told of the vocabulary, or None if it reads no tokens."""
        return self._encoder.token_ids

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
