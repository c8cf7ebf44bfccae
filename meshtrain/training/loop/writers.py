"""Where a run's metrics are drawn: TensorBoard's files, and Weights & Biases if it is asked for."""

import contextlib
import importlib.util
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

_WANDB_ID_FILE = "wandb-id.txt"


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
        self._writer = EventsWriter(str(folder / "events"))
        # This makes TensorBoard forget what an earlier start logged from that step on.
        self._write_event(start + 1, session_log={"status": "START"})
        as_markdown_code = "".join(f"    {line}\n" for line in config_text.splitlines())
        self._write_event(start, summary=board_summary.text("config", as_markdown_code))

    def write(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._write_event(step, summary=board_summary.scalar(name, value))

    def close(self) -> None:
        self._writer.close()

    def _write_event(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


class WeightsAndBiases:
    """Logs to one W&B run, whose id the run's folder keeps for a resume."""

    def __init__(self, project: str, journal: Journal, start: int, config_text: str) -> None:
        import wandb

        id_file = journal.folder.path / _WANDB_ID_FILE
        if not (start and id_file.exists()):
            journal.folder.write(_WANDB_ID_FILE, uuid.uuid4().hex)
        lines = [line for line in config_text.splitlines() if " = " in line]
        try:
            self._run = wandb.init(
                project=project,
                name=journal.folder.path.name,
                id=id_file.read_text().strip(),
                resume="allow",
                reinit="create_new",
                dir=str(journal.local.path),
                config=dict(line.split(" = ", 1) for line in lines),
                settings=wandb.Settings(console="off"),  # Or it would take over standard error.
            )
        except wandb.Error as error:
            raise UserError(
                f"WANDB_PROJECT: {error} To keep the metrics on disk, set WANDB_MODE=offline."
            ) from error
        # W&B's own step cannot go back, and a resume does.
        self._run.define_metric("*", step_metric="step")

    def write(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def close(self) -> None:
        self._run.finish()
