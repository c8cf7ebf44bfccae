"""Follows the steps as they end: their speed, and any that were skipped."""

import collections
import contextlib
import math
import time
from collections.abc import Iterator

import jax

from meshtrain.training.failures import Diverged
from meshtrain.training.loop.prefetch import Prefetcher
from meshtrain.training.loop.progress import Mark, Progress
from meshtrain.training.step.interface import Arrays, State
from meshtrain.training.step.terms import HAS_A_LOSS
from meshtrain.training.storage.journal import Row

# The devices always have the next step waiting, and SIGTERM is still acted on within seconds.
_STEPS_AHEAD = 2


class Outcomes:
    """Reads each step's metrics a few steps after it was started, so the devices never wait.

    It raises `Diverged` once `max_skipped` steps in a row were not finite.
    """

    def __init__(self, max_skipped: int) -> None:
        self._max_skipped = max_skipped
        self._pending: collections.deque[tuple[int, Arrays]] = collections.deque()
        self.skipped_in_a_row = 0

    def add(self, step: int, metrics: Arrays) -> None:
        self._pending.append((step, jax.copy_to_host_async(metrics)))

    def ended(self, wait: bool) -> Iterator[Row]:
        """Yields the rows of all but the last few steps, or of those too if asked to `wait`."""
        while len(self._pending) > (0 if wait else _STEPS_AHEAD):
            step, metrics = self._pending.popleft()
            row: Row = {"step": step, "split": "train"}
            row |= {name: float(value) for name, value in jax.device_get(metrics).items()}
            has_a_loss = row.pop(HAS_A_LOSS)
            if row.pop("spike", False):
                self.skipped_in_a_row = 0
                yield row | {"skipped": True, "spike": True}
            elif math.isfinite(row["loss"] + row["gradient_norm"]):
                self.skipped_in_a_row = 0
                yield row if has_a_loss else row | {"loss": None}
            else:
                yield row | {"skipped": True}
                self._count_skipped(row)

    def _count_skipped(self, row: Row) -> None:
        # While the loss scale can still fall, an overflow is part of finding it.
        if row.get("loss_scale", 1) <= 1:
            self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= self._max_skipped:
            last = row["step"]
            raise Diverged(
                f"the loss or its gradient is not finite at step {last - self._max_skipped + 1}, "
                f"nor at any step up to {last}. Try a lower LEARNING_RATE, "
                "or find the first NaN with --gin.DEBUG_NANS=True."
            )


class Meter:
    """Times the steps since it was last read."""

    def __init__(
        self, batch_size: int, peak_seconds: float | None, step: int, progress: Progress
    ) -> None:
        self._batch_size, self._peak_seconds = batch_size, peak_seconds
        self._progress = progress
        self._last_read = Mark(step, progress.tokens)
        self._waited = 0.0
        self._started = time.perf_counter()

    def wait_for(self, batches: Prefetcher, state: State) -> None:
        """Waits for the next batch, and counts the time if that left the devices idle."""
        asked = time.perf_counter()
        batches.wait()
        if state.step.is_ready():
            self._waited += time.perf_counter() - asked

    def read(self, step: int) -> Row:
        """The averages since the last reading, up to the latest step."""
        now = Mark(step, self._progress.tokens)
        steps, tokens = now.step - self._last_read.step, now.tokens - self._last_read.tokens
        seconds = time.perf_counter() - self._started
        row = {
            "step_seconds": seconds / steps,
            "input_wait_seconds": self._waited / steps,
            "examples_per_second": steps * self._batch_size / seconds,
        }
        if tokens:
            row["tokens_per_second"] = tokens / seconds
        if self._peak_seconds:
            row["mfu"] = self._peak_seconds / row["step_seconds"]
        self._started += seconds
        self._last_read, self._waited = now, 0.0
        return row

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time spent inside, as on an evaluation, out of the averages."""
        pause = time.perf_counter()
        yield
        self._started += time.perf_counter() - pause
