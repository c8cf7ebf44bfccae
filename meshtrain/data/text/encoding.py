"""Tokenises documents as the objective says. This is the one place that tells their kinds apart.

Text("a b c")  --tokenise-->  {"text": [7, 8, 9]}  --cut-->  {"targets": [3, 7, 8, 9, 1]}
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshtrain.data.text import chat
from meshtrain.data.text.documents import (
    DOCUMENT,
    GIVEN,
    SIDES,
    Conversation,
    Example,
    Pair,
    Preference,
    Query,
    Record,
    Text,
    given_marks,
)
from meshtrain.data.text.objectives import Objective
from meshtrain.data.text.run_vocabulary import RunVocabulary
from meshtrain.data.text.vocabulary import Vocabulary
from meshtrain.language.errors import UserError, located
from meshtrain.language.features import Features, TokenIds, feature_lengths, token_features


class Encoder:
    """A model's features, with the objective and the vocabulary that fill them.

    Args:
        pack: Whether a row may hold several examples. It can if it has only token features.
    """

    def __init__(
        self, features: Features, objective: Objective | None, vocabulary: RunVocabulary, pack: bool
    ) -> None:
        self.features, self.objective, self.vocabulary = features, objective, vocabulary
        self.token_features = token_features(features)
        self.lengths = feature_lengths(features)
        self.packs = pack and len(self.token_features) == len(features)

    @property
    def tokenizer(self) -> Vocabulary:
        """If nothing gives one, the first use trains it."""
        return self.vocabulary.tokenizer

    @property
    def token_ids(self) -> TokenIds | None:
        """What the model is told of the vocabulary, or None if it reads no tokens."""
        return self.vocabulary.token_ids if self.token_features else None

    @property
    def token_ids_for_inference(self) -> TokenIds | None:
        """The same, where a token that ends a turn of the chat template also ends a text."""
        token_ids = self.token_ids
        # A plan must not train a vocabulary.
        if token_ids and self.vocabulary.existing and (stops := chat.stop_ids(self.tokenizer)):
            return dataclasses.replace(token_ids, eos=stops[0], other_stops=stops[1:])
        return token_ids

    @property
    def text_objective(self) -> Objective:
        if self.objective is None:
            raise UserError(
                "the data is text, so Data.objective must say how to tokenise it. Set it to "
                "@Continuation() for next tokens, @FillMask() for masked ones, @TextToText() for "
                "an encoder and a decoder, or @Classification() for labels."
            )
        return self.objective

    def tokenise(self, records: Sequence[Any]) -> list[Example]:
        """An example for each record. They are all of one kind. A plain text is not yet cut."""
        match records[0]:
            case Text():
                return [{"text": ids} for ids in self.tokenizer.encode([x.text for x in records])]
            case Pair():
                return self.text_objective.from_pairs(records, self.tokenizer)
            case Conversation():
                return self.text_objective.from_conversations(records, self.tokenizer)
            case Preference():
                sides = zip(*map(self.tokenise, zip(*records, strict=True)), strict=True)
                return [_of_preference(both) for both in sides]
            case Query():
                return [self._of_query(query) for query in records]
        return list(records)

    def _of_query(self, query: Query) -> Example:
        """Its ids are `inputs`, the prefix of a feature that has no ids of its own."""
        inputs = self.for_inference(query.prompt, False, query.place)["inputs"]
        return {"inputs": inputs, **dict.fromkeys(self.features, ()), DOCUMENT: query}

    def encode(self, records: Sequence[Record], rng: np.random.Generator) -> list[Example]:
        """The same, with an example for each row's length of a plain text."""
        examples = self.tokenise(records)
        if "text" not in examples[0] or self.token_features.keys() <= examples[0].keys() - {"text"}:
            return examples
        texts = (list(map(int, example["text"])) for example in examples)
        cut = self.text_objective.from_text
        return [piece for ids in texts for piece in cut(ids, self.tokenizer, self.lengths, rng)]

    def for_inference(self, record: Record, with_targets: bool, where: str) -> Example:
        """The example to predict from or, `with_targets`, to score. `where` is for messages."""
        match record:
            case Pair():
                objective = self.text_objective
                encode = objective.to_score if with_targets else objective.prompt
                with located(where):
                    return encode(record, self.tokenizer)
            case Conversation() if not with_targets:
                return self.text_objective.reply_prompt(record, self.tokenizer)
        return self.tokenise([record])[0]


def _of_preference(sides: Sequence[Example]) -> Example:
    """Each side whole. If a token joins the prompt to one side, both begin where it does."""
    example, given = {}, min(len(side.get("inputs", ())) for side in sides)
    for name, side in zip(SIDES, sides, strict=True):
        example[name] = ids = [*side.get("inputs", ()), *side["targets"]]
        example[given_marks(name)] = side.get(GIVEN) or [1] * given + [0] * (len(ids) - given)
    return example
