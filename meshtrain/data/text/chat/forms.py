"""The forms in which one conversation can be given to a template.

Templates disagree about tool calls. Most want the arguments as an object, and DeepSeek's as JSON
text. A call with no text must have no `content` for some, and an empty or a null one for others.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from meshtrain.data.text.documents import Conversation, Message, parsed

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Each is some template's name.

_NO_TEXT: list[Message] = [{}, {"content": ""}, {"content": None}]


def forms_of(conversation: Conversation) -> Iterator[Conversation]:
    """Each distinct form. The first is the one that transformers gives, with arguments parsed."""
    given: list[Conversation] = []
    for is_wrapped, as_text, no_text in itertools.product((False, True), (False, True), _NO_TEXT):
        tools = conversation.tools
        form = conversation._replace(
            messages=[_message(x, is_wrapped, as_text, no_text) for x in conversation.messages],
            tools=[_wrapped(tool) for tool in tools] if tools and is_wrapped else tools,
        )
        if form not in given:
            given.append(form)
            yield form


def writes_python(text: str, conversation: Conversation) -> bool:
    """Whether arguments that came as JSON text were written as a Python dict, in single quotes."""
    calls = (call for message in conversation.messages for call in message.get("tool_calls", ()))
    texts = (x for call in calls if isinstance(x := function_of(call).get("arguments"), str))
    return any(isinstance(x, dict) and x and str(x) in text for x in map(parsed, texts))


def function_of(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    """The object that has the `name`. OpenAI's form wraps it, and others have it bare."""
    inner = call_or_tool.get("function")
    return inner if isinstance(inner, dict) else call_or_tool


def _message(message: Message, is_wrapped: bool, as_text: bool, no_text: Message) -> Message:
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
        message = message | dict.fromkeys(REASONING_KEYS, max(reasoning, key=bool))
    if "tool_calls" not in message:
        return message
    calls = [_call(_wrapped(x) if is_wrapped else x, as_text) for x in message["tool_calls"]]
    if no_text and not message.get("content"):
        message = message | no_text
    return message | {"tool_calls": calls}


def _call(call: dict[str, Any], as_text: bool) -> dict[str, Any]:
    function = function_of(call)
    arguments = function.get("arguments", {})
    if not as_text:
        arguments = parsed(arguments)
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    changed = function | {"arguments": arguments}
    return changed if function is call else call | {"function": changed}


def _wrapped(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    if function_of(call_or_tool) is not call_or_tool:
        return {"type": "function"} | call_or_tool
    bare = {key: value for key, value in call_or_tool.items() if key not in ("type", "id")}
    outer = {key: value for key, value in call_or_tool.items() if key == "id"}
    return {"type": "function", **outer, "function": bare}
