"""What users' files hold, and what a model reads.

A *document* is text that has yet to be tokenised: a `Text`, a `Pair` or a `Conversation`, or
for post-training a `Preference` or a `Query` that is made of those. An *example* is a dict of ids
or arrays. `Encoder.tokenise` leads from the first to the second.
"""

import contextlib
import json
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeVar

Example = dict[str, Any]
Message = dict[str, Any]

# A tokenised example may have one of these, which holds 0 or 1 for each of its tokens.
GIVEN = "is_given"  # The token is read, and is not learned.
SECOND = "is_second"  # It belongs to the second text of a pair.
# The example of a `Query` keeps it under this name, and so do its rows, which stay on the host.
DOCUMENT = "document"

SIDES = ("chosen", "rejected")
ASSISTANT, USER = "assistant", "user"


class Text(NamedTuple):
    """Plain text, of any length."""

    text: str

    @property
    def texts(self) -> list[str]:
        return [self.text]


class Pair(NamedTuple):
    """Inputs, and what should follow from them."""

    inputs: str
    targets: Any = None  # A text or a label. A prompt has none.
    second_inputs: str | None = None  # The other text of a classifier's two.

    @property
    def texts(self) -> list[str]:
        return [x for x in (self.inputs, self.second_inputs, self.targets) if isinstance(x, str)]


class Conversation(NamedTuple):
    """What a chat template is given. An assistant's message is learned unless its `weight` is 0."""

    messages: list[Message]
    tools: Any = None  # The schemas of the functions that the assistant may call.
    options: Mapping[str, Any] = {}  # Further variables of the template, such as `enable_thinking`.
    place: str = "a conversation"  # Its file and row. Only its template can tell what it lacks.

    @property
    def texts(self) -> list[str]:
        parts = filter(None, (self.messages, self.tools))
        return [json.dumps(part, ensure_ascii=False, default=str) for part in parts]


class Preference(NamedTuple):
    """Two completions, each with the same prompt."""

    chosen: Pair | Conversation
    rejected: Pair | Conversation

    @property
    def texts(self) -> list[str]:
        return self.chosen.texts + self.rejected.texts


class Query(NamedTuple):
    """A prompt to sample from, with the other columns of its row."""

    prompt: Pair | Conversation
    columns: dict[str, Any]
    place: str

    @property
    def texts(self) -> list[str]:
        return self.prompt.texts

    @property
    def as_written(self) -> str | list[Message]:
        return self.prompt.inputs if isinstance(self.prompt, Pair) else self.prompt.messages

    def with_columns(self, names: Iterable[str]) -> "Query":
        """With None for each that it lacks."""
        return self._replace(columns=dict.fromkeys(names) | self.columns)


Document = Text | Pair | Conversation | Preference | Query
# Files of arrays and of ids hold examples already.
Record = Document | Example
_Item = TypeVar("_Item")


def given_marks(feature: str) -> str:
    """The name of an example's `GIVEN` for a feature. Each side of a preference has its own."""
    return f"{feature}_{GIVEN}" if feature in SIDES else GIVEN


def marked_lengths(lengths: Mapping[str, int], fields: Container[str]) -> dict[str, int]:
    """For each of the `given_marks` among some fields, how many tokens a row has room for."""
    return {given_marks(name): x for name, x in lengths.items() if given_marks(name) in fields}


def is_learned(message: Message) -> bool:
    return message["role"] == ASSISTANT and message.get("weight", 1) != 0


def parsed(value: Any) -> Any:
    """The value that a JSON text spells. Anything else is returned as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def batched(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    """The items in lists of `size`. The last list may be shorter."""
    unread = iter(items)
    while chunk := list(islice(unread, size)):
        yield chunk
