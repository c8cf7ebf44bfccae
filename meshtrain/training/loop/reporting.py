"""What a run tells its user: the summary, the progress bar, the log and the metrics."""

import contextlib
import datetime
import logging
import logging.handlers
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
from rich import filesize, progress
from rich.console import Console
from tensorboardX import summary as board_summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from meshtrain.lowering import Lowering
from meshtrain.lowering.sharding.checks import dimension_names
from meshtrain.training.inference.evaluation import describe_evaluation
from meshtrain.training.run.run import Run
from meshtrain.training.storage.journal import Journal, Row
from meshtrain.training.storage.run_folder import LOG_FILE

logger = logging.getLogger(__name__)

_THROUGHPUTS = {"tokens_per_second": "tokens/s", "examples_per_second": "examples/s"}


def summary(run: Run) -> str:
    lowering, experiment = run.lowering, run.experiment
    variables = lowering.graph.all_variables
    microbatches = run.microbatches
    lines = {
        "devices": f"{len(run.devices)} x {run.devices[0].device_kind}"
        + (f", on {jax.process_count()} hosts" if jax.process_count() > 1 else ""),
        "mesh": str(lowering.mesh.shape),
        "layout": str(lowering.layout.rules),
        "storage": str(lowering.layout.storage_rules),
        "more meshes": "; ".join(_described(part) for part in lowering.parts[1:]),
        "solved": run.solution,
        "attention": ", ".join(sorted(lowering.attention_kernels)),
        "parameters": f"{sum(variable.shape.size for variable in variables):,}",
        "batch": f"{experiment.batch_size} rows in {run.dtype.activation}"
        + (f", as {microbatches} microbatches" if microbatches > 1 else ""),
        "run folder": str(run.folder.path),
    }
    return "\n".join(f"{label:<11} {text}" for label, text in lines.items() if text)


def _described(part: Lowering) -> str:
    devices = [device.id for device in part.mesh.devices]
    return (
        f"{part.mesh.shape} {part.layout.rules} on {devices}"
        if len(devices) > 1
        else f"device {devices[0]}"
    )


def model_info(run: Run) -> str:
    """Each variable's named shape, split and bytes; all dimension names; the totals."""
    graph = run.lowering.graph
    table = [("variable", "shape", "split", "bytes", "bytes a device")]
    total = local = 0
    for variable in graph.all_variables:
        layout = run.lowering.part_of(variable.value).layout
        split = {name: axes for name, axes in layout.storage_split(variable).items() if axes}
        size = variable.shape.size * variable.dtype.slice.itemsize
        share = size // math.prod(map(layout.ways, split.values()))
        total, local = total + size, local + share
        rules = ",".join(f"{name}:{'+'.join(axes)}" for name, axes in split.items()) or "whole"
        table.append((variable.name, str(variable.shape), rules, f"{size:,}", f"{share:,}"))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    slots = run.train_step.abstract_state.slots.values()
    slot_bytes = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in slots)
    totals = [
        f"dimensions: {', '.join(sorted(dimension_names(graph)))}",
        f"parameters: {sum(variable.shape.size for variable in graph.all_variables):,}",
        f"variables: {filesize.decimal(total)} in all, {filesize.decimal(local)} a device",
        f"optimizer slots: {filesize.decimal(slot_bytes)} a device",
    ]
    return "\n".join([*rows, "", *totals, ""])


class Reporter:
    """Reports nothing, as on every host but the first."""

    def advance(self) -> None:
        """Counts one more step."""

    def record(self, row: Row) -> None:
        """Writes a row to the metrics, TensorBoard and the log."""

    def check(self) -> None:
        """Raises if a row could not be written. It waits till asked, so that all hosts can stop."""


class _Recorder(Reporter):
    def __init__(self, journal: Journal, board: Any, bar: progress.Progress, total: int) -> None:
        self._journal, self._board, self._bar, self._total = journal, board, bar, total
        self._failure: OSError | None = None

    def advance(self) -> None:
        self._bar.advance(self._bar.task_ids[0])

    def record(self, row: Row) -> None:
        try:
            self._write(row)
        except OSError as error:
            self._failure = error
        if row["split"] == "eval":
            logger.info(describe_evaluation(row))
        elif "skipped" in row:
            logger.warning("step %d is skipped: its loss or gradient is not finite", row["step"])
        else:
            self._show_speed(row)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def _write(self, row: Row) -> None:
        self._journal.append(row)
        prefix = "/".join(row[key] for key in ("split", "task") if key in row)
        for name, value in row.items():
            if isinstance(value, float):
                scalar = board_summary.scalar(f"{prefix}/{name}", value)
                _add_event(self._board, row["step"], summary=scalar)

    def _show_speed(self, row: Row) -> None:
        left = datetime.timedelta(seconds=round((self._total - row["step"]) * row["step_seconds"]))
        rate = next(f"{row[key]:,.0f} {unit}" for key, unit in _THROUGHPUTS.items() if key in row)
        mfu = f"  mfu {row['mfu']:.1%}" if "mfu" in row else ""
        status = f"loss {row['loss']:.4f}  {rate}{mfu}  {left} left"
        self._bar.update(self._bar.task_ids[0], description=status)
        shown = {"on_screen": self._bar.disable}
        logger.info("step %d/%d  %s", row["step"], self._total, status, extra=shown)


@contextlib.contextmanager
def reporter(run: Run, journal: Journal | None, start: int, config_text: str) -> Iterator[Reporter]:
    """Starts with the summary, and shows a progress bar if there is a terminal."""
    if journal is None:
        yield Reporter()
        return
    with contextlib.ExitStack() as stack:
        # This kind of handler starts a new log if the old one is moved away.
        handler = logging.handlers.WatchedFileHandler(
            journal.local.path / LOG_FILE, encoding="utf-8"
        )
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.getLogger("meshtrain").addHandler(handler)
        stack.callback(handler.close)
        stack.callback(logging.getLogger("meshtrain").removeHandler, handler)
        logger.info(summary(run))

        # It writes in this thread. `SummaryWriter` has its own, and waits for ever on a full disk.
        journal.local.tensorboard.mkdir(exist_ok=True)
        board = EventsWriter(str(journal.local.tensorboard / "events"))
        stack.callback(board.close)
        # TensorBoard forgets what an earlier start logged from this step on.
        _add_event(board, start + 1, session_log={"status": "START"})
        indented = "".join(f"    {line}\n" for line in config_text.splitlines())
        _add_event(board, start, summary=board_summary.text("config", indented))

        console, total = Console(stderr=True), run.experiment.train_steps
        bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=not console.is_terminal,
            transient=True,
        )
        bar.add_task("", total=total, completed=start)
        if not bar.disable:
            stack.enter_context(bar)
        yield _Recorder(journal, board, bar, total)


def _add_event(board: Any, step: int, **content: Any) -> None:
    board.write_event(Event(wall_time=time.time(), step=step, **content))
    board.flush()
