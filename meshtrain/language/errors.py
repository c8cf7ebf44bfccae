"""The exceptions that end a command without a traceback, and help with wording them."""

import contextlib
import difflib
import inspect
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

# The modules that `caller_line` looks past.
_LIBRARY_MODULES = ("meshtrain.language", "meshtrain.layers", "contextlib", "jax.")


class UserError(ValueError):
    """A mistake in a model, a setting or a file. Its text says what, where and what would work."""


class TrainingFailed(RuntimeError):
    """A run cannot go on, for a reason that its text gives and that no check could foresee."""


@contextlib.contextmanager
def located(where: object) -> Iterator[None]:
    """Puts `where: ` before the text of any `UserError` that is raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def caller_line() -> str:
    """The file and line of the model code that is calling into the language."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARY_MODULES):
        frame = frame.f_back
    if frame is None:
        return "?"
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or lists them if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    listing = abridge(list(by_lower_case.values()), 20)
    return f"Known names: {listing or 'none'}."


def check_choice(what: str, name: str, known: Collection[str]) -> None:
    """Refuses a `name` that is not known. `what` is the sort of thing, such as "optimizer"."""
    if name not in known:
        raise UserError(f"there is no {what} {name!r}. {suggest(name, known)}")


def abridge(items: Sequence[str], limit: int = 8) -> str:
    """Joins the first `limit` items with commas, and counts the rest: "a, b and 3 more"."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def refuse(faults: Sequence[str]) -> None:
    """Raises one `UserError` that lists all the faults, if there are any.

    The user can then mend them in one round of edits.
    """
    if len(faults) == 1:
        raise UserError(faults[0])
    if faults:
        raise UserError(f"{len(faults)} faults:" + "".join(f"\n- {fault}" for fault in faults))


def differences(
    first: Mapping[str, Any],
    second: Mapping[str, Any],
    labels: tuple[str, str] = ("as saved", "now"),
    limit: int = 6,
) -> str:
    """Describes the entries in which two mappings differ, a line for each, up to `limit` lines.

    The text is empty if they are equal. `labels` name the two sides.
    """
    lines = [
        f"  {name}: {first.get(name, 'absent')} {labels[0]}, "
        f"{second.get(name, 'absent')} {labels[1]}"
        for name in {**first, **second}
        if first.get(name) != second.get(name)
    ]
    rest = [f"  and {len(lines) - limit} more"] if len(lines) > limit else []
    return "\n".join(lines[:limit] + rest)
