"""A profiler trace of chosen steps, for TensorBoard's profile page or Perfetto."""

import contextlib
import logging
from collections.abc import Sequence

import jax
from etils import epath

from meshtrain.training.step.train_step import State

logger = logging.getLogger(__name__)


class Profiler(contextlib.ExitStack):
    """Traces `PROFILE_STEPS` into `folder`, as far as they come after the step `start`."""

    def __init__(self, steps: Sequence[int] | None, start: int, folder: epath.Path) -> None:
        super().__init__()
        first, self._last = steps or (0, 0)
        self._first, self._folder = max(first, start + 1), folder
        # Not an error: the command that asked for the trace must also resume the run.
        if steps and first <= start:
            effect = "nothing is traced" if self._last <= start else "only the rest is traced"
            logger.warning(
                "PROFILE_STEPS = %s, but the run is at step %d, so %s.", steps, start, effect
            )

    def before(self, step: int, state: State) -> None:
        if step == self._first <= self._last:
            jax.block_until_ready(state)
            self.enter_context(jax.profiler.trace(str(self._folder)))

    def after(self, step: int, state: State) -> None:
        if step == self._last:
            jax.block_until_ready(state)
            self.close()
