"""What a run's checkpoint says of its data."""

import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any

# Runs that began in an earlier format are not refused for what their release let pass.
_FIRST_STRICT_FORMAT = 3


def today() -> datetime.date:
    return datetime.date.today()


@dataclasses.dataclass(frozen=True)
class History:
    """The default is a new run's.

    Attributes:
        identity: What `Corpus.identity` gave.
        saved_format: The checkpoint's format.
        first_format: The one that the run began in.
        date: The day on which it began, which its chat template takes for today.
    """

    identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    saved_format: int | None = None
    first_format: int | None = None
    date: datetime.date = dataclasses.field(default_factory=lambda: today())

    @property
    def is_strict(self) -> bool:
        return self.first_format is None or self.first_format >= _FIRST_STRICT_FORMAT

    @property
    def awaits_corrections(self) -> bool:
        """Whether the checkpoint is from before the corrections of `format_2.py`."""
        return self.saved_format is not None and self.saved_format < _FIRST_STRICT_FORMAT
