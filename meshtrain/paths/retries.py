"""Outlasts a service's passing faults. The clients' own retries end within a minute."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import tenacity

PATIENCE_SECONDS = 900.0
PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})

_WARNING_SECONDS = 60

logger = logging.getLogger(__name__)
_last_warning = -float("inf")


def patiently(service: str, is_passing: Callable[[BaseException], bool]) -> Callable[[Any], Any]:
    """A decorator that calls again while the error, or any of its causes, `is_passing`."""

    def warn(attempt: Any) -> None:
        global _last_warning
        if attempt.outcome_timestamp - _last_warning > _WARNING_SECONDS:
            _last_warning, error = attempt.outcome_timestamp, attempt.outcome.exception()
            logger.warning(
                f"{service} is failing ({type(error).__name__}: {str(error)[:200]}). "
                f"A request is tried for {PATIENCE_SECONDS / 60:.0f} minutes."
            )

    return tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: any(map(is_passing, causes_of(error)))),
        stop=lambda attempt: (attempt.seconds_since_start or 0) > PATIENCE_SECONDS,
        wait=tenacity.wait_random_exponential(max=20),
        before_sleep=warn,
        reraise=True,
    )


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, the one that it was raised from, and so on."""
    while error:
        yield error
        error = error.__cause__
