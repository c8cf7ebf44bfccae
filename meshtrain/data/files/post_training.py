"""TRL's tables for post-training: preference pairs, and prompts with columns for a reward."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

from etils import epath

from meshtrain.data.files import conversations
from meshtrain.data.files.file_types import TABLE_TYPES, file_type
from meshtrain.data.files.formats import FileFormat
from meshtrain.data.files.plain_text import is_blank, passages
from meshtrain.data.files.tables.columns import Columns, Row, as_text, is_null
from meshtrain.data.files.text_files import TextFiles
from meshtrain.data.findings import Finding, note
from meshtrain.data.text.documents import (
    ASSISTANT,
    SIDES,
    Conversation,
    Message,
    Pair,
    Preference,
    Query,
    is_learned,
)
from meshtrain.data.text.objectives import only_inputs
from meshtrain.language.errors import UserError

_PROMPT_LIKE = ("instruction", "question", "query", "input", "context")


@dataclasses.dataclass(frozen=True)
class _MethodsFiles(TextFiles):
    """Reads other columns with the settings of `TextFiles`."""

    unread: ClassVar[tuple[str, ...]]  # The settings that mean nothing here.

    @classmethod
    def like(cls, files: FileFormat) -> FileFormat | Self:
        """A format of the user's own stays as it is."""
        if type(files) is not TextFiles:
            return files
        for field in filter(files._is_set, cls.unread):
            raise UserError(f"{field.upper()} has no effect with this METHOD; leave it unset")
        return cls(**vars(files))


@dataclasses.dataclass(frozen=True)
class PreferenceFiles(_MethodsFiles):
    """Tables of `chosen` and `rejected`. With no `prompt`, that is the two sides' common start."""

    unread = ("targets_column", "text_column", "labels")

    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Any]:
        if file_type(path) not in TABLE_TYPES:
            raise UserError(
                f"{path} is read as plain text, but DPO learns from the columns `chosen` and "
                f"`rejected`. Give a table ({', '.join(TABLE_TYPES)})."
            )
        sides: Columns = {side: side for side in SIDES}
        choices: list[Columns] = [
            {**prompt, **sides} for prompt in self._choices(with_targets=False)
        ]
        if not (self.inputs_template or self.messages_column or self._is_set("inputs_column")):
            prompts = ("prompt", "inputs", "messages", "conversations")
            choices = [*({"inputs": name, **sides} for name in prompts), sides]
        preference = None
        for _, preference in self._documents(path, choices, others=lambda _: True):
            yield preference
        if preference is None:
            note({Finding.NO_ROWS: str(path)})

    def _document(self, row: Row, columns: Columns) -> Any:
        place, values, others = row
        self._apply_template(values, columns)
        prompt = values.get("inputs", values.get("messages", others.get("prompt")))
        only_inputs(Pair("", second_inputs=values.get("inputs:2")))  # Refuses a second column.
        sides: list[Pair | Conversation]
        cells = [_as_list(values[side]) for side in SIDES]
        if any(map(conversations.holds_messages, [prompt, *cells])):
            lists = _conversations(None if is_null(prompt) or not prompt else prompt, cells)
            sides = [conversations.conversation_of(x, others, place) for x in lists]
            has_prompt = not is_learned(lists[0][0])
        else:
            texts = [as_text(cell, side) for cell, side in zip(cells, SIDES, strict=True)]
            if is_null(prompt):
                # A space belongs to the word after it.
                prompt = texts[0][: _common_length(*texts)].removesuffix(" ")
                texts = [text.removeprefix(prompt) for text in texts]
            prompt = as_text(prompt, columns.get("inputs", "prompt"))
            sides = [self.prefixed(Pair(prompt, text)) for text in texts]
            has_prompt = not is_blank(prompt)
            if conversations.given_context(others):
                note({Finding.UNREAD_CONTEXT: place})
        has_no_column = not values.keys() - SIDES
        if has_no_column and not has_prompt and any(map(_may_be_a_prompt, others.items())):
            note({Finding.DROPPED_PROMPT: place})
        elif has_no_column and conversations.given_context(others, _PROMPT_LIKE):
            note({Finding.UNREAD_PROMPT: place})
        elif not has_prompt:
            note({Finding.EMPTY_INPUTS: place})
        if sides[0] == sides[1]:
            note({Finding.NO_PREFERENCE: place})
        return Preference(*sides)


def _may_be_a_prompt(column: tuple[str, Any]) -> bool:
    name, value = column
    is_text = isinstance(value, str) and not is_blank(value)
    is_read = name.strip().lower() in (*SIDES, *conversations.CONTEXT_COLUMNS)
    return not is_read and (is_text or conversations.holds_messages(value))


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(first, second, strict=False)) if x != y)
    return next(differences, min(len(first), len(second)))


def _as_list(cell: Any) -> Any:
    """One message may stand without a list."""
    return [cell] if isinstance(cell, dict) else cell


def _conversations(prompt: Any, cells: list[Any]) -> list[list[Message]]:
    """Both sides in full. Only what follows the prompt is learned."""
    chosen, rejected = (conversations.messages_of(cell, ASSISTANT) for cell in cells)
    given = [] if prompt is None else conversations.messages_of(prompt, conversations.USER)
    if given and _says_the_same(given[-1], chosen[-1]):  # `messages` may be the chosen side, whole.
        given.pop()
    # Each side keeps at least its last message, even if the two are the same.
    shared = _common_length(chosen[:-1], rejected[:-1])
    start = chosen[:shared]
    asked = given[:-1] if given and given[-1]["role"] == ASSISTANT else given
    if all(any(_says_the_same(x, y) for y in start) for x in asked or given):
        given, chosen, rejected = start, chosen[shared:], rejected[shared:]  # The sides repeat it.
    else:  # They may repeat its end.
        sizes = range(1, min(shared, len(given)) + 1)
        repeats = (n for n in sizes if all(map(_says_the_same, given[-n:], start)))
        repeated = max(repeats, default=0)
        chosen, rejected = chosen[repeated:], rejected[repeated:]
    for side, messages in zip(SIDES, (chosen, rejected), strict=True):
        if not any(map(is_learned, messages)):
            raise UserError(f"`{side}` has no message of the assistant's after the prompt")
    return [conversations.unlearned(given) + messages for messages in (chosen, rejected)]


def _says_the_same(first: Message, second: Message) -> bool:
    contents = {str(x.get("content")).strip() for x in (first, second)}
    return first["role"] == second["role"] and len(contents) == 1


@dataclasses.dataclass(frozen=True)
class PromptFiles(_MethodsFiles):
    """Prompts to sample from. Each keeps its row's other columns."""

    gives = "prompts"
    unread = ("targets_column", "labels")

    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Any]:
        if file_type(path) not in TABLE_TYPES:
            for number, text in enumerate(passages(path, self.encoding, self.unit, {"prompt"}), 1):
                yield Query(self.prefixed(Pair(text)), {}, f"{path}, prompt {number}")
            return
        choices = sorted(self._choices(False), key=lambda x: x != {"inputs": "prompt"})
        for row, document in self._documents(path, choices, others=lambda _: True):
            if isinstance(document, Conversation):
                document = _without_its_reply(document, is_a_prompt="messages" not in row.fields)
            elif is_blank(document.texts[0]):
                note({Finding.EMPTY_INPUTS: row.place})
            if not isinstance(document, Pair | Conversation):
                document = Pair(document.texts[0])
            columns = {name: x for name, x in row.others.items() if name != "prompt"}
            yield Query(self.prefixed(document), columns, row.place)


def _without_its_reply(conversation: Conversation, is_a_prompt: bool) -> Conversation:
    """A whole conversation's last reply is written anew, as in prediction."""
    messages = [{k: x for k, x in each.items() if k != "weight"} for each in conversation.messages]
    while messages and messages[-1]["role"] == ASSISTANT and not is_a_prompt:
        messages.pop()
    if not messages or messages[-1]["role"] == ASSISTANT:
        raise UserError(f"{conversation.place}: a prompt must end with a message to reply to")
    return conversation._replace(messages=messages)
