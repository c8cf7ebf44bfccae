"""The files of a run, apart from its checkpoints."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from etils import epath

from meshtrain.language.errors import UserError

CONFIG_FILE = "config.gin"

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: epath.Path

    @property
    def checkpoints(self) -> epath.Path:
        return self.path / "checkpoints"

    @property
    def vocabulary(self) -> epath.Path:
        return self.path / "vocabulary"

    @property
    def metrics(self) -> epath.Path:
        return self.path / "metrics.jsonl"

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / "log.txt").touch()
        except OSError as error:
            raise UserError(
                f"cannot write to the run folder {self.path}: {error.strerror or error}. "
                "Choose another with --model_dir."
            ) from error

    def write(self, name: str, text: str) -> None:
        """Replaces a file in one move, so that a kill leaves the old one or the new one."""
        partial = self.path / f"{name}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.path / name)

    def write_vocabulary(self, files: Mapping[str, bytes]) -> None:
        self.vocabulary.rmtree(missing_ok=True)
        for name, content in files.items():
            self.vocabulary.mkdir(exist_ok=True)
            (self.vocabulary / name).write_bytes(content)

    def append_row(self, row: Row) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def replace_row(self, row: Row) -> None:
        """Appends `row`, in place of any other for the same step, split and task."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.keep_rows(lambda old: any(old.get(k) != row[k] for k in ("step", "split", "task")))
        self.append_row(row)

    def keep_rows(self, keep: Callable[[Row], bool]) -> None:
        """Drops the other rows of the metrics, and any that a kill cut short."""
        if self.metrics.exists():
            self.write(
                self.metrics.name, "".join(json.dumps(r) + "\n" for r in self._rows() if keep(r))
            )

    def _rows(self) -> Iterator[Row]:
        for line in self.metrics.read_text().splitlines():
            with contextlib.suppress(json.JSONDecodeError):
                yield json.loads(line)
