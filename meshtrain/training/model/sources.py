"""The places that a model's weights may come from."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

from etils import epath

from meshtrain.language import UserError
from meshtrain.pretrained.reading import PublicCheckpoint
from meshtrain.training.storage.checkpoints import Checkpoint, Checkpoints
from meshtrain.training.storage.retention import Retention
from meshtrain.training.storage.run_folder import RunFolder


@dataclasses.dataclass(frozen=True)
class WeightSources:
    """A run's own checkpoints, and what it starts from. The fields are as in `Experiment`."""

    checkpoints: Checkpoints
    checkpoint_step: int | Literal["best", "all"] | None
    retention: Retention
    pretrained: str | None
    initial_checkpoint_path: str | None
    new_variables: Sequence[str]

    @property
    def start(self) -> str | None:
        """The name of the first weights, unless they come from the seed."""
        return self.pretrained or self.initial_checkpoint_path

    @functools.cached_property
    def public_checkpoint(self) -> PublicCheckpoint:
        assert self.pretrained
        return PublicCheckpoint(self.pretrained)

    @functools.cached_property
    def initial_checkpoint(self) -> Checkpoint:
        return checkpoint_in(epath.Path(self.initial_checkpoint_path or ""))

    @property
    def own_checkpoint(self) -> Checkpoint | None:
        """The one that `CHECKPOINT_STEP` numbers, or else the latest, if the run has any."""
        steps, wanted = self.checkpoints.steps, self.checkpoint_step
        if isinstance(wanted, int) and wanted in steps:
            return self.checkpoints[wanted]
        return self.checkpoints[steps[-1]] if steps else None


def checkpoint_in(path: epath.Path) -> Checkpoint:
    """`INITIAL_CHECKPOINT_PATH` is one checkpoint, a folder of them, or a run."""
    if Checkpoint(path).exists():
        return Checkpoint(path)
    for checkpoints in map(Checkpoints, (RunFolder(path).checkpoints, path)):
        if checkpoints.steps:
            return checkpoints[checkpoints.steps[-1]]
    raise UserError(
        f"INITIAL_CHECKPOINT_PATH: there is no checkpoint in {path}. Name a run's folder "
        "or one of its checkpoints/<step> folders; for Hugging Face, set PRETRAINED."
    )
