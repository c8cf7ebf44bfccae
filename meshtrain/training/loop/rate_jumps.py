"""Warns when the settings of a resume make the learning rate jump.

A cosine decay that has ended is near zero. With `TRAIN_STEPS` raised, the same step lies in the
middle of a longer decay, and the rate is hundreds of times as high. So a checkpoint records its
schedules, and a resume compares them with its own.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from meshtrain.training.step.schedule import Schedule
from meshtrain.training.step.update import Update
from meshtrain.training.storage.checkpoints import Checkpoints
from meshtrain.training.storage.journal import Row

_TOLERANCE = 0.05
_MAIN_RATE = "The learning rate"
_MACRO_OF_FIELD = {
    "peak": "LEARNING_RATE",
    "warmup_steps": "WARMUP_STEPS",
    "decay": "LEARNING_RATE_DECAY",
    "total_steps": "TRAIN_STEPS",
    "decay_steps": "DECAY_STEPS",
}

logger = logging.getLogger(__name__)


def schedule_records(update: Update) -> dict[str, dict[str, Any]]:
    """Each schedule's fields, for a checkpoint. A user's subclass cannot be made from them."""
    return {
        name: dataclasses.asdict(schedule)
        for name, schedule in _schedules(update).items()
        if type(schedule) is Schedule
    }


def warn_of_rate_jumps(update: Update, checkpoints: Checkpoints, metrics: Sequence[Row]) -> None:
    """Warns of each optimizer whose rate does not go on from that of the latest checkpoint.

    Args:
        metrics: The run's rows so far. They have the rate, if the checkpoint has no schedule.
    """
    if not (start := checkpoints.latest_step):
        return
    records = checkpoints[start].metadata["schedules"]
    logged = {row["step"]: row["learning_rate"] for row in metrics if "learning_rate" in row}
    for name, schedule in _schedules(update).items():
        saved = Schedule(**records[name]) if name in records else None
        if saved:
            before = _rate(saved, start)
        elif name == _MAIN_RATE and start in logged:
            before = logged[start]
        else:
            continue
        # A warm-up or a decay may be steep by itself, so the step that was taken must differ too.
        recomputed, after = _rate(schedule, start), _rate(schedule, start + 1)
        if _are_close(before, recomputed) or _are_close(before, after):
            continue
        text = f"{name} jumps from {before:.3g} at step {start} to {after:.3g} at step {start + 1}"
        macros = _MACRO_OF_FIELD if name == _MAIN_RATE else {}
        text += f", as {_changes(saved, schedule, macros)}." if saved else "."
        if recomputed:
            setting = macros.get("peak", "its Schedule.peak")
            peak = schedule.peak * before / recomputed
            text += f" To go on from the old rate, set {setting} to {peak:.3g}."
        logger.warning("%s%s", text, _advice(saved, schedule, start))


def _schedules(update: Update) -> dict[str, Schedule]:
    """Each optimizer's schedule, under the words that the warning calls its rate by."""
    others = {
        f"{_MAIN_RATE} of {', '.join(other.variables or ['the other variables'])}": other.schedule
        for other in update.other_optimizers
    }
    return {_MAIN_RATE: update.optimizer.schedule, **others}


def _rate(schedule: Schedule, step: int) -> float:
    """The rate of a step, counted from 1 as in the log."""
    return float(schedule(jnp.int32(step - 1)))


def _are_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_TOLERANCE)


def _changes(saved: Schedule, schedule: Schedule, macros: Mapping[str, str]) -> str:
    """The fields that differ, each named by its macro if it has one."""
    fields = [field for field, value in vars(saved).items() if getattr(schedule, field) != value]
    if schedule.decay in ("constant", "rsqrt"):  # They do not depend on the run's length.
        fields = [field for field in fields if field != "total_steps"]
    return " and ".join(
        f"{macros.get(field, f'its Schedule.{field}')} went from "
        f"{getattr(saved, field)!r} to {getattr(schedule, field)!r}"
        for field in fields
    )


def _advice(saved: Schedule | None, schedule: Schedule, start: int) -> str:
    """How a run can change its length with no jump, if that is what this one did."""
    if saved and saved.total_steps == schedule.total_steps:
        return ""
    if schedule.decay in ("linear", "cosine"):
        return " With LEARNING_RATE_DECAY = 'wsd', a run can be extended until its decay begins."
    if saved and saved.total_steps and saved.decay_steps:
        last_stable_step = saved.total_steps - saved.decay_steps
        if start > last_stable_step:
            return f" Or branch from step {last_stable_step} or earlier, before the decay began."
        return f" Or let the run end at least DECAY_STEPS after step {start}."
    return ""
