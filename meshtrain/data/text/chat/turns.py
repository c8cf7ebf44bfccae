"""Finds what the model must write: from the end of a generation prompt through the end of the turn.

    text       <|user|>Hi<|end|><|assistant|><think></think>Hello!<|end|><|user|>Bye<|end|>
    prompt     <|user|>Hi<|end|><|assistant|>
    trained                                  ^^^^^^^^^^^^^^^^^^^^^^^^^^^^

A prompt is not always the start of the text. Templates move the tools to the last question, and cut
the reasoning from earlier turns. So the two are laid side by side at the last mark that they share.
That also lets a prompt be rendered from the last few messages alone, which keeps the work linear.
"""

import bisect
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshtrain.data.findings import FAULTS, Finding
from meshtrain.data.text.chat.marks import TAG, after_the_marks, unmarked
from meshtrain.data.text.chat.rendering import ChatTemplate, TemplateFailed
from meshtrain.data.text.chat.transcript import Transcript, transcript_of
from meshtrain.data.text.documents import ASSISTANT, USER, Conversation, Message, is_learned

_PART_OF_A_TAG = re.compile(r"(<[^<>\s]*|\[/?[A-Z_]*)\Z")


class Span(NamedTuple):
    """Some characters of a transcript's text."""

    start: int
    end: int


def learned_spans(transcript: Transcript) -> list[Span]:
    """The span of each turn that is to be learned, in order."""
    spans, messages = [], transcript.marked.messages
    all_marks = sorted(
        (place, index)
        for index in range(-1, len(messages))
        for place in transcript.places_of(index)
    )
    end = 0
    for index, context in _replies_and_contexts(transcript):
        try:
            start = max(_agreement(transcript, context, is_a_prompt=True)[0], end)
        except TemplateFailed:
            if any(messages[earlier]["role"] == USER for earlier in context):
                raise
            transcript.findings.setdefault(Finding.UNPROMPTED_REPLY, index)
            continue
        end = max(_end_of_turn(transcript, context, index, _tail(all_marks, index, start)), start)
        if is_learned(messages[index]):
            spans.append(Span(start, end))
    return spans


def _replies_and_contexts(transcript: Transcript) -> Iterator[tuple[int, list[int]]]:
    """Each assistant's message that was written, and the messages that its prompt is made from.

    Those are the system's, the last question, and all from the last reply after that. They are a
    conversation that a template takes, whatever order of roles it insists on.
    """
    messages = transcript.marked.messages
    opening = next((i for i, x in enumerate(messages) if x["role"] in (USER, ASSISTANT)), 0)
    question: list[int] = []
    recent = opening
    for index, message in enumerate(messages):
        if message["role"] == ASSISTANT and not transcript.is_dropped(index):
            yield index, [*range(opening), *question, *range(recent, index)]
        if message["role"] == USER and transcript.places_of(index):
            question, recent = [index], index + 1
        elif message["role"] == ASSISTANT and transcript.places_of(index):
            recent = index


def _agreement(
    transcript: Transcript, context: Sequence[int], is_a_prompt: bool
) -> tuple[int, bool]:
    """How far into the text the rendering of some messages reaches, and whether all of it does."""
    messages = transcript.marked.messages
    excerpt = transcript.marked._replace(messages=[messages[i] for i in context])
    try:
        other = unmarked(transcript.template(excerpt, is_a_prompt))
    except TemplateFailed:  # The last question may be a tool's result, which Qwen3.5 tells apart.
        if not context or len(context) > context[-1]:
            raise
        return _agreement(transcript, range(context[-1] + 1), is_a_prompt)

    shared = [(0, 0, 0)]  # Each mark's message, its place in `other`, and its place in the text.
    for index in context:
        nth = -1 if messages[index]["role"] == USER else 0  # Equal questions share their marks.
        for part in transcript.parts[index]:
            for mark in other.places.keys() & set(part.marks):
                for place in transcript.written.places_of(part._replace(marks=(mark,))):
                    shared.append((index, other.places[mark][nth], place))
    _, there, here = max(shared)
    rest = other.text[there:]
    common = _common_start(rest, transcript.text[here : here + len(rest)])
    return here + len(common), common == rest


def _common_start(first: str, second: str) -> str:
    """What two texts begin alike with. `<think>` and `<tool_call>` have nothing in common."""
    if second.startswith(first):
        return first
    return _PART_OF_A_TAG.sub("", os.path.commonprefix([first, second]))  # noqa: RUF071


def _tail(all_marks: Sequence[tuple[int, int]], index: int, start: int) -> tuple[int, int | None]:
    """Where a turn's end must lie: after its own last mark, and before the next of another's."""
    number = bisect.bisect_left(all_marks, (start + 1,))
    while number < len(all_marks) and all_marks[number][1] <= index:
        place, message = all_marks[number]
        if message < 0:
            break
        start, number = place, number + 1
    return start, all_marks[number][0] if number < len(all_marks) else None


def _end_of_turn(
    transcript: Transcript, context: Sequence[int], index: int, tail: tuple[int, int | None]
) -> int:
    template, text = transcript.template, transcript.text
    start, limit = tail[0], tail[1] or len(text)
    closer = _closer(template)
    ends = _any_of(closer, *template.stops)
    quoted = len(ends.findall(after_the_marks(transcript.marked.messages[index])))
    if found := list(itertools.islice(ends.finditer(text, start, limit), quoted + 1)):
        return found[-1].end()

    # Here the template ends a call, or a turn that is not the last, in another way.
    end, is_whole = _agreement(transcript, [*context, index], is_a_prompt=False)
    end = min(end, limit)
    if not (closer and is_whole):  # As in GLM, the next header may be what ends a turn.
        following = re.compile(rf"\s*(?:{TAG})?").match(text, end, limit)
        assert following
        return following.end()
    return start + len(text[start:end].rstrip())


@functools.cache
def _any_of(*texts: str) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(text) for text in texts if text) or "(?!)")


def _tags_in(text: str, template: ChatTemplate) -> list[str]:
    return re.findall(f"{_any_of(*template.stops).pattern}|{TAG}", text)


@functools.cache
def _closer(template: ChatTemplate) -> str:
    """The tag that ends a conversation's last reply, or nothing if there is none.

    Several may follow a reply, as in `<|END_RESPONSE|><|END_OF_TURN_TOKEN|>`. Of those that follow
    every reply, a known stop is the one, or else the tag that also ends a question.
    """

    def tags_after(message: int, length: int) -> list[str]:
        transcript = transcript_of(template, Conversation(_PLAIN_TURNS[:length]), length % 2 == 1)
        places = transcript.places_of(message)
        return _tags_in(transcript.text[places[-1] :], template) if places else []

    try:
        question, last, earlier = tags_after(0, 1), tags_after(1, 2), tags_after(1, 3)
    except TemplateFailed:
        return ""
    always = os.path.commonprefix([last, earlier])  # noqa: RUF071
    stops = [tag for tag in always if tag in template.stops]
    return next(iter(stops + [tag for tag in question[:1] if tag in always] + last), "")


@functools.cache
def turn_ends(template: ChatTemplate) -> list[str]:
    """The tags that end a turn of the assistant's, and never stand within one."""
    ends, within = [], set()
    for call_count in 0, 1, 2:
        with contextlib.suppress(TemplateFailed):
            transcript = transcript_of(template, _sample_conversation(call_count))
            if call_count and FAULTS & transcript.findings.keys():
                continue
            for start, end in learned_spans(transcript):
                turn = transcript.text[start:end]
                tags = _tags_in(turn, template)
                if tags and turn.endswith(tags[-1]):
                    ends.append(tags.pop())
                within.update(tags)
    return [end for end in dict.fromkeys(ends) if end not in within]


_PLAIN_TURNS: list[Message] = [
    {"role": USER, "content": "one"},
    {"role": ASSISTANT, "content": "two"},
    {"role": USER, "content": "three"},
    {"role": ASSISTANT, "content": "four", "reasoning_content": "five"},
]


def _sample_conversation(call_count: int) -> Conversation:
    """One with every kind of turn. Mistral wants ids of nine characters."""
    ids = [f"call{number:05}" for number in range(call_count)]
    function = {"name": "ring", "arguments": {"times": 2}}
    calls = [{"id": name, "type": "function", "function": function} for name in ids]
    results = [{"role": "tool", "tool_call_id": name, "content": "done"} for name in ids]
    tool_use: list[Message] = [{"role": ASSISTANT, "tool_calls": calls}, *results] if calls else []
    return Conversation([_PLAIN_TURNS[0], *tool_use, *_PLAIN_TURNS[1:]])
