"""What a run tells its user: the summary, the progress bar, the log and the metrics."""

import contextlib
import datetime
import logging
import math
from collections.abc import Iterator

import tensorboardX
from rich import filesize, progress
from rich.console import Console

from meshtrain.lowering.checks import dimension_names
from meshtrain.training.run import Run
from meshtrain.training.run_folder import Row

logger = logging.getLogger(__name__)

_THROUGHPUTS = {"tokens_per_second": "tokens/s", "examples_per_second": "examples/s"}


def summary(run: Run) -> str:
    lowering, experiment = run.lowering, run.experiment
    variables = lowering.graph.all_variables
    microbatches = experiment.parallelism.microbatches
    lines = {
        "devices": f"{len(run.devices)} x {run.devices[0].device_kind}",
        "mesh": str(lowering.mesh.shape),
        "layout": str(lowering.layout.rules),
        "storage": str(lowering.layout.storage_rules),
        "parameters": f"{sum(variable.shape.size for variable in variables):,}",
        "batch": f"{experiment.batch_size} rows in {run.dtype.activation}"
        + (f", as {microbatches} microbatches" if microbatches > 1 else ""),
        "run folder": str(run.folder.path),
    }
    return "\n".join(f"{label:<11} {text}" for label, text in lines.items() if text)


def model_info(run: Run) -> str:
    """Each variable's named shape, split and bytes; all dimension names; the totals."""
    layout, graph = run.lowering.layout, run.lowering.graph
    table = [("variable", "shape", "split", "bytes", "bytes a device")]
    total = local = 0
    for variable in graph.all_variables:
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


def describe_evaluation(row: Row) -> str:
    figures = "  ".join(f"{k} {v:.4f}" for k, v in row.items() if isinstance(v, float))
    return f"step {row['step']}  eval on {row['examples']} examples of {row['task']}  {figures}"


class Reporter:
    """Writes each row to the metrics, TensorBoard and the log, under a bar if on a terminal."""

    def __init__(self, run: Run, start: int, config_text: str) -> None:
        self._folder, self._total = run.folder, run.experiment.train_steps
        self._folder.keep_rows(lambda row: row["step"] <= start)
        self._board = tensorboardX.SummaryWriter(
            str(run.folder.path / "tensorboard"), purge_step=start + 1
        )
        indented = "".join(f"    {line}\n" for line in config_text.splitlines())
        self._board.add_text("config", indented, start)
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=not console.is_terminal,
            transient=True,
        )
        self._task = self._bar.add_task("", total=self._total, completed=start)

    def advance(self) -> None:
        self._bar.advance(self._task)

    def record(self, row: Row) -> None:
        self._folder.append_row(row)
        prefix = "/".join(row[key] for key in ("split", "task") if key in row)
        for name, value in row.items():
            if isinstance(value, float):
                self._board.add_scalar(f"{prefix}/{name}", value, row["step"])
        if row["split"] == "eval":
            logger.info(describe_evaluation(row))
            return
        left = datetime.timedelta(seconds=round((self._total - row["step"]) * row["step_seconds"]))
        rate = next(f"{row[key]:,.0f} {unit}" for key, unit in _THROUGHPUTS.items() if key in row)
        status = f"loss {row['loss']:.4f}  {rate}  {left} left"
        self._bar.update(self._task, description=status)
        shown = {"on_screen": self._bar.disable}
        logger.info("step %d/%d  %s", row["step"], self._total, status, extra=shown)

    def __enter__(self) -> "Reporter":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()
        self._board.close()


@contextlib.contextmanager
def log_file(run: Run) -> Iterator[None]:
    """Copies the log into the run's folder."""
    with (run.folder.path / "log.txt").open("a") as file:
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.getLogger("meshtrain").addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger("meshtrain").removeHandler(handler)
