"""The exceptions that end a command without a traceback, and help with wording them."""

import contextlib
import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any


class UserError(ValueError):
    """A mistake in a model, a setting or a file. Its text says what, where and what would work."""


class TrainingFailed(RuntimeError):
    """A run cannot go on, for a reason that its text gives and that no check could foresee."""


@contextlib.contextmanager
def located(where: object) -> Iterator[None]:
    """Puts a place before the text of any mistake that is found inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or lists them if none is near."""
    by_folded = {candidate.lower(): candidate for candidate in sorted(known)}
    if nearest := difflib.get_close_matches(name.lower(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]}?"
    return f"Known names: {abridge(list(by_folded.values()), 20) or 'none'}."


def check_choice(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UserError(f"there is no {what} {name!r}. {suggest(name, known)}")


def abridge(items: Sequence[str], limit: int = 8) -> str:
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def refuse(faults: Sequence[str]) -> None:
    """Raises all the faults at once, so that one round of edits can mend them."""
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
    """A line for each entry that differs, or nothing if none does."""
    lines = [
        f"  {name}: {first.get(name, 'absent')} {labels[0]}, "
        f"{second.get(name, 'absent')} {labels[1]}"
        for name in {**first, **second}
        if first.get(name) != second.get(name)
    ]
    rest = [f"  and {len(lines) - limit} more"] if len(lines) > limit else []
    return "\n".join(lines[:limit] + rest)
