"""Finds where a template puts each part of a conversation, whatever else it writes.

The conversation is rendered a second time, with a numbered mark after the first and the last word
of each part. Taking the marks out again gives the first text, and their places in it:

    marked    <|user|>Is① it day?②<|end|><|assistant|>Yes③<|end|>
    text      <|user|>Is it day?<|end|><|assistant|>Yes<|end|>        ① at 10, ② at 18, ③ at 41

A part whose mark is missing was left out. Marks keep clear of what templates look at: the spaces
at a text's ends, tags such as `</think>`, and commands such as `/no_think`. They are digits, which
no change of case and no JSON escaping alters.
"""

import collections
import copy
import re
from typing import Any, Literal, NamedTuple

from meshtrain.data.text.chat.forms import REASONING_KEYS, function_of
from meshtrain.data.text.documents import USER, Conversation, Message

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"

_MARK_START = "7391504628"
_MARK = re.compile(rf"{_MARK_START}(\d{{8}})")
_UNMARKED = rf"\s|{TAG}|(?<!\S)/\w+"
_FIRST_WORD = re.compile(rf"(?:{_UNMARKED})*+(?:(?!{_UNMARKED}).)+", re.DOTALL)
_AFTER_THE_LAST_WORD = re.compile(
    r"(?:\s|>[^<>\s]+<|\][A-Z_]+/?\[|\w+/(?!\S))*+"
)  # Read backwards.

Kind = Literal["content", "reasoning", "call", "tool"]


class Part(NamedTuple):
    """One text of a conversation: a message's content or reasoning, or a function's name."""

    message: int  # Its index, or -1 for a tool.
    kind: Kind
    marks: tuple[int, ...]
    repeat: int  # How many earlier parts have the same marks.


class Written(NamedTuple):
    """A template's text, and the places in it at which each mark stood."""

    text: str
    places: dict[int, list[int]]

    def places_of(self, part: Part) -> list[int]:
        """Those of the part's marks that were written."""
        found = (self.places.get(mark, []) for mark in part.marks)
        return [places[part.repeat] for places in found if len(places) > part.repeat]


def unmarked(marked_text: str) -> Written:
    pieces = _MARK.split(marked_text)
    places, length = collections.defaultdict(list), 0
    for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(piece)
        places[int(mark)].append(length)
    return Written("".join(pieces[::2]), dict(places))


def with_marks(conversation: Conversation, even_wordless: bool) -> tuple[Conversation, list[Part]]:
    """A marked copy, and its parts in order.

    Args:
        even_wordless: Whether to mark a message that is empty or all tags. A template may notice.
    """
    parts: list[Part] = []
    # Equal messages of the user's stay equal, since Mistral's template compares them.
    equals: dict[str, Part] = {}

    def mark(text: Any, message: int, kind: Kind, is_users: bool = False) -> Any:
        if not isinstance(text, str):
            return text
        places = _places_for_marks(text)
        if even_wordless and kind == "content" and "tool_calls" not in messages[message]:
            places = places or [len(text.rstrip())]
        if not places:
            return text
        part = Part(message, kind, tuple(2 * len(parts) + i for i in range(len(places))), repeat=0)
        if is_users and text in equals:
            part = equals[text]._replace(message=message, repeat=equals[text].repeat + 1)
        if is_users:
            equals[text] = part
        parts.append(part)
        for place, number in reversed(list(zip(places, part.marks, strict=True))):
            text = f"{text[:place]}{_MARK_START}{number:08}{text[place:]}"
        return text

    tools, messages = copy.deepcopy(conversation.tools), copy.deepcopy(conversation.messages)
    for function in map(function_of, tools or ()):
        if "name" in function:
            function["name"] = mark(function["name"], -1, "tool")
    for index, message in enumerate(messages):
        if keys := [key for key in REASONING_KEYS if key in message]:
            message |= dict.fromkeys(keys, mark(message[keys[0]], index, "reasoning"))
        if "content" in message:
            message["content"] = mark(message["content"], index, "content", message["role"] == USER)
        for function in map(function_of, message.get("tool_calls", ())):
            function["name"] = mark(function["name"], index, "call")
    return conversation._replace(messages=messages, tools=tools), parts


def after_the_marks(message: Message) -> str:
    """What a marked message has after its last mark: closing tags, or a call's arguments."""
    if calls := message.get("tool_calls"):
        return str(function_of(calls[-1]).get("arguments", ""))
    return _MARK.split(message.get("content") or "")[-1]


def _places_for_marks(text: str) -> list[int]:
    if not (first := _FIRST_WORD.match(text)):
        return []
    tail = _AFTER_THE_LAST_WORD.match(text[::-1])
    assert tail
    return sorted({first.end(), max(len(text) - tail.end(), first.end())})
