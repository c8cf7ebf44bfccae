"""The files of `TRAIN_FILE` or `EVAL_FILE`, and their examples."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from meshtrain.data.files.formats import Example
from meshtrain.data.files.records import Records
from meshtrain.data.findings import Findings, collecting
from meshtrain.data.rows.packing import make_rows, token_features
from meshtrain.data.settings import Data
from meshtrain.language.errors import UserError, located
from meshtrain.language.features import Features
from meshtrain.paths.names import find_files

_EXAMPLES_CHECKED_AT_ONCE = 64


class ExampleFiles:
    """The files that one setting names. Nothing is read until a method needs it.

    As a `task`, TFRecord files of ids (`hold_ids`) are read where they lie. The examples of any
    other files are first copied to the temporary folder, from where they can be read in any order.

    Args:
        patterns: Names of files, or globs.
        setting: `TRAIN_FILE` or `EVAL_FILE`, for messages.
        read: Gives the examples of one file.
        check: Raises if the model cannot take some examples.
    """

    def __init__(
        self,
        patterns: str | Sequence[str],
        setting: str,
        read: Callable[[epath.Path], Iterator[Example]],
        check: Callable[[Sequence[Example]], object],
    ) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else patterns
        self._setting = setting
        self._read = read
        self._check = check
        self.hold_ids = names_ids(self.patterns)
        self.findings = Findings()  # Of the copying.

    def paths(self) -> list[epath.Path]:
        """The files, in a stable order. A pattern that matches none is refused."""
        return find_files(self.patterns, self._setting)

    @property
    def records(self) -> Records:
        """All the examples, as copied to the temporary folder."""
        records, _ = self._copied
        return records

    def summary(self) -> str:
        """A few words on the content, which change when the files do."""
        if self.hold_ids:
            sizes = [path.stat().length for path in self.paths()]
            return f"{len(sizes)} file(s) of {sum(sizes):,} bytes"
        records, checksum = self._copied
        return f"{len(records)} examples with checksum {checksum:08x}"

    def task(self, split: str) -> Any:
        """The files as a `seqio.Task` with one split.

        Bad files are refused before the slow import of TensorFlow.
        """
        if self.hold_ids:
            paths = self.paths()
            from meshtrain.data.seqio.tfrecords import token_task

            return token_task(self._setting, paths, split)
        records = self.records
        from meshtrain.data.seqio.tasks import example_task

        return example_task(self._setting, {split: lambda: records})

    @functools.cached_property
    def _copied(self) -> tuple[Records, int]:
        """All the examples and their checksum. Copying finds every fault before training starts."""
        paths = self.paths()
        records = Records()
        checksum = 0
        with collecting() as self.findings:
            for example in self.examples(paths):
                records.append(example)
                for value in example.values():
                    content = value.encode() if isinstance(value, str) else value.tobytes()
                    checksum = zlib.crc32(content, checksum)
        if not records:
            raise UserError(f"{self._setting} holds no examples: {', '.join(map(str, paths[:3]))}")
        return records, checksum

    def examples(self, paths: Sequence[epath.Path]) -> Iterator[Example]:
        """The examples of some of the files, in order. They must be alike, and suit the model."""
        if self.hold_ids:
            from meshtrain.data.seqio.tfrecords import token_examples

            yield from token_examples(self._setting, paths)
            return
        first_types = None
        for path in paths:
            for chunk in batched(self._read(path), _EXAMPLES_CHECKED_AT_ONCE):
                types = {name: _type_name(value) for name, value in chunk[0].items()}
                if not first_types:
                    first_types = types
                if types != first_types:
                    raise UserError(
                        f"{paths[0]} and {path} must hold the same kind of example, "
                        f"not {first_types} and {types}"
                    )
                with located(path):
                    self._check(chunk)
                yield from chunk


def example_files(
    patterns: str | Sequence[str], setting: str, data: Data, features: Features
) -> ExampleFiles:
    """The files that `setting` names, to be read in the run's format and checked for its model."""

    def read(path: epath.Path) -> Iterator[Example]:
        if data.objective is None:
            return data.files.examples(path, True, True)
        return data.files.examples(path, data.objective.takes_text, data.objective.takes_pairs)

    def check(examples: Sequence[Example]) -> None:
        # Making rows finds arrays of the wrong shape or range. Text has no vocabulary yet.
        if not token_features(features):
            make_rows(examples, features, None, data.pack)

    return ExampleFiles(patterns, setting, read, check)


def names_ids(patterns: Sequence[str]) -> bool:
    """Whether these are names of TFRecord files, which hold ids."""
    return all(".tfrecord" in epath.Path(name).name for name in patterns)


def batched(examples: Iterable[Example], size: int) -> Iterator[list[Example]]:
    """The examples in lists of `size`. The last list may be shorter."""
    unread = iter(examples)
    while chunk := list(itertools.islice(unread, size)):
        yield chunk


def _type_name(value: Any) -> str:
    """`text`, or an array's dtype and shape, as in `uint8[28, 28]`."""
    return "text" if isinstance(value, str) else f"{value.dtype}{list(value.shape)}"
