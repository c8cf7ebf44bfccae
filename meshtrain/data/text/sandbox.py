"""Jinja as transformers sets it up, and the process in which a checkpoint's template runs.

Jinja's sandbox keeps a template from Python's internals, but lets it loop or allocate without end,
in more ways than could be listed. So the operating system limits it: this file is run as a script,
which renders what `rendering.py` sends it. It imports nothing of meshtrain, and so starts at once.
"""

import contextlib
import datetime
import functools
import json
import pickle
import re
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox

MAX_MEMORY_BYTES = 2**30
MAX_CHARACTERS = 2**25

# transformers' own tags for the assistant's text. They put out what they enclose.
_GENERATION_TAG = re.compile(r"(?<=\{%)([-+]?\s*)(end)?generation\b")


def environment(**options: Any) -> jinja2.Environment:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's escapes HTML.

    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols], **options
    )
    jinja.filters["tojson"] = tojson
    jinja.globals["raise_exception"] = raise_exception
    return jinja


def failure(error: Exception) -> str:
    """What went wrong, in words that follow the template's name."""
    line = f" on its line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
    return f"fails{line}: {error}"


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
    return environment().from_string(plain)


def _answer(source: str, date: datetime.date, variables_json: str) -> tuple[str, str]:
    """The outcome, which is `text`, `failure` or `too large`, and the text or the failure."""
    try:
        text = _compiled(source).render(json.loads(variables_json), strftime_now=date.strftime)
    except MemoryError:
        return "too large", ""
    except Exception as error:  # A template can raise whatever Python can.
        return "failure", failure(error)[:1000]
    return ("text", text) if len(text) <= MAX_CHARACTERS else ("too large", "")


def _serve() -> None:
    """Answers each pickled request, until the other process closes the pipe."""
    with contextlib.suppress(ValueError):  # The limit may be lower already, and macOS has none.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            seconds, *request = pickle.load(sys.stdin.buffer)
            # The signal has no handler, so it ends the process even within one long operation.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            pickle.dump(_answer(*request), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
