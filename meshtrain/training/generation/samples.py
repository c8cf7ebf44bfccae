"""What is asked of the engine, and the texts that it writes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshtrain.data.text import chat
from meshtrain.data.text.vocabulary import Vocabulary


class Request(NamedTuple):
    """One prompt."""

    ids: Mapping[str, Sequence[int]]  # What the model's `prefill_ids` made of it.
    max_tokens: int
    stop_strings: Sequence[str] = ()


@dataclasses.dataclass
class Sample:
    """One text for a request.

    Attributes:
        place: The request's, among those of the call.
        number: Its own, among that request's samples.
        tokens: Those written so far, with any that stopped it.
        has_stopped: Whether it has written a stop token or a stop string.
    """

    request: Request
    place: int
    number: int = 0
    tokens: list[int] = dataclasses.field(default_factory=list)
    has_stopped: bool = False

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.tokens) >= self.request.max_tokens

    @property
    def length(self) -> int:
        """With its prompt. That is also the position of its next token."""
        return len(self.request.ids["targets"]) + len(self.tokens)

    @property
    def ids(self) -> dict[str, Sequence[int]]:
        """The request's, with what it has written."""
        return {**self.request.ids, "targets": [*self.request.ids["targets"], *self.tokens]}


class Stops:
    """What ends a text in one vocabulary: the end of a text or of a turn, or a stop string."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.ids, self._texts = frozenset(chat.stop_ids(vocabulary)), chat.stop_texts(vocabulary)

    def append(self, sample: Sample, token: int) -> None:
        """Adds a token to the sample, which may stop it."""
        sample.tokens.append(token)
        sample.has_stopped = token in self.ids or self._ends_a_stop_string(sample)

    def text_of(self, sample: Sample) -> str:
        """With no special tokens, and without whatever stopped it."""
        text = self._vocabulary.decode([token for token in sample.tokens if token not in self.ids])
        return before_any(text, [*self._texts, *sample.request.stop_strings])

    def _ends_a_stop_string(self, sample: Sample) -> bool:
        if not (strings := [*self._texts, *sample.request.stop_strings]):
            return False
        # A token is at least a byte. The one before them keeps a space at their start.
        count = max(len(string.encode()) for string in strings)
        tail = [sample.request.ids["targets"][-1], *sample.tokens[-count - 1 :]]
        before, *latest = tail[-count - 1 :]
        text = self._vocabulary.decode([before, *latest], keep_special=True)
        text = text.removeprefix(self._vocabulary.decode([before], keep_special=True))
        return any(string in text for string in strings)


def before_any(text: str, strings: Sequence[str]) -> str:
    """The text, up to the first place where one of the strings starts."""
    return text[: min((text.find(x) for x in strings if x in text), default=len(text))]
