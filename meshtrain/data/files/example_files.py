"""The files of `TRAIN_FILE` or `EVAL_FILE`, as a seqio task."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from meshtrain.data.files.formats import Example
from meshtrain.data.files.paths import find_files
from meshtrain.data.files.records import Records
from meshtrain.language.errors import UserError, located

_CHUNK_SIZE = 64


class ExampleFiles:
    """Nothing is read until a method needs it.

    Args:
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
        self._patterns = [patterns] if isinstance(patterns, str) else patterns
        self._setting, self._read, self._check = setting, read, check
        self.hold_ids = all(".tfrecord" in epath.Path(name).name for name in self._patterns)

    def paths(self) -> list[epath.Path]:
        return find_files(self._patterns, self._setting)

    @property
    def records(self) -> Records:
        return self._spooled[0]

    def summary(self) -> str:
        """Changes when the files do."""
        if self.hold_ids:
            sizes = [path.stat().length for path in self.paths()]
            return f"{len(sizes)} file(s) of {sum(sizes):,} bytes"
        records, checksum = self._spooled
        return f"{len(records)} examples with checksum {checksum:08x}"

    def task(self, split: str, metrics: Sequence[Callable[..., Any]]) -> Any:
        """Bad files are refused before the slow import of TensorFlow."""
        if self.hold_ids:
            paths = self.paths()
            from meshtrain.data.tf.token_files import token_task

            return token_task(self._setting, paths, split)
        records = self.records
        from meshtrain.data.tf.seqio_tasks import example_task

        metrics = () if "text" in records[0] else metrics
        return example_task(self._setting, {split: lambda: records}, metric_fns=metrics)

    @functools.cached_property
    def _spooled(self) -> tuple[Records, int]:
        """Reads the files once, which also finds every fault in them before training starts."""
        paths, records, checksum = self.paths(), Records(), 0
        for example in self._examples(paths):
            records.append(example)
            for value in example.values():
                content = value.encode() if isinstance(value, str) else value.tobytes()
                checksum = zlib.crc32(content, checksum)
        if not records:
            raise UserError(f"{self._setting} holds no examples: {', '.join(map(str, paths[:3]))}")
        return records, checksum

    def _examples(self, paths: Sequence[epath.Path]) -> Iterator[Example]:
        form = None
        for path in paths:
            for chunk in batched(self._read(path), _CHUNK_SIZE):
                own = {name: _kind(value) for name, value in chunk[0].items()}
                if own != (form := form or own):
                    raise UserError(
                        f"{paths[0]} and {path} must hold the same kind of example, "
                        f"not {form} and {own}"
                    )
                with located(path):
                    self._check(chunk)
                yield from chunk


def batched(examples: Iterable[Example], size: int) -> Iterator[list[Example]]:
    unread = iter(examples)
    return iter(lambda: list(itertools.islice(unread, size)), [])


def _kind(value: Any) -> str:
    return "text" if isinstance(value, str) else f"{value.dtype}{list(value.shape)}"
