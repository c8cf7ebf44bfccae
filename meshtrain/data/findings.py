"""Counts the parts of a user's files that do not reach the model, so that the run can say so.

Readers call `note`, at any depth. Whoever reads a file for a purpose does so inside `collecting`,
and then reports. A store of tokens keeps its findings, so every run that uses it reports them.
"""

import contextlib
import contextvars
import dataclasses
import enum
import logging
from collections.abc import Iterator

from meshtrain.language.errors import UserError

logger = logging.getLogger(__name__)


class Finding(enum.Enum):
    """What can be found. A value completes "3 of 100 ...", and a store saves the name."""

    NO_ROWS = "file(s) hold no rows"
    QUOTED_LINES = (
        "file(s) have text in quotes that is read as one cell, across line breaks and tabs, as "
        "pandas writes it. If each line is a row and the quotes are text, save the table as a CSV"
    )
    UNNAMED_COLUMNS = (
        "rows have text in the unnamed columns at the end, which are not read. It may be the rest "
        "of a cell that holds a delimiter and lacks its quotes"
    )
    EMPTY_TEXT = "rows have empty text, and are skipped"
    EMPTY_INPUTS = "rows have empty inputs, and are kept"
    EMPTY_TARGETS = "rows have empty targets, and are kept"
    NO_REPLY = "rows have empty replies (no `assistant` message to learn), and are skipped"
    UNREAD_CONTEXT = "rows have `system` or `tools`, which only a conversation has a place for"
    UNREAD_COMPLETION = "rows have a `completion` that is not read, since another column is"
    UNREAD_PROMPT = (
        "rows have no `prompt`, and a column such as `instruction` or `question` that is not read. "
        "Name it with INPUTS_COLUMN, or join several with INPUTS_TEMPLATE"
    )
    NO_PREFERENCE = "rows have the same `chosen` and `rejected`, and teach nothing"
    UNDESIRABLE = "rows have `label: false`, which marks a completion not to learn, and are skipped"
    UNUSED_WEIGHT = "rows give a weight to a message that is not the assistant's, to no effect"
    EARLIER_REASONING = "rows have reasoning in an earlier turn, which the chat template cuts"
    LAST_REASONING = "rows have reasoning in their last turn, which the chat template cuts"
    TEXT_BESIDE_A_CALL = "rows have text beside a tool call, which the chat template cuts"
    UNPROMPTED_REPLY = "rows start with a reply that the chat template has no prompt for, untrained"
    DROPPED_MESSAGE = "rows have a message that the chat template leaves out, in whole or in part"
    DROPPED_CALL = "rows have a tool call that the chat template leaves out"
    DROPPED_TOOLS = "rows have tools that the chat template leaves out"
    DROPPED_PROMPT = (
        "rows have no `prompt`, and two sides that share no start, so the model would see none. "
        "Name the prompt's column with INPUTS_COLUMN"
    )
    BAD_TOOLS = "rows have `tools` that are not a list of JSON objects, and are left out"
    BAD_WEIGHT = "rows have a message whose weight is neither 0 nor 1, and counts as 1"


# These make the model learn or answer something else than the row says.
FAULTS = frozenset(
    {
        Finding.DROPPED_MESSAGE,
        Finding.DROPPED_CALL,
        Finding.DROPPED_TOOLS,
        Finding.DROPPED_PROMPT,
        Finding.BAD_TOOLS,
        Finding.BAD_WEIGHT,
    }
)
_OF_FILES = (Finding.NO_ROWS, Finding.QUOTED_LINES)


@dataclasses.dataclass
class Findings:
    """What was found in some rows. Each dict is keyed by a `Finding`'s name.

    Attributes:
        first_places: The file and the row where each was first found.
        faulty_rows: How many of the rows have any of the `FAULTS`.
    """

    rows: int = 0
    faulty_rows: int = 0
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    first_places: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, later: "Findings") -> None:
        self.rows += later.rows
        self.faulty_rows += later.faulty_rows
        for name, count in later.counts.items():
            self.counts[name] = self.counts.get(name, 0) + count
        self.first_places = later.first_places | self.first_places

    def check(self, source: str) -> None:
        """Refuses if any row has a fault."""
        if lines := [self._describe(x) for x in self._found() if x in FAULTS]:
            summary = (
                f"{self.faulty_rows:,} of {self.rows:,} rows of {source} would not reach the model "
                "as they are written. Mend them, or name a template that writes them with "
                "CHAT_TEMPLATE. To go on without those parts, set ALLOW_DROPPED_PARTS = True."
            )
            raise UserError("\n  ".join([summary, *lines]))

    def warn(self) -> None:
        for finding in self._found():
            logger.warning(self._describe(finding))

    def _found(self) -> list[Finding]:
        return [finding for finding in Finding if finding.name in self.counts]

    def _describe(self, finding: Finding) -> str:
        count, place = self.counts[finding.name], self.first_places[finding.name]
        share = f"{count:,}" if finding in _OF_FILES else f"{count:,} of {self.rows:,}"
        return f"{share} {finding.value}. The first is at {place}."


_collector: contextvars.ContextVar[Findings | None] = contextvars.ContextVar("found", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[Findings]:
    """Gives what this thread notes inside. What is noted outside any is forgotten."""
    token = _collector.set(findings := Findings())
    try:
        yield findings
    finally:
        _collector.reset(token)


def count_row() -> None:
    if findings := _collector.get():
        findings.rows += 1


def note(found: dict[Finding, str]) -> None:
    """Notes what one row or one file has, each with its place."""
    if findings := _collector.get():
        findings.faulty_rows += not FAULTS.isdisjoint(found)
        for finding, place in found.items():
            findings.counts[finding.name] = findings.counts.get(finding.name, 0) + 1
            findings.first_places.setdefault(finding.name, place)
