"""The files that a setting names, and what they hold."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from meshtrain.data.files.folders import find_files
from meshtrain.data.files.formats import FileFormat
from meshtrain.data.rows.packing import make_rows
from meshtrain.data.text.documents import Record, batched
from meshtrain.data.text.encoding import Encoder
from meshtrain.language.errors import UserError, located

_RECORDS_CHECKED_AT_ONCE = 64


class FileSet:
    """Nothing is read until a method needs it.

    Args:
        patterns: Names of files or folders, or globs.
        setting: `TRAIN_FILE` or `EVAL_FILE`, for messages.
    """

    def __init__(
        self, patterns: Sequence[str], setting: str, file_format: FileFormat, encoder: Encoder
    ) -> None:
        self.patterns, self.name, self.format = patterns, ", ".join(patterns), file_format
        self.hold_ids = are_tfrecords(patterns)
        self._setting, self._encoder = setting, encoder
        objective = encoder.objective
        self.kinds = (objective.takes_text, objective.takes_pairs) if objective else (True, True)

    @functools.cached_property
    def paths(self) -> list[epath.Path]:
        """The files, in a stable order. A pattern that matches none is refused."""
        return find_files(self.patterns, self._setting)

    def records(self, paths: Sequence[epath.Path] | None = None) -> Iterator[Record]:
        """Those of some of the files, or of all. They must be alike, and suit the model."""
        paths = paths or self.paths
        if self.hold_ids:
            from meshtrain.data.seqio.tfrecords import read_tfrecords

            yield from read_tfrecords(self._setting, paths)
            return
        first_kind = None
        for path in paths:
            for chunk in batched(self.format.examples(path, *self.kinds), _RECORDS_CHECKED_AT_ONCE):
                if (kind := _kind(chunk[0])) != (first_kind := first_kind or kind):
                    raise UserError(
                        f"{paths[0]} and {path} must hold the same kind of example, "
                        f"not {first_kind} and {kind}"
                    )
                if not self._encoder.token_features:
                    with located(path):
                        self._check_arrays(chunk)
                yield from chunk

    def _check_arrays(self, chunk: Sequence[Any]) -> None:
        """Making rows finds arrays of the wrong shape or range."""
        if not isinstance(chunk[0], dict):
            raise UserError("this is text, and the model reads no TokenFeature")
        make_rows(chunk, self._encoder.features, None)


def are_tfrecords(patterns: Sequence[str]) -> bool:
    return all(".tfrecord" in epath.Path(name).name for name in patterns)


def _kind(record: Record) -> object:
    """A document's type, or each array's dtype and shape, as in `uint8[28, 28]`."""
    if isinstance(record, dict):
        return {name: f"{x.dtype}{list(x.shape)}" for name, x in record.items()}
    return f"a {type(record).__name__.lower()}"
