"""Conversations as people save them, brought into the one form that chat templates read.

That form is OpenAI's: messages with a `role` and a `content`, and an assistant's `tool_calls`.
ShareGPT's keys and roles are renamed to it. A list or an object may come as JSON text at any level,
as it must in a CSV and often does in Parquet.
"""

import ast
import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from meshtrain.data.files.tables.columns import as_text, is_null
from meshtrain.data.text.documents import ASSISTANT, USER, Conversation, Message, is_learned, parsed
from meshtrain.language.errors import UserError

# The columns that go with a conversation. `functions` is OpenAI's older name for `tools`.
CONTEXT_COLUMNS = ("system", "tools", "functions", "chat_template_kwargs")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
# pandas writes a list to a CSV as Python would.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])""")
_ROLES = {
    "human": USER,
    **dict.fromkeys(["gpt", "chatgpt", "model", "function_call"], ASSISTANT),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
_ROLE_NAMES = "|".join([*_ROLES, USER, ASSISTANT, "system", "developer", "tool"])
_A_KNOWN_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({_ROLE_NAMES})["']""", re.IGNORECASE)


def conversation_of(
    messages: list[Message], columns: Mapping[str, Any], place: str
) -> Conversation:
    """Joins some messages to the `CONTEXT_COLUMNS` of their row."""
    if media := given_context(columns, MEDIA_COLUMNS):
        raise UserError(
            f"the row has `{min(media)}`, and meshtrain reads only text. Leave out such rows, or "
            "remove that column if the text stands without it."
        )
    context = given_context(columns)
    if "system" in context:
        system = {"role": "system", "content": as_text(context["system"], "system")}
        if not messages or not system.items() <= messages[0].items():
            messages = [system, *messages]
    tools = parsed(context.get("tools", context.get("functions")))
    if isinstance(tools, list | dict):
        tools = [parsed(tool) for tool in _listed(tools)]
    options = parsed(context.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise UserError(f"chat_template_kwargs must be a JSON object, not {_shown(options)}")
    return Conversation(messages, tools or None, options, place)


def given_context(
    columns: Mapping[str, Any], names: tuple[str, ...] = CONTEXT_COLUMNS
) -> dict[str, Any]:
    """Those of the named columns that a row fills."""
    context = {name.strip().lower(): value for name, value in columns.items()}
    return {
        name: context[name]
        for name in names
        if not is_null(context.get(name)) and context[name] not in ("", [], "[]")
    }


def as_messages(value: Any) -> list[Message]:
    """The messages of one cell."""
    value = _from_text(value)
    items: list[Any] = [parsed(item) for item in value] if isinstance(value, list) else [None]
    if not all(isinstance(item, dict) for item in items):
        raise UserError(
            f"a conversation is a list of objects with `role` and `content`, not {_shown(value)}"
        )
    return [_message(item, number) for number, item in enumerate(items, 1)]


def holds_messages(value: Any) -> bool:
    """Whether a cell of a pair has messages, and not a text."""
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value) and _A_KNOWN_ROLE.search(value))
    first = parsed(value[0]) if isinstance(value, list) and value else None
    return isinstance(first, dict) and not first.keys().isdisjoint(("role", "from"))


def _from_text(cell: Any) -> Any:
    if isinstance(cell, str) and (start := _MESSAGES_AS_TEXT.match(cell)) and start[1] == "'":
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip().replace("}\n {", "}, {"))  # NumPy has no commas.
    return parsed(cell)


def prompt_then_completion(prompt: Any, completion: Any) -> list[Message]:
    """TRL's two cells as one list. Only the completion is learned. Either may be a text."""
    given = unlearned(messages_of(prompt, USER))
    return given if completion is None else given + messages_of(completion, ASSISTANT)


def messages_of(cell: Any, role: str) -> list[Message]:
    """Those of a cell. A text is one message, with this role."""
    return as_messages(cell if holds_messages(cell) else [{"role": role, "content": cell}])


def unlearned(messages: list[Message]) -> list[Message]:
    return [x | {"weight": 0} if is_learned(x) else x for x in messages]


def _message(item: dict[str, Any], number: int) -> Message:
    message = {_SHAREGPT_KEYS.get(key, key): x for key, x in item.items() if x is not None}
    role = as_text(message.get("role", ""), "role").strip().lower()
    if role == "function_call":
        message["function_call"] = message.pop("content", "")
    if calls := _calls(message, number):
        message["tool_calls"] = calls
    if not role or not (calls or "content" in message):
        raise UserError(f"message {number} needs a `role` and a `content`, but has {list(message)}")

    message["role"] = _ROLES.get(role, role)
    if "content" in message:
        message["content"] = _content(message["content"], message["role"], number)
    if weights := [message.pop(key) for key in _WEIGHT_KEYS if key in message]:
        message["weight"] = parsed(weights[0])
    return message


def _calls(message: Message, number: int) -> list[dict[str, Any]]:
    """Takes a message's calls out of it. ShareGPT's and OpenAI's older ones are bare functions."""
    calls = [parsed(call) for call in _listed(parsed(message.pop("tool_calls", None) or []))]
    functions = _listed(parsed(message.pop("function_call", None)) or [])
    calls += [{"type": "function", "function": function} for function in functions]
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else call
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(
                f"message {number}: a tool call is a JSON object with a `name` and `arguments`, "
                f"not {_shown(function)}"
            )
        given = [function.pop(key, None) for key in _ARGUMENT_KEYS]
        # Parquet cannot hold an empty object, and OpenAI writes one as an empty text.
        arguments: Any = next((x for x in given if x not in (None, "")), {})
        function["arguments"] = arguments
        if (
            isinstance(arguments, str)
            and arguments.lstrip()[:1] == "{"
            and parsed(arguments) is arguments
        ):
            raise UserError(
                f"message {number}: the arguments are not valid JSON: {_shown(arguments)}"
            )
    return calls


def _content(content: Any, role: str, number: int) -> str:
    are_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    is_an_empty_result = role == "tool" and content == []
    if are_parts and not is_an_empty_result and all(part.get("type") == "text" for part in content):
        return "".join(as_text(part.get("text"), "content") for part in content)
    has_media = are_parts and any(part.keys() & {"image", "image_url"} for part in content)
    if role == "tool" and isinstance(content, list | dict) and not has_media:
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        raise UserError(f"message {number} has a part that is not text")
    return as_text(content, "content")


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list) else [value]


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:60]
