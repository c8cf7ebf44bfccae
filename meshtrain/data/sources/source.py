"""One source of `TRAIN_FILE`."""

import abc
import dataclasses

from meshtrain.data.findings import Findings, collecting
from meshtrain.data.rows.arrays import ArrayRows
from meshtrain.data.rows.prompts import PromptRows
from meshtrain.data.rows.stream import RowSet
from meshtrain.data.sources.file_set import FileSet
from meshtrain.data.store.hosts import Hosts
from meshtrain.data.text.encoding import Encoder


@dataclasses.dataclass(frozen=True)
class OpenSource:
    """A source's rows, with the count and the checksum of its examples, and what it left out."""

    name: str
    rows: RowSet
    examples: int
    checksum: int
    findings: Findings = dataclasses.field(default_factory=Findings)
    holds_pairs: bool = False


class Source(abc.ABC):
    """Arrays or prompts (here), files of text or ids (`text.py`), or a folder of `prepared.py`."""

    name: str
    files: FileSet | None = None  # A prepared folder needs none.

    @abc.abstractmethod
    def open(self, hosts: Hosts) -> OpenSource:
        """Every host calls this. It makes whatever is missing."""


class CopiedSource(Source):
    """Files of arrays or of prompts, which each host copies to its temporary folder."""

    files: FileSet

    def __init__(self, files: FileSet, encoder: Encoder) -> None:
        self.name, self.files, self._encoder = files.name, files, encoder
        self._rows = PromptRows if files.format.gives == "prompts" else ArrayRows

    def open(self, hosts: Hosts) -> OpenSource:
        with collecting() as findings:
            rows = self._rows(self.files.records(), self._encoder)
        return OpenSource(self.name, rows, len(rows.records), rows.checksum, findings)
