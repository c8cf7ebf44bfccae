"""The vocabulary of a run: one that exists already, or else one trained on the run's text."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Sequence

from meshtrain.data.text.vocabulary import (
    DEFAULT_TEMPLATE,
    MASK,
    TOOL_TEMPLATE,
    Vocabulary,
    trained_token_ids,
)
from meshtrain.language.errors import UserError
from meshtrain.language.features import TokenIds

DEFAULT_VOCAB_SIZE = 1024


class RunVocabulary:
    """Finds or trains a run's tokenizer, each only when it is first needed.

    A model can be built and planned from `token_ids` alone, with no example read.

    Args:
        find_existing: Gives the vocabulary of the task, the settings or the first weights, or None.
        train: Trains one of a size, with some symbols.
        size: `VOCAB_SIZE`, if it is set.
        symbols: The pieces that the objective needs, such as [MASK].
        find_template: Gives a chat template to use in place of the tokenizer's, or None.
        date: What a chat template is told is today.
    """

    def __init__(
        self,
        find_existing: Callable[[], Vocabulary | None],
        train: Callable[[int, Sequence[str]], Vocabulary],
        size: int | None,
        symbols: Sequence[str],
        find_template: Callable[[], str | None],
        date: datetime.date,
    ) -> None:
        self._date = date
        self._find_template = find_template
        self._find_existing = find_existing
        self._train = train
        self._size = size
        self._symbols = symbols

    @functools.cached_property
    def existing(self) -> Vocabulary | None:
        """The vocabulary that needs no training, if there is one."""
        vocabulary = self._find_existing()
        if vocabulary and MASK in self._symbols:
            vocabulary.reserve_mask(self._size)
        return vocabulary

    @functools.cached_property
    def token_ids(self) -> TokenIds:
        """What the model is told. Its size is `VOCAB_SIZE`, which may exceed the tokenizer's."""
        if self.existing is None:
            return trained_token_ids(self._size or DEFAULT_VOCAB_SIZE)
        token_ids = self.existing.token_ids
        if self._size is None:
            return token_ids
        if token_ids.size > self._size:
            raise UserError(
                f"the tokenizer has {token_ids.size} tokens, but the model's vocabulary has only "
                f"{self._size} (VOCAB_SIZE). Use the model's own tokenizer or, for a new "
                f"model, set VOCAB_SIZE = {token_ids.size}."
            )
        return dataclasses.replace(token_ids, size=self._size)

    @functools.cached_property
    def tokenizer(self) -> Vocabulary:
        """The existing vocabulary, or else a SentencePiece model that is trained now."""
        template = self._find_template()
        tokenizer = self.existing or self._train(self.token_ids.size, self._symbols)
        tokenizer.date = self._date
        if template:
            names = {DEFAULT_TEMPLATE, *tokenizer.chat_templates.keys() & {TOOL_TEMPLATE}}
            tokenizer.chat_templates = {
                **tokenizer.chat_templates,
                **dict.fromkeys(names, template),
            }
        return tokenizer
