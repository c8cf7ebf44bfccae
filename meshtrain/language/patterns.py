"""Regular expressions that settings choose variables and operations by. They match whole names."""

import re
from collections.abc import Collection, Iterable
from typing import Annotated

from pydantic import AfterValidator

from meshtrain.language.errors import UserError, suggest


def _checked_pattern(pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except re.error as error:
        raise ValueError(f"must be a regular expression ({error})") from error


Pattern = Annotated[str, AfterValidator(_checked_pattern)]


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in patterns)


def check_each_matches(patterns: Iterable[str], names: Collection[str], setting: str) -> None:
    """Refuses a pattern that matches none of these trainable variables."""
    for pattern in patterns:
        if not any(re.fullmatch(pattern, name) for name in names):
            raise UserError(
                f"{setting}: {pattern!r} matches the whole name of no trainable variable. "
                + suggest(pattern, names)
            )
