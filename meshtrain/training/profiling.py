"""A profiler trace of chosen steps, for TensorBoard's profile page or Perfetto."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from meshtrain.training import hosts
from meshtrain.training.run import Run


def profiled(steps: range, run: Run, state: Callable[[], Any]) -> Iterator[int]:
    """The steps, with a trace running from the first of `PROFILE_STEPS` to the end of the last."""
    first, last = run.experiment.profile_steps or (0, 0)
    with contextlib.ExitStack() as trace:
        for step in steps:
            if hosts.is_first() and step == max(first, steps[0]) <= last:
                jax.block_until_ready(state())
                trace.enter_context(jax.profiler.trace(str(run.folder.path / "tensorboard")))
            yield step
            if step == last:
                jax.block_until_ready(state())
                trace.close()
