"""A profiler trace of chosen steps, for TensorBoard's profile page or Perfetto."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import jax

from meshtrain.training.step.interface import State
from meshtrain.training.storage.journal import Journal

logger = logging.getLogger(__name__)


class Profiler(contextlib.ExitStack):
    """Traces those of `PROFILE_STEPS` that come after `start`, on the host with the journal."""

    def __init__(self, steps: Sequence[int] | None, start: int, journal: Journal | None) -> None:
        super().__init__()
        self._folder = str(journal.local.tensorboard) if journal else None
        first, self._last = steps or (0, 0)
        self._first = max(first, start + 1)
        # Not an error: the command that asked for the trace must also resume the run.
        if steps and first <= start:
            effect = "nothing is traced" if self._last <= start else "only the rest is traced"
            logger.warning(
                "PROFILE_STEPS = %s, but the run is at step %d, so %s.", steps, start, effect
            )

    def before(self, step: int, state: State) -> None:
        if self._folder and step == self._first and step <= self._last:
            jax.block_until_ready(state)
            with _only_warning():
                self.enter_context(jax.profiler.trace(self._folder))

    def after(self, step: int, state: State) -> None:
        if step == self._last:
            jax.block_until_ready(state)
            with _only_warning():
                self.close()


@contextlib.contextmanager
def _only_warning() -> Iterator[None]:
    """One host traces. If it stopped for a failed trace, the others would wait in a collective."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        logger.warning("The trace of PROFILE_STEPS failed: %s", error)
