"""A conversation as its template writes it, with the place of each part and what was left out."""

import collections
import statistics
from collections.abc import Iterator

from meshtrain.data.findings import FAULTS, Finding
from meshtrain.data.text.chat.forms import forms_of, writes_python
from meshtrain.data.text.chat.marks import Part, unmarked, with_marks
from meshtrain.data.text.chat.rendering import ChatTemplate, TemplateFailed
from meshtrain.data.text.documents import ASSISTANT, USER, Conversation


class Transcript:
    """One form of a conversation, rendered.

    Attributes:
        marked: The conversation with its marks.
        parts: Those of each message, by its index. The tools' are at -1.
        findings: What the template left out, each with the index of a message that shows it.
    """

    def __init__(self, template: ChatTemplate, form: Conversation, is_a_prompt: bool) -> None:
        self.template = template
        self.text = template(form, is_a_prompt)
        for even_wordless in True, False:
            self.marked, parts = with_marks(form, even_wordless)
            self.written = unmarked(template(self.marked, is_a_prompt))
            if self.written.text == self.text:
                break
        else:
            raise TemplateFailed(
                "the chat template rewrites this conversation's texts, so its turns cannot be "
                "told apart. It may trim, wrap and cut them at a tag, and change their case."
            )
        self.parts: dict[int, list[Part]] = collections.defaultdict(list)
        for part in parts:
            self.parts[part.message].append(part)
        with_text = [
            x for x in parts if x.kind != "content" or form.messages[x.message]["content"].strip()
        ]
        self.findings = dict(reversed(list(self._left_out(with_text))))

    def places_of(self, message: int) -> list[int]:
        """Where the marks of one message stood, in order."""
        return sorted(x for part in self.parts[message] for x in self.written.places_of(part))

    def is_dropped(self, message: int) -> bool:
        """Whether the text has nothing of a message, or lacks one of its calls."""
        calls = [part for part in self.parts[message] if part.kind == "call"]
        has_nothing = bool(self.parts[message]) and not self.places_of(message)
        return has_nothing or not all(map(self.written.places_of, calls))

    def _left_out(self, parts: list[Part]) -> Iterator[tuple[Finding, int]]:
        messages = self.marked.messages
        turns = (index for index, x in enumerate(messages) if x["role"] in (USER, ASSISTANT))
        last_turn = max(turns, default=0)
        for part in parts:
            if len(self.written.places_of(part)) < len(part.marks):
                yield self._finding(part, is_earlier=part.message < last_turn), part.message

    def _finding(self, part: Part, is_earlier: bool) -> Finding:
        if part.kind in ("tool", "call"):
            return Finding.DROPPED_TOOLS if part.kind == "tool" else Finding.DROPPED_CALL
        if part.kind == "reasoning":
            return Finding.EARLIER_REASONING if is_earlier else Finding.LAST_REASONING
        message = self.marked.messages[part.message]
        if message["role"] == ASSISTANT and "tool_calls" in message:
            return Finding.TEXT_BESIDE_A_CALL
        if message["role"] == ASSISTANT and is_earlier and self.written.places_of(part):
            return Finding.EARLIER_REASONING  # It stood in the content, before a `</think>`.
        return Finding.DROPPED_MESSAGE


def transcript_of(
    template: ChatTemplate, conversation: Conversation, is_a_prompt: bool = False
) -> Transcript:
    """That of the first form which the template writes whole, or else of the one that loses least.

    Args:
        is_a_prompt: Whether the generation prompt is to follow.
    """
    findings = dict(_unusable(conversation))
    if Finding.BAD_TOOLS in findings:
        conversation = conversation._replace(tools=None)

    def fault_count(transcript: Transcript) -> int:
        faults = FAULTS & transcript.findings.keys()
        return len(faults) + writes_python(transcript.text, conversation)

    transcripts, failures = [], []
    for form in forms_of(conversation):
        try:
            transcripts.append(Transcript(template, form, is_a_prompt))
        except TemplateFailed as failure:
            failures.append(str(failure))
        if transcripts and not fault_count(transcripts[-1]):
            break
    if not transcripts:
        raise TemplateFailed(statistics.mode(failures))  # The one that no form mends.
    best = min(transcripts, key=fault_count)
    best.findings |= findings
    return best


def _unusable(conversation: Conversation) -> Iterator[tuple[Finding, int]]:
    """What no template can use."""
    tools = conversation.tools or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        yield Finding.BAD_TOOLS, -1
    for index, message in enumerate(conversation.messages):
        if message["role"] != ASSISTANT and message.get("weight"):
            yield Finding.UNUSED_WEIGHT, index
        elif message.get("weight", 1) not in (0, 1):
            yield Finding.BAD_WEIGHT, index
