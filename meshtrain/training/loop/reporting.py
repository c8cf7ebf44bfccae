"""What training tells its user as it goes: the progress bar, the log, metrics and TensorBoard."""

import contextlib
import datetime
import logging
import logging.handlers
from collections.abc import Iterator

from etils import epath
from rich import progress
from rich.console import Console

from meshtrain.training.inference.evaluation import describe_evaluation
from meshtrain.training.loop.writers import Writer, scalars_of, writers
from meshtrain.training.storage.journal import Journal, Row
from meshtrain.training.storage.run_folder import LOG_FILE

# Any other column of a training row is a summary of the model's.
_OUR_COLUMNS = {
    *("step", "split", "loss", "learning_rate", "gradient_norm", "loss_scale", "tokens", "epoch"),
    *("step_seconds", "input_wait_seconds", "examples_per_second", "tokens_per_second", "mfu"),
}

logger = logging.getLogger(__name__)


class Reporter:
    """Reports nothing, as on every host but the first."""

    def advance(self) -> None:
        """Counts one more step."""

    def record(self, row: Row) -> None:
        """Writes a row to the metrics, TensorBoard and the log."""

    def check(self) -> None:
        """Raises if a row could not be written. `record` does not, so all hosts stop together."""


class EarlyLog(logging.handlers.BufferingHandler):
    """Holds what is logged while the run is checked, before its folder may be written to."""

    def __init__(self) -> None:
        super().__init__(capacity=10_000)

    def __enter__(self) -> "EarlyLog":
        logging.getLogger("meshtrain").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("meshtrain").removeHandler(self)


@contextlib.contextmanager
def reporter(
    journal: Journal | None,
    start: int,
    total: int,
    wandb_project: str | None,
    config_text: str,
    early_log: EarlyLog,
) -> Iterator[Reporter]:
    """Gives the run's reporter, and opens its log. Only a host with the journal reports."""
    if journal is None:
        yield Reporter()
        return
    with (
        _logging_to(journal.local.path / LOG_FILE, early_log),
        writers(journal, start, wandb_project, config_text) as opened,
        _progress_bar(start, total) as bar,
    ):
        yield _FirstHostReporter(journal, opened, bar, total)


class _FirstHostReporter(Reporter):
    def __init__(
        self, journal: Journal, writers: list[Writer], bar: progress.Progress, total_steps: int
    ) -> None:
        self._journal, self._writers = journal, writers
        self._bar, self._total_steps = bar, total_steps
        self._failure: OSError | None = None

    def advance(self) -> None:
        self._bar.advance(self._bar.task_ids[0])

    def record(self, row: Row) -> None:
        try:
            self._journal.append(row)
            for writer in self._writers:
                writer.write(row["step"], scalars_of(row))
            self._log(row)
        except OSError as error:
            self._failure = error

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def _log(self, row: Row) -> None:
        if row["split"] != "train":
            logger.info(describe_evaluation(row))
        elif row.get("spike"):
            logger.warning(
                "step %d is skipped as a spike: loss %.4f, gradient norm %.4g",
                *(row[name] for name in ("step", "loss", "gradient_norm")),
            )
        elif "skipped" in row:
            logger.warning("step %d is skipped: its loss or gradient is not finite", row["step"])
        else:
            self._show_progress(row)

    def _show_progress(self, row: Row) -> None:
        figures = [
            "nothing to learn" if row["loss"] is None else f"loss {row['loss']:.4f}",
            *(f"{name} {x:.4g}" for name, x in row.items() if name not in _OUR_COLUMNS),
            f"lr {row['learning_rate']:.3g}",
        ]
        if "tokens" in row:
            figures.append(f"{row['tokens']:,} tokens")
        if "epoch" in row:
            figures.append(f"epoch {row['epoch']:.2f}")
        if "tokens_per_second" in row:
            figures.append(f"{row['tokens_per_second']:,.0f} tokens/s")
        else:
            figures.append(f"{row['examples_per_second']:,.0f} examples/s")
        if "mfu" in row:
            figures.append(f"mfu {row['mfu']:.1%}")
        seconds_left = (self._total_steps - row["step"]) * row["step_seconds"]
        figures.append(f"{datetime.timedelta(seconds=round(seconds_left))} left")

        status = "  ".join(figures)
        self._bar.update(self._bar.task_ids[0], description=status)
        # Where the bar shows the status, the line goes to the log file alone.
        screen = {"on_screen": self._bar.disable}
        logger.info("step %d/%d  %s", row["step"], self._total_steps, status, extra=screen)


@contextlib.contextmanager
def _logging_to(path: epath.Path, early_log: EarlyLog) -> Iterator[None]:
    # This kind of handler starts a new file if the old one is moved away.
    handler = logging.handlers.WatchedFileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for record in early_log.buffer:
        handler.handle(record)
    logging.getLogger("meshtrain").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("meshtrain").removeHandler(handler)
        handler.close()


@contextlib.contextmanager
def _progress_bar(start: int, total: int) -> Iterator[progress.Progress]:
    """A bar that shows only if standard error is a terminal."""
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.MofNCompleteColumn(),
        progress.BarColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        disable=not console.is_terminal,
        transient=True,
    )
    bar.add_task("", total=total, completed=start)
    with contextlib.nullcontext() if bar.disable else bar:
        yield bar
