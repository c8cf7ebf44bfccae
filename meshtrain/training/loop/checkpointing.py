"""When the training loop saves, and what it saves when it has to stop."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from meshtrain.language.errors import TrainingFailed, UserError, suggest
from meshtrain.training import hosts
from meshtrain.training.model.loaded import LoadedModel
from meshtrain.training.step.interface import State, Step
from meshtrain.training.storage.checkpoints import FROZEN_STEP, Checkpoints
from meshtrain.training.storage.retention import Scores, saves_in
from meshtrain.training.storage.run_folder import RunFolder
from meshtrain.training.storage.saving import PlaceInData, Saver

logger = logging.getLogger(__name__)


class Checkpointing:
    """Every host has one, and calls it alike.

    Args:
        model: The one that is trained. No checkpoint holds a frozen model.
        state: The state that the run starts from.
        place: Gives how far the run has read.
        publish: Uploads the metrics. It runs before each checkpoint is committed, since a resume
            would never write the rows of earlier steps again.
    """

    def __init__(
        self,
        model: LoadedModel,
        train_step: Step,
        folder: RunFolder,
        state: State,
        metadata: Mapping[str, Any],
        place: Callable[[], PlaceInData],
        publish: Callable[[], None] | None,
    ) -> None:
        self._variables, self._train_step, self._folder = model.held, train_step, folder
        self._place, self._publish = place, publish
        self._checkpoints, self._retention = model.sources.checkpoints, model.sources.retention
        self.saved_step = self._checkpoints.latest_step
        self.is_due = False  # The schedule or a new best score calls for a save.
        self._best_merit = self._best_merit_so_far()
        records, self._saved_once = self._save_frozen_variables(state)
        self._metadata = {**metadata, "frozen": records}
        self._saver = self._saver_for(folder.checkpoints)
        # Compiled now, so that the first save does not stall for them.
        self._saver.prepare(state)
        train_step.weights_are_finite(state)

    def note_scores(self, scores: Scores) -> None:
        """Makes a save due if an evaluation has improved on `BEST_METRIC`."""
        metric = self._retention.best_metric
        if metric is None:
            return
        if metric not in scores:
            raise UserError(f"BEST_METRIC: evaluation gives no {metric}. {suggest(metric, scores)}")
        merit = self._retention.merit(scores)
        # Each host computes a task's metrics itself, and all must save or none.
        if hosts.gather(merit > self._best_merit)[0]:
            self._best_merit, self.is_due = merit, True

    def save(self, step: int, state: State, scores: Scores) -> None:
        """Starts a save. One that is not due is interim: it stays only until the next."""
        if not self._train_step.weights_are_finite(state):
            raise TrainingFailed(
                f"the weights are not finite at step {step}, and are not saved. "
                "Try a lower LEARNING_RATE."
            )
        self._saver.save(step, state, self._place(), scores, is_interim=not self.is_due)
        self.saved_step, self.is_due = step, False

    def has_unsaved_progress(self, step: int, state: State) -> bool:
        """Whether steps have been taken since the last save, and their weights can be saved."""
        try:
            return step > self.saved_step and self._train_step.weights_are_finite(state)
        except (RuntimeError, ValueError):  # A step that fails takes the old state with it.
            return False

    def set_aside(self, step: int, state: State) -> None:
        """Saves weights that give a NaN where no resume will find them, as they may be ruined."""
        folder = self._folder
        self._saver.wait()
        if hosts.is_first():
            Checkpoints(folder.diverged).remove_all()
        saver = self._saver_for(folder.diverged)
        saver.save(step, state, self._place(), scores={}, is_interim=True)
        saver.close()
        logger.warning(
            "The last weights are set aside in %s. If bad data was the cause, move that into %s "
            "to go on from it.",
            folder.diverged / str(step),
            folder.checkpoints,
        )

    def check(self) -> None:
        """Raises if the last save has failed."""
        self._saver.check()

    def close(self) -> None:
        """Waits for the last save."""
        self._saver.close()

    def _best_merit_so_far(self) -> float:
        saves = saves_in(self._checkpoints) if self._retention.best_metric else []
        best = self._retention.best(saves)
        return self._retention.merit(best.scores) if best else -math.inf

    def _save_frozen_variables(self, state: State) -> tuple[dict[str, Any], set[str]]:
        """A new run saves them once. Returns their checksums, and those that are still as saved."""
        frozen = [variable for variable in self._variables.values() if variable.is_frozen]
        names, folder = {variable.name for variable in frozen}, self._folder.frozen
        if self.saved_step:
            latest = self._checkpoints[self.saved_step]
            return dict(latest.metadata["frozen"]), names & latest.frozen_names
        if not frozen:
            return {}, names
        if hosts.is_first():  # An earlier start may have left some, and got no further.
            Checkpoints(folder).remove_all()
        dtypes = {
            x.name: min(x.dtype.slice, x.dtype.master, key=lambda t: t.itemsize) for x in frozen
        }
        saver = Saver(folder, self._retention, dtypes, metadata={})
        saver.save(FROZEN_STEP, state._replace(slots={}), PlaceInData({}, {}), scores={})
        saver.close()
        # Over NFS, another host may not see the new folder yet.
        saved = Checkpoints(folder)[FROZEN_STEP].metadata["arrays"] if hosts.is_first() else None
        return hosts.gather(saved)[0]["variables"], names

    def _saver_for(self, folder: epath.Path) -> Saver:
        variables = self._variables.items()
        master_dtypes = {
            name: x.dtype.master for name, x in variables if name not in self._saved_once
        }
        return Saver(folder, self._retention, master_dtypes, self._metadata, self._publish)
