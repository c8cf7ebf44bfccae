"""Renders a chat template, which may be a stranger's, within limits of time and memory."""

import atexit
import dataclasses
import datetime
import functools
import json
import pickle
import signal
import subprocess
import sys
import threading
from typing import Any

from meshtrain.data.text import sandbox
from meshtrain.data.text.documents import Conversation
from meshtrain.language.errors import UserError

# Of CPU time for one text. Some real templates look at every pair of messages.
_SECONDS, _SECONDS_A_MESSAGE = 3.0, 0.02

_one_at_a_time = threading.Lock()


class TemplateFailed(UserError):
    """The template raised an error. It may take the same conversation in another form."""


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """A template, and all but a conversation that decides its text.

    Attributes:
        special_tokens: Pairs such as `("eos_token", "</s>")`.
        stops: The spellings of the tokens that are known to end a text.
        date: What it is told is today.
    """

    source: str
    special_tokens: tuple[tuple[str, str], ...]
    stops: tuple[str, ...]
    date: datetime.date

    def __call__(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        variables = {"documents": None, **dict(self.special_tokens), **conversation.options}
        variables |= {"messages": conversation.messages, "tools": conversation.tools}
        variables["add_generation_prompt"] = add_generation_prompt
        seconds = _SECONDS + _SECONDS_A_MESSAGE * len(conversation.messages)
        # A pickled class would make the sandbox import its module, and spend its limits on that.
        as_json = json.dumps(variables, default=str)
        outcome, text = _ask_the_sandbox(seconds, self.source, self.date, as_json)
        if outcome == "failure":
            raise TemplateFailed(f"the chat template {text}")
        if outcome == "text":
            return text
        excess = {
            "too slow": f"runs for over {seconds:.0f} seconds",
            "too large": f"takes over {sandbox.MAX_MEMORY_BYTES:,} bytes of memory, or writes "
            f"over {sandbox.MAX_CHARACTERS:,} characters",
        }
        raise UserError(
            f"the chat template {excess[outcome]}, which is past the limit for one conversation. "
            "Name another with CHAT_TEMPLATE."
        )


def _ask_the_sandbox(*request: Any) -> tuple[str, str]:
    with _one_at_a_time:
        process = _sandbox_process()
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except BaseException as error:  # After Ctrl-C too, or the next call would get this answer.
            _sandbox_process.cache_clear()
            _end(process)
            if not isinstance(error, EOFError | BrokenPipeError | pickle.UnpicklingError):
                raise
            return "too slow" if process.returncode == -signal.SIGPROF else "too large", ""


@functools.cache
def _sandbox_process() -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches only the trainer, which then saves."""
    command, pipe = [sys.executable, "-P", sandbox.__file__], subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
    atexit.register(_end, process)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        process.kill()
        process.communicate()
