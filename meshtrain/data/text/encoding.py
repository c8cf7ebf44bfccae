"""From the examples that the data gives to the rows that the model reads.

{"text": "a b c"}  --encode-->  {"targets": [3, 7, 8, 9, 1]}  --rows-->  arrays [rows, length]
"""

from collections.abc import Sequence

import numpy as np

from meshtrain.data.files.formats import TEXT_FIELDS, Example
from meshtrain.data.rows.packing import Rows, can_pack, make_rows, token_features
from meshtrain.data.text.objectives import Lengths, Objective
from meshtrain.data.text.run_vocabulary import RunVocabulary
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError
from meshtrain.language.features import Features, TokenIds


def word_features(features: Features) -> list[str]:
    """The features whose ids are the vocabulary's, prefixes included. A class label is not one."""
    words = {
        name: feature for name, feature in token_features(features).items() if feature.holds_words
    }
    prefixes = [feature.prefix for feature in words.values() if feature.prefix]
    return [*words, *prefixes]


def feature_lengths(features: Features) -> Lengths:
    """The sequence length of each token feature. A prefix has that of the row that it shares."""
    lengths = {}
    for name, feature in token_features(features).items():
        lengths[name] = feature.length.size
        if feature.prefix:
            lengths[feature.prefix] = feature.length.size
    return lengths


class Encoder:
    """Tokenises examples as the objective says, and lays them out in rows.

    Args:
        features: What the model reads from each example.
        pack: Whether a row may hold several examples.
    """

    def __init__(
        self, features: Features, objective: Objective | None, vocabulary: RunVocabulary, pack: bool
    ) -> None:
        self.features = features
        self.token_features = token_features(features)
        self.lengths = feature_lengths(features)
        self.packs = pack and can_pack(features)
        self._objective = objective
        self._vocabulary = vocabulary

    @property
    def token_ids(self) -> TokenIds | None:
        """What the model is told of the vocabulary, or None if it reads no tokens."""
        return self._vocabulary.token_ids if self.token_features else None

    @property
    def tokenizer(self) -> Vocabulary:
        return self._vocabulary.tokenizer

    @property
    def objective(self) -> Objective:
        if self._objective is None:
            raise UserError(
                "the data is text, so Data.objective must say how to tokenise it. Set it to "
                "@Continuation() for next tokens, @FillMask() for masked ones, @TextToText() for "
                "an encoder and a decoder, or @Classification() for labels."
            )
        return self._objective

    def encode(self, examples: Sequence[Example], rng: np.random.Generator) -> list[Example]:
        """Tokenises examples of text, which are all of one kind. Others are returned as they are.

        A pair gives one example. A plain text gives one for each row's length of it.
        """
        if not examples:
            return []
        first = examples[0]
        text_fields = _text_fields(first)
        ready_fields = first.keys() - text_fields
        if not text_fields or self.token_features.keys() <= ready_fields:
            return list(examples)

        objective, tokenizer = self.objective, self.tokenizer
        if "messages" in text_fields:
            return objective.from_conversations(examples, tokenizer)
        if "inputs" in text_fields and "targets" in first:
            return objective.from_pairs(examples, tokenizer)

        field = "text" if "text" in text_fields else text_fields.pop()
        if isinstance(first[field], str):
            documents = tokenizer.encode([example[field] for example in examples])
        else:
            documents = [example[field].tolist() for example in examples]
        encoded: list[Example] = []
        for ids in documents:
            encoded.extend(objective.from_text(ids, tokenizer, self.lengths, rng))
        return encoded

    def rows(self, examples: Sequence[Example]) -> Rows:
        """Training rows for tokenised examples."""
        if not examples:
            return {}
        return make_rows(examples, self.features, self.token_ids, self.packs)

    def from_piece(self, ids: list[int], rng: np.random.Generator) -> Example:
        """The example for a piece of a plain text, which is cut to fit a row already."""
        return self.objective.from_piece(ids, self.tokenizer, rng)


def _text_fields(example: Example) -> set[str]:
    """The fields that the objective has yet to work on."""
    fields = {name for name in TEXT_FIELDS if isinstance(example.get(name), str)}
    if "text" in example:
        fields.add("text")  # Even as ids, a document has yet to be cut and framed.
    return fields
