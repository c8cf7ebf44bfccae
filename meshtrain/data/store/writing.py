"""Tokenises files into a store, on every core and host, so that a kill loses little.

The files are taken in *groups*: a large file alone, or a run of small ones. A group's examples are
tokenised in batches, and every 64 batches make a part. All of that follows from the files alone, so
any process writes the same bytes under the same name, and no lock is needed.

    parts/00003-00000.text       the first part of group 3: its ids,
    parts/00003-00000.lengths    its examples' lengths, each of the two with a `.crc`,
    parts/00003-00000.json       and its counts, written last. A part that has them is skipped.
    parts/00003.json             the group's parts and findings. Once they are there, it is skipped.
    meshtrain-store.json         the manifest, written last of all
"""

import collections
import concurrent.futures
import dataclasses
import itertools
import logging
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from etils import epath

from meshtrain.data.findings import Findings, collecting
from meshtrain.data.store.hosts import Hosts
from meshtrain.data.store.recipe import STORE_VERSION, Recipe
from meshtrain.data.store.storage import file_with_crcs, read_json, write_json
from meshtrain.data.store.tokens import (
    LENGTHS,
    MANIFEST_FILE,
    STARTS_EXAMPLE,
    WORD,
    Part,
    part_file,
    words_of_numbers,
)
from meshtrain.data.text.documents import SIDES, Example, Record
from meshtrain.language.errors import UserError, abridge

BATCH_CHARACTERS = 2**20
BATCHES_IN_A_PART = 64
GROUP_BYTES = 2**26

# A tokenizer spreads one batch over all the cores. Several batches are under way at once, so that
# the cores are also busy while Python reads the next, and turns the last into arrays.
_BATCHES_AT_ONCE = 3
REQUESTS_AT_ONCE = 32
_PROGRESS_SECONDS = 10

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

logger = logging.getLogger(__name__)


class _Tokenised(NamedTuple):
    """One batch of examples."""

    words: dict[str, np.ndarray]  # Each field's ids.
    lengths: np.ndarray  # [examples, fields]
    with_unknown: int
    findings: Findings


class _Group(NamedTuple):
    """What has been written of one group of files."""

    parts: list[Part]
    findings: Findings


class StoreWriter:
    """Writes whatever a store still lacks.

    Args:
        files: The size of each file, in the order in which they are read.
        read: Gives the examples of some files, all of one kind.
        tokenise: From some examples to the ids of their fields. It is called from several threads.
    """

    def __init__(
        self,
        folder: epath.Path,
        files: Sequence[tuple[epath.Path, int]],
        read: Callable[[Sequence[epath.Path]], Iterator[Record]],
        tokenise: Callable[[list[Record]], list[Example]],
        recipe: Recipe,
    ) -> None:
        self._folder, self._read, self._tokenise = folder, read, tokenise
        self._recipe = recipe
        groups = _in_runs(files, lambda file: file[1], GROUP_BYTES)
        self._groups = [[path for path, _ in group] for group in groups]
        self._progress = _Progress(len(files))

    def write(self, hosts: Hosts) -> None:
        """Every host calls this. Those that see one folder share the work."""
        if not self._is_finished():
            # With fewer groups than hosts, several hosts read a group, and take turns at its parts.
            lanes = min(hosts.count, len(self._groups))
            sharers = range(hosts.index % lanes, hosts.count, lanes)
            own_groups = range(hosts.index % lanes, len(self._groups), lanes)
            self._write_groups(own_groups, turn=sharers.index(hosts.index), turns=len(sharers))
        hosts.wait()
        # A host with a folder of its own does the others' shares too.
        hosts.first_host_first(self._finish)

    def _is_finished(self) -> bool:
        return (self._folder / MANIFEST_FILE).exists()

    def _finish(self) -> None:
        if self._is_finished():
            return
        groups = range(len(self._groups))
        self._write_groups(groups, turn=0, turns=1)
        with concurrent.futures.ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            finished = list(pool.map(self._finished_group, groups))
        parts: list[Part] = []
        findings = Findings()
        for paths, group in zip(self._groups, finished, strict=True):
            assert group
            parts += [part for part in group.parts if part.examples]
            findings.add(group.findings)
            if parts and parts[-1].tokens.keys() != parts[0].tokens.keys():
                raise UserError(
                    f"{paths[0]} and the files before it must hold the same kind of example, not "
                    f"{list(parts[-1].tokens)} and {list(parts[0].tokens)}"
                )
        if not parts:
            findings.warn()
            names = [str(path) for paths in self._groups for path in paths]
            raise UserError(f"TRAIN_FILE holds no examples: {abridge(names, 3)}")
        manifest = {
            "version": STORE_VERSION,
            "recipe": self._recipe.model_dump(),
            "parts": [dataclasses.asdict(part) for part in parts],
            "findings": dataclasses.asdict(findings),
        }
        write_json(self._folder / MANIFEST_FILE, manifest)

    def _write_groups(self, groups: Sequence[int], turn: int, turns: int) -> None:
        """Writes the missing parts whose number is `turn`, modulo `turns`."""
        with concurrent.futures.ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            finished = list(pool.map(self._finished_group, groups))
        for group, written in zip(groups, finished, strict=True):
            if written is None:
                with collecting() as findings:
                    names = self._write_parts(group, turn, turns)
                record = {"parts": names, "findings": dataclasses.asdict(findings)}
                write_json(self._file(f"{group:05}"), record)

    def _write_parts(self, group: int, turn: int, turns: int) -> list[str]:
        """Reads all of a group, and returns the names of all its parts."""
        paths = self._groups[group]
        batches = _in_runs(self._read(paths), _characters, BATCH_CHARACTERS)
        names = []
        for number, first in enumerate(batches):
            of_part = itertools.chain([first], itertools.islice(batches, BATCHES_IN_A_PART - 1))
            names.append(f"{group:05}-{number:05}")
            if number % turns == turn and not self._file(names[-1]).exists():
                self._progress.begin(paths[0], files_before=sum(map(len, self._groups[:group])))
                self._write_part(names[-1], of_part)
            else:
                collections.deque(of_part, maxlen=0)  # Reads past it.
        return names

    def _write_part(self, name: str, batches: Iterable[list[Record]]) -> None:
        tokenised, findings = [], Findings()
        for batch in _map_in_threads(self._to_arrays, batches):
            findings.add(batch.findings)
            if batch.words:
                tokenised.append(batch)
                self._progress.add(int(batch.lengths.sum()))
        fields = tokenised[0].words if tokenised else {}
        arrays = {field: [batch.words[field] for batch in tokenised] for field in fields}
        tokens = {field: sum(map(len, stretches)) for field, stretches in arrays.items()}
        arrays[LENGTHS] = [batch.lengths for batch in tokenised]
        checksum = 0
        for stretch in itertools.chain(*arrays.values()):
            checksum = zlib.crc32(stretch.tobytes(), checksum)
        for suffix, stretches in arrays.items():
            with file_with_crcs(self._file(name, suffix), key=checksum) as append:
                for stretch in stretches:
                    append(stretch.tobytes())
        with_unknown = sum(batch.with_unknown for batch in tokenised)
        part = Part(name, sum(map(len, arrays[LENGTHS])), tokens, checksum, with_unknown)
        record = {"part": dataclasses.asdict(part), "findings": dataclasses.asdict(findings)}
        write_json(self._file(name), record)

    def _to_arrays(self, batch: list[Record]) -> _Tokenised:
        with collecting() as findings:
            examples = self._tokenise(batch)
        fields = list(examples[0]) if examples else []
        lengths = np.zeros((len(examples), len(fields)), WORD)
        words, has_unknown = {}, np.zeros(len(examples), bool)
        for column, field in enumerate(fields):
            sequences = [example[field] for example in examples]
            sizes = np.fromiter(map(len, sequences), int)
            words[field] = _as_words(sequences, sizes.sum())
            if field in ("text", "inputs", "targets", *SIDES):
                places = np.flatnonzero(words[field] == self._recipe.unknown)
                has_unknown[np.searchsorted(np.cumsum(sizes), places, side="right")] = True
            words[field][(np.cumsum(sizes) - sizes)[sizes > 0]] |= STARTS_EXAMPLE
            lengths[:, column] = sizes
        return _Tokenised(words, lengths, int(has_unknown.sum()), findings)

    def _finished_group(self, group: int) -> _Group | None:
        """None unless all its parts are written."""
        try:
            of_reading = read_json(self._file(f"{group:05}"))
            of_parts = [read_json(self._file(name)) for name in of_reading["parts"]]
        except FileNotFoundError:
            return None
        findings = Findings()
        for record in of_reading, *of_parts:
            findings.add(Findings(**record["findings"]))
        return _Group([Part(**record["part"]) for record in of_parts], findings)

    def _file(self, name: str, suffix: str = "json") -> epath.Path:
        return epath.Path(part_file(self._folder, name, suffix))


class _Progress:
    """Tells how far this host has come, every few seconds."""

    def __init__(self, file_count: int) -> None:
        self._file_count = file_count
        self._place = ""
        self._tokens = 0
        self._started = self._told = time.monotonic()

    def begin(self, path: epath.Path, files_before: int) -> None:
        if not self._place:
            logger.info("Tokenising %d file(s), from %s on.", self._file_count - files_before, path)
        self._place = f"file {files_before + 1} of {self._file_count}"

    def add(self, tokens: int) -> None:
        self._tokens += tokens
        now = time.monotonic()
        if now - self._told >= _PROGRESS_SECONDS:
            self._told = now
            rate = self._tokens / (now - self._started)
            logger.info(
                "%s  %s tokens  %s tokens/s", self._place, f"{self._tokens:,}", f"{rate:,.0f}"
            )


def _as_words(sequences: Sequence[Sequence[Any]], count: int) -> np.ndarray:
    values = itertools.chain.from_iterable(sequences)
    if len(sequences[0]) and isinstance(sequences[0][0], float):
        return words_of_numbers(np.fromiter(values, np.float32, count))
    try:
        return np.fromiter(values, np.int32, count).astype(WORD)
    except OverflowError as error:
        raise UserError(f"TRAIN_FILE holds a number that is no token's id: {error}") from error


def _characters(record: Record) -> int:
    """The size of a document, or the ids of an example."""
    return sum(map(len, record.values() if isinstance(record, dict) else record.texts))


def _in_runs(
    items: Iterable[_Item], size_of: Callable[[_Item], int], least_size: int
) -> Iterator[list[_Item]]:
    """The items in consecutive lists, each ended as soon as it reaches `least_size`."""
    run, size = [], 0
    for item in items:
        run.append(item)
        size += size_of(item)
        if size >= least_size:
            yield run
            run, size = [], 0
    if run:
        yield run


def _map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[_Result]:
    """As `Executor.map`, which however would read all the items first."""
    with concurrent.futures.ThreadPoolExecutor(_BATCHES_AT_ONCE, "tokenise") as pool:
        under_way: collections.deque[concurrent.futures.Future[_Result]] = collections.deque()
        for item in items:
            under_way.append(pool.submit(function, item))
            if len(under_way) > _BATCHES_AT_ONCE:
                yield under_way.popleft().result()
        for future in under_way:
            yield future.result()
