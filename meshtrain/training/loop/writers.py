"""Where a run's metrics are drawn: TensorBoard's files, and Weights & Biases if it is asked for."""

import concurrent.futures
import contextlib
import functools
import importlib.util
import logging
import queue
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any, Protocol

from etils import epath
from tensorboardX import summary as board_summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from meshtrain.language.errors import UserError
from meshtrain.training.storage.journal import Journal, Row

WANDB_WAIT_SECONDS = 60.0

_WANDB_ID_FILE = "wandb-id.txt"

logger = logging.getLogger(__name__)


class Writer(Protocol):
    """One place that shows the metrics."""

    def write(self, step: int, scalars: dict[str, float]) -> None:
        """Records numbers whose names are such as `train/loss`."""

    def close(self) -> None: ...


def check_writers_are_installed(wandb_project: str | None) -> None:
    if wandb_project and not importlib.util.find_spec("wandb"):
        raise UserError("WANDB_PROJECT needs the package wandb; install meshtrain's `wandb` extra")


@contextlib.contextmanager
def writers(
    journal: Journal, start: int, wandb_project: str | None, config_text: str
) -> Iterator[list[Writer]]:
    with contextlib.ExitStack() as stack:
        opened: list[Writer] = [TensorBoard(journal.local.tensorboard, start, config_text)]
        stack.callback(opened[-1].close)
        if wandb_project:
            opened.append(WeightsAndBiases(wandb_project, journal, start, config_text))
            stack.callback(opened[-1].close)
        yield opened


def scalars_of(row: Row) -> dict[str, float]:
    prefix = "/".join(row[key] for key in ("split", "task") if key in row)
    return {f"{prefix}/{name}": value for name, value in row.items() if isinstance(value, float)}


class TensorBoard:
    """Writes events in this thread. `SummaryWriter` has its own, which hangs on a full disk."""

    def __init__(self, folder: epath.Path, start: int, config_text: str) -> None:
        folder.mkdir(exist_ok=True)
        self._writer, self._has_failed = EventsWriter(str(folder / "events")), False
        # This makes TensorBoard forget what an earlier start logged from that step on.
        self._write_event(start + 1, session_log={"status": "START"})
        as_markdown_code = "".join(f"    {line}\n" for line in config_text.splitlines())
        self._write_event(start, summary=board_summary.text("config", as_markdown_code))

    def write(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._write_event(step, summary=board_summary.scalar(name, value))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.close()

    def _write_event(self, step: int, **content: Any) -> None:
        try:
            self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
            self._writer.flush()
        except OSError as error:
            if not self._has_failed:
                logger.warning("TensorBoard's events cannot be written: %s", error)
            self._has_failed = True


class WeightsAndBiases:
    """Logs to one W&B run, whose id the run's folder keeps for a resume.

    Rows wait in a queue for a thread of their own, so training goes on while W&B is out of reach.
    """

    def __init__(self, project: str, journal: Journal, start: int, config_text: str) -> None:
        import wandb

        id_file = journal.folder.path / _WANDB_ID_FILE
        if not (start and id_file.exists()):
            journal.folder.write(_WANDB_ID_FILE, uuid.uuid4().hex)
        lines = [line for line in config_text.splitlines() if " = " in line]
        self._open = functools.partial(
            wandb.init,
            project=project,
            name=journal.folder.path.name,
            id=id_file.read_text().strip(),
            resume="allow",
            reinit="create_new",
            dir=str(journal.local.path),
            config=dict(line.split(" = ", 1) for line in lines),
            settings=wandb.Settings(console="off"),  # Or it would take over standard error.
        )
        self._rows: queue.SimpleQueue[dict[str, float] | None] = queue.SimpleQueue()
        self._is_closing = threading.Event()
        first_try: concurrent.futures.Future[Exception | None] = concurrent.futures.Future()
        self._sender = threading.Thread(target=self._send, args=[first_try], daemon=True)
        self._sender.start()
        # A new run with no key is a mistake, and W&B says so at once.
        concurrent.futures.wait([first_try], WANDB_WAIT_SECONDS / 4)
        if not start and first_try.done() and type(first_try.result()) is wandb.errors.UsageError:
            self.close()
            raise UserError(
                f"WANDB_PROJECT: {first_try.result()} To keep the metrics on disk, set "
                "WANDB_MODE=offline."
            )

    def write(self, step: int, scalars: dict[str, float]) -> None:
        self._rows.put({"step": step, **scalars})

    def close(self) -> None:
        self._rows.put(None)
        self._is_closing.set()
        self._sender.join(WANDB_WAIT_SECONDS)

    def _send(self, first_try: concurrent.futures.Future[Exception | None]) -> None:
        run = None
        while run is None:
            try:
                run = self._open()
            except Exception as error:
                if not first_try.done():
                    logger.warning("W&B cannot be reached, and is tried each minute: %s", error)
                    first_try.set_result(error)
                if self._is_closing.wait(WANDB_WAIT_SECONDS):
                    return
        if not first_try.done():
            first_try.set_result(None)
        try:
            # W&B's own step cannot go back, and a resume does.
            run.define_metric("*", step_metric="step")
            for row in iter(self._rows.get, None):
                run.log(row)
            run.finish()
        except Exception as error:
            logger.warning("W&B has failed, and gets no more rows until a restart: %s", error)
