"""From a conversation to its ids, and to which of them the model is to learn.

The ids are those of the chat template's text for the whole conversation, as in transformers. The
model learns all that it must write after each generation prompt, through the token that ends the
turn. To read the code, start at `turns.py`.
"""

import bisect
from collections.abc import Sequence

from meshtrain.data.findings import FAULTS, note
from meshtrain.data.text.chat.rendering import ChatTemplate
from meshtrain.data.text.chat.transcript import Transcript, transcript_of
from meshtrain.data.text.chat.turns import Span, learned_spans, turn_ends
from meshtrain.data.text.documents import ASSISTANT, GIVEN, Conversation, Example
from meshtrain.data.text.vocabulary import DEFAULT_TEMPLATE, TOOL_TEMPLATE, Located, Vocabulary
from meshtrain.language.errors import UserError, located


def encode_conversations(
    conversations: Sequence[Conversation], vocabulary: Vocabulary
) -> list[Example]:
    """Each conversation's `targets`, and for each whether it is only given, and not learned."""
    texts, spans = [], []
    for conversation in conversations:
        with located(conversation.place):
            transcript = _transcript(conversation, vocabulary)
            spans.append(learned_spans(transcript))
        texts.append(transcript.text)
        _note_findings(transcript)
    return [
        {"targets": tokens.ids, GIVEN: _is_given(tokens, learned)}
        for tokens, learned in zip(vocabulary.locate(texts), spans, strict=True)
    ]


def encode_for_a_reply(conversation: Conversation, vocabulary: Vocabulary) -> list[int]:
    """The ids that prompt the assistant's next turn. A last turn of its own is written anew."""
    if conversation.messages and conversation.messages[-1]["role"] == ASSISTANT:
        conversation = conversation._replace(messages=conversation.messages[:-1])
    return vocabulary.encode([prompt_text(conversation, vocabulary)])[0]


def prompt_text(conversation: Conversation, vocabulary: Vocabulary) -> str:
    """The template's text for a conversation, with the generation prompt after it."""
    with located(conversation.place):
        transcript = _transcript(conversation, vocabulary, is_a_prompt=True)
    transcript.findings = {x: at for x, at in transcript.findings.items() if x in FAULTS}
    _note_findings(transcript)
    return transcript.text


def stop_ids(vocabulary: Vocabulary) -> tuple[int, ...]:
    """The ids that end a generated text: the tokenizer's own, and any that end a turn."""
    ends = [token for token in map(vocabulary.id_of, _turn_ends(vocabulary)) if token is not None]
    return tuple(dict.fromkeys([*vocabulary.token_ids.stops, *ends]))


def stop_texts(vocabulary: Vocabulary) -> list[str]:
    """What ends a turn and takes several tokens, as ChatML's `<|im_end|>` does for GPT-2."""
    return [end for end in _turn_ends(vocabulary) if vocabulary.id_of(end) is None]


def _turn_ends(vocabulary: Vocabulary) -> list[str]:
    names = vocabulary.chat_templates.keys() & {DEFAULT_TEMPLATE, TOOL_TEMPLATE}
    return [end for name in sorted(names) for end in turn_ends(_template(name, vocabulary))]


def _transcript(
    conversation: Conversation, vocabulary: Vocabulary, is_a_prompt: bool = False
) -> Transcript:
    templates = vocabulary.chat_templates
    name = TOOL_TEMPLATE if conversation.tools and TOOL_TEMPLATE in templates else DEFAULT_TEMPLATE
    if name not in templates:
        raise UserError(
            "this is a conversation, and the tokenizer has no chat template. Name a Jinja file "
            "with CHAT_TEMPLATE, or use the model's instruction-tuned version."
        )
    return transcript_of(_template(name, vocabulary), conversation, is_a_prompt)


def _template(name: str, vocabulary: Vocabulary) -> ChatTemplate:
    stops = (vocabulary.decode([token], keep_special=True) for token in vocabulary.token_ids.stops)
    special_tokens = tuple(vocabulary.special_tokens.items())
    source = vocabulary.chat_templates[name]
    return ChatTemplate(source, special_tokens, tuple(filter(str.strip, stops)), vocabulary.date)


def _note_findings(transcript: Transcript) -> None:
    def place(index: int) -> str:
        where, messages = transcript.marked.place, transcript.marked.messages
        return f"{where}, message {index + 1} ({messages[index]['role']})" if index >= 0 else where

    note({finding: place(index) for finding, index in transcript.findings.items()})


def _is_given(tokens: Located, learned: Sequence[Span]) -> list[int]:
    """0 for each token that has a character of a span, and 1 for the rest."""
    given = [1] * len(tokens.ids)
    starts, ends = [start for start, _ in tokens.spans], [end for _, end in tokens.spans]
    for start, end in learned:
        if start < end:
            first, last = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
            given[first:last] = [0] * (last - first)
    return given
