"""Tells how far a long pass of inference has come."""

import datetime
import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any

_PROGRESS_SECONDS = 30

logger = logging.getLogger(__name__)


def with_progress(results: Iterable[Any], total: int, what: str) -> Iterator[Any]:
    """The results. Now and then it logs how many there have been."""
    start = logged = time.monotonic()
    for count, result in enumerate(results, 1):
        yield result
        if (now := time.monotonic()) - logged >= _PROGRESS_SECONDS and count < total:
            left, logged = datetime.timedelta(seconds=(now - start) * (total - count) // count), now
            logger.info(f"{count:,}/{total:,} {what}  {left} left")
