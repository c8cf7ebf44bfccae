"""A run's data, joined to its model's features and its vocabulary.

`Corpus` is what the other rooms see of the data. It wires together four parts:

    origins.py               which data the settings name, and the `Source` that reads it
    text/encoding.py         from examples to token ids, and from those to rows
    text/run_vocabulary.py   which vocabulary the run uses
    eval_sets.py             the examples and metrics to evaluate on
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from meshtrain.data.eval_sets import EvalSet, read_eval_sets
from meshtrain.data.files.formats import Example
from meshtrain.data.origins import choose_origin, example_files
from meshtrain.data.settings import Data
from meshtrain.data.source import Source
from meshtrain.data.stream import Reader
from meshtrain.data.text.encoding import Encoder, word_features
from meshtrain.data.text.packing import Rows, token_features
from meshtrain.data.text.run_vocabulary import RunVocabulary
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.features import Features, TokenIds, row_arrays


class Corpus:
    """The training data, evaluation sets and vocabulary of one run.

    Nothing is read until a method needs it.

    Args:
        features: What the model reads from each example.
        vocabulary: For text that the task leaves untokenised. If None, one is trained.
    """

    def __init__(
        self, data: Data, features: Features, vocabulary: Vocabulary | None, seed: int
    ) -> None:
        self.data = data
        self.features = features
        self.seed = seed
        self._reads_tokens = bool(token_features(features))
        self._origin = choose_origin(data, features, seed)
        self._eval_files = None
        if data.eval_file:
            self._eval_files = example_files(data.eval_file, "EVAL_FILE", data, features)
        self._run_vocabulary = RunVocabulary(
            find_existing=lambda: self._origin.vocabulary(vocabulary),
            training_examples=self._origin.examples_for_vocabulary,
            size=data.vocab_size,
            symbols=data.objective.symbols if data.objective else (),
        )
        self._encoder = Encoder(features, data.objective, self._run_vocabulary, data.pack)

    # Training and evaluation.

    def check_files(self, training: bool) -> None:
        """Refuses an `EVAL_FILE`, or in training a `TRAIN_FILE`, that matches no file."""
        if training:
            self._origin.check_files()
        if self._eval_files:
            self._eval_files.paths()

    def stream(self, batch_size: int, shards: int, wanted: Iterable[int] | None = None) -> Source:
        """The training batches, cut into `shards` shards: all of them, or the `wanted` ones."""
        if wanted is None:
            wanted = range(shards)
        return self._origin.source(self._encoder, batch_size // shards, shards, wanted)

    def reader(self, index: int, shards: int, rows: int) -> Reader:
        """The examples of shard `index`, before they are encoded. It gives `rows` to a batch."""
        return self._origin.reader(self._encoder, rows, shards, index)

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a saved position in the data to mean the same."""
        identity = {
            "training data": self._origin.identity(),
            "packing": self.data.pack,
            "RANDOM_SEED": self.seed,
        }
        arrays = row_arrays(self.features)
        for name in self.features:
            shape, _ = arrays[name]
            identity[f"feature {name}"] = str(shape)
        return identity

    def eval_sets(self) -> list[EvalSet]:
        """One set for `EVAL_FILE`, or else for each task that has the evaluation split."""
        if not self._eval_files:
            return self._origin.eval_sets(self._encoder)
        name = ",".join(path.name for path in self._eval_files.paths()[:3])
        task = self._eval_files.task(self.data.eval_split, self.data.metrics)
        return read_eval_sets({name: task}, self.data, self._encoder, self.seed)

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
        return self.vocabulary.files() if self._reads_tokens else {}

    # Encoding.

    @property
    def word_features(self) -> list[str]:
        """The features whose ids are the vocabulary's."""
        return word_features(self.features)

    def encode(self, examples: Sequence[Example], rng: np.random.Generator) -> list[Example]:
        """Tokenises examples of text. Others are returned as they are."""
        return self._encoder.encode(examples, rng)

    def rows(self, examples: Sequence[Example]) -> Rows:
        """Training rows for tokenised examples."""
        return self._encoder.rows(examples)
