"""The files of a run, apart from its checkpoints."""

import contextlib
import dataclasses
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from etils import epath

from meshtrain.data.tokenizer_files import VOCABULARY_FILES
from meshtrain.language.errors import UserError
from meshtrain.training import locks

CONFIG_FILE, MODEL_INFO_FILE = "config.gin", "model-info.txt"
METRICS_FILE, LOG_FILE = "metrics.jsonl", "log.txt"
SAVED_HEADER = "# The whole configuration of a meshtrain run."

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
    def is_bucket(self) -> bool:
        return "://" in str(self.path)

    def write(self, name: str, text: str) -> None:
        """Replaces a file so that a kill leaves the old one or the new, as a bucket always does."""
        target = self.path / name
        first = target if self.is_bucket else self.path / f"{name}.partial"
        with self._writing():
            first.write_text(text, encoding="utf-8")
            if first != target:
                first.replace(target)

    def write_vocabulary(self, files: Mapping[str, bytes]) -> None:
        for name in VOCABULARY_FILES:
            if name in files:
                self.vocabulary.mkdir(exist_ok=True)
                (self.vocabulary / name).write_bytes(files[name])
            else:
                (self.vocabulary / name).unlink(missing_ok=True)

    def check_is_ours(self) -> None:
        config = self.path / CONFIG_FILE
        if config.exists() and not config.read_bytes().startswith(SAVED_HEADER.encode()):
            raise UserError(
                f"{config} was not written by meshtrain, and a run would replace it. "
                "Choose another folder with --model_dir."
            )

    def remove_run(self) -> None:
        """Removes what training wrote and would not replace, and nothing else."""
        for step in self.checkpoints.glob("*"):
            if re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", step.name):
                step.rmtree()
        for events in self.path.glob("tensorboard/events.out.tfevents.*"):
            events.unlink()
        (self.path / METRICS_FILE).unlink(missing_ok=True)
        (self.path / LOG_FILE).write_text("")

    @contextlib.contextmanager
    def open_journal(self) -> Iterator["Journal"]:
        """Makes the folder, and takes the sole right to write to it."""
        with contextlib.ExitStack() as stack:
            lock, name = (locks.lease, "lock") if self.is_bucket else (locks.file_lock, LOG_FILE)
            with self._writing():
                check = stack.enter_context(lock(self.path / name))
            local = (
                stack.enter_context(tempfile.TemporaryDirectory()) if self.is_bucket else self.path
            )
            yield Journal(self, RunFolder(epath.Path(local)), check)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise UserError(
                f"cannot write to the run folder {self.path}: {error.strerror or error}. "
                "Choose another with --model_dir."
            ) from error


@dataclasses.dataclass
class Journal:
    """The files that grow. A bucket has no append, so they grow in `local` and are copied whole."""

    folder: RunFolder
    local: RunFolder
    check_lock: Callable[[], None]

    def start(self, keep: Callable[[Row], bool]) -> None:
        """Goes on from the folder's files, less the other rows and any that a kill cut short."""
        log, metrics = self.folder.path / LOG_FILE, self.folder.path / METRICS_FILE
        if self.local != self.folder and log.exists():
            (self.local.path / LOG_FILE).write_bytes(log.read_bytes())
        kept = []
        for line in metrics.read_text().splitlines() if metrics.exists() else ():
            with contextlib.suppress(json.JSONDecodeError):
                kept += [f"{line}\n"] * keep(json.loads(line))
        self.local.write(METRICS_FILE, "".join(kept))

    def append(self, row: Row) -> None:
        with (self.local.path / METRICS_FILE).open("a") as file:
            file.write(json_line(row) + "\n")

    def publish(self) -> None:
        self.check_lock()
        if self.local != self.folder:
            for file in [*self.local.path.glob("*.*"), *self.local.path.glob("*/*")]:
                (self.folder.path / file.relative_to(self.local.path)).write_bytes(
                    file.read_bytes()
                )


def json_line(row: Row) -> str:
    """JSON has no NaN or infinity, so those are null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite, ensure_ascii=False)
