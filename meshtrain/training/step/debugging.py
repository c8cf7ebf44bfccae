"""Runs a step an operation at a time, for `DEBUG_NANS`."""

import jax

from meshtrain.language.errors import TrainingFailed
from meshtrain.training.step.interface import Arrays, State, StepFunction
from meshtrain.training.step.update import Updater


def without_jit(step: StepFunction, updater: Updater) -> StepFunction:
    """The same step with `jit` off, so that the lowering can look at each value for a NaN."""

    def run(state: State, batch: Arrays) -> tuple[State, Arrays]:
        try:
            with jax.disable_jit():
                return jax.device_put(step(state, batch), (updater.shardings, updater.replicated))
        except FloatingPointError as error:
            raise TrainingFailed(f"at step {state.step + 1}, {error}") from error

    return run
