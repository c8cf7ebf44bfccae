"""The files of a run that grow: its metrics, its log and TensorBoard's events."""

import contextlib
import json
import logging
import math
import pathlib
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from meshtrain.paths.buckets import is_in_bucket
from meshtrain.training.failures import CannotSave
from meshtrain.training.storage import locks
from meshtrain.training.storage.run_folder import LOG_FILE, METRICS_FILE, RunFolder

Row = dict[str, Any]

PUBLISH_SECONDS = 60.0

logger = logging.getLogger(__name__)


class Journal:
    """The files grow in `local`, which is the run's folder unless that is in a bucket.

    A bucket has no append. So for one they grow in a temporary folder, and `publish` copies them.
    """

    def __init__(self, folder: RunFolder, local: RunFolder, check_lock: locks.Check) -> None:
        self.folder, self.local, self._check_lock = folder, local, check_lock
        self._publishing = threading.Lock()
        self._published_sizes: dict[pathlib.Path, int] = {}

    def resume(self, last_step: float = math.inf) -> list[Row]:
        """Goes on from the folder's files, less the rows after a step. Returns the rows kept."""
        log, rows = (
            self.folder.path / LOG_FILE,
            rows_up_to(last_step, self.folder.path / METRICS_FILE),
        )
        with self._publishing:
            if self.local != self.folder and log.exists():
                (self.local.path / LOG_FILE).write_bytes(log.read_bytes())
            self.local.write(METRICS_FILE, "".join(f"{json_line(row)}\n" for row in rows))
        return rows

    def append(self, row: Row) -> None:
        with (self.local.path / METRICS_FILE).open("ab") as file:
            file.write(f"{json_line(row)}\n".encode())

    def publish(self) -> None:
        """Uploads the files that have grown, from any thread. Raises only if the lock is lost."""
        try:
            self._check_lock()
            if self.local != self.folder:
                self._upload()
        except CannotSave:
            raise
        except Exception as error:  # gcsfs's have no common base. The next upload may succeed.
            logger.warning("The metrics and the log were not uploaded: %s", error)

    def _upload(self) -> None:
        with self._publishing:
            root = pathlib.Path(self.local.path)
            for file in filter(pathlib.Path.is_file, sorted(root.rglob("*"))):
                if file.stat().st_size != self._published_sizes.get(file):
                    content = file.read_bytes()
                    (self.folder.path / file.relative_to(root)).write_bytes(content)
                    self._published_sizes[file] = len(content)


@contextlib.contextmanager
def open_journal(folder: RunFolder) -> Iterator[Journal]:
    """Makes the run's folder, and takes the sole right to write to it."""
    with contextlib.ExitStack() as stack:
        with folder.writing():
            check_lock = stack.enter_context(locks.folder_lock(folder.path))
        if not is_in_bucket(folder.path):
            yield Journal(folder, folder, check_lock)
            return
        local = RunFolder(epath.Path(stack.enter_context(tempfile.TemporaryDirectory())))
        journal = Journal(folder, local, check_lock)
        with _published_in_the_background(journal):
            yield journal


@contextlib.contextmanager
def _published_in_the_background(journal: Journal) -> Iterator[None]:
    """Publishes once a minute and at the end."""
    is_closing = threading.Event()

    def publish_until_closed() -> None:
        was_last = False
        while not was_last:
            was_last = is_closing.wait(PUBLISH_SECONDS)
            with contextlib.suppress(CannotSave):  # The next save reports it.
                journal.publish()

    publisher = threading.Thread(target=publish_until_closed, name="publisher", daemon=True)
    publisher.start()
    try:
        yield
    finally:
        is_closing.set()
        publisher.join()


def rows_up_to(last_step: float, metrics: epath.Path) -> list[Row]:
    lines = metrics.read_bytes().splitlines() if metrics.exists() else []
    rows = [row for row in map(_parsed, lines) if row]
    if cut := len(lines) - len(rows):
        logger.warning("%d line(s) of %s were cut short or damaged, and are dropped.", cut, metrics)
    return [row for row in rows if row["step"] <= last_step]


def json_line(row: Row) -> str:
    """The row as JSON, which has no NaN or infinity: those become null."""
    return json.dumps(_as_json(row), ensure_ascii=False)


def _as_json(value: Any) -> Any:
    """A table's cell may also be a float32, a date or bytes."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float | np.floating):
        return float(str(value)) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | None) else str(value)


def _parsed(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
