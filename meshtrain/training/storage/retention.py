"""Which of a run's checkpoints stay, and which is the best."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import gin
from pydantic import PositiveFloat, PositiveInt

from meshtrain.training.storage.checkpoints import Checkpoints, DamagedCheckpoint, RemovedCheckpoint

Scores = Mapping[str, float]


class Save(NamedTuple):
    """What retention needs to know of one checkpoint."""

    step: int
    time: float  # In seconds.
    scores: Scores  # Empty if the step was not evaluated.
    is_interim: bool  # It was made only because the run had to stop.


def saves_in(checkpoints: Checkpoints) -> list[Save]:
    """A record of each checkpoint, oldest first. One that cannot be read has none, and so stays."""
    saves = []
    for step in checkpoints.steps:
        with contextlib.suppress(DamagedCheckpoint, RemovedCheckpoint):
            metadata, time = checkpoints[step].metadata, checkpoints[step].saved_at
            saves.append(Save(step, time, metadata["scores"], metadata["is_interim"]))
    return saves


@gin.register
@dataclasses.dataclass(frozen=True)
class Retention:
    """Which checkpoints stay: the latest few, one every few hours, and the best.

    With no `best_metric`, the best is the least loss among the steps both evaluated and saved.
    Naming one also saves each evaluated step that improves on it.

    Args:
        latest: How many of the latest checkpoints are kept.
        every_hours: The first is kept too, and then one for each such stretch of time.
        best_metric: The checkpoint that is best by this metric is kept.
        best_mode: Whether 'min' or 'max' is best. With None it is 'min' for a loss or a perplexity.
    """

    latest: PositiveInt = 10
    every_hours: PositiveFloat | None = 2.0
    best_metric: str | None = None
    best_mode: Literal["min", "max"] | None = None

    def merit(self, scores: Scores) -> float:
        """The chosen metric, signed so that more is better; or minus infinity if there is none."""
        name = self.best_metric or "loss"
        value = scores.get(name, math.nan)
        if math.isnan(value):
            return -math.inf
        is_a_loss = re.search("loss|perplexity|entropy|bits_per_byte", name)
        mode = self.best_mode or ("min" if is_a_loss else "max")
        return value if mode == "max" else -value

    def best(self, saves: Sequence[Save]) -> Save | None:
        """The save of most merit, and the later of equals; or None if none has the metric."""
        scored = [save for save in saves if self.merit(save.scores) > -math.inf]
        return max(scored, key=lambda save: (self.merit(save.scores), save.step), default=None)

    def kept_steps(self, saves: Sequence[Save]) -> set[int]:
        """The steps to keep of `saves`, which are oldest first.

        An interim save stays only while it is the newest, and takes no other's place. So a run
        that was stopped and resumed ends with the checkpoints of an unbroken one.
        """
        regular = [save for save in saves if not save.is_interim]
        kept = [*saves[-1:], *regular[-self.latest :], *self._spaced_in_time(regular)]
        if best := self.best(regular):
            kept.append(best)
        elif self.best_metric:  # It may be misspelt, and then any scored save may be the best.
            kept += [save for save in regular if save.scores]
        return {save.step for save in kept}

    def _spaced_in_time(self, saves: Sequence[Save]) -> list[Save]:
        if self.every_hours is None:
            return []
        spaced = list(saves[:1])
        for save in saves:
            if save.time - spaced[-1].time >= 3600 * self.every_hours:
                spaced.append(save)
        return spaced
