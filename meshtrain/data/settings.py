"""The data settings of a run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import gin
from pydantic import PositiveInt

from meshtrain.data.files.array_files import ArrayFiles
from meshtrain.data.files.formats import FileFormat
from meshtrain.data.files.paths import Location, Locations
from meshtrain.data.text.objectives import Objective
from meshtrain.language.errors import UserError


@gin.register
@dataclasses.dataclass(frozen=True)
class Data:
    """Where the examples come from. docs/configuration.md describes each setting."""

    task: str | None = None
    default_task: str | None = None
    task_modules: Sequence[str] = ()
    tfds_data_dir: Location | None = None
    cache_dirs: Sequence[Location] = ()  # Where seqio has cached the task, already tokenised.
    train_split: str = "train"
    eval_split: str = "validation"
    train_file: Locations | None = None
    eval_file: Locations | None = None
    files: FileFormat = dataclasses.field(default_factory=ArrayFiles)
    objective: Objective | None = None
    vocabulary: Location | None = None
    vocab_size: PositiveInt | None = None
    metrics: Sequence[Callable[..., Any]] = ()  # For files; a task has its own.
    pack: bool = True
    shards: PositiveInt | None = None
    max_eval_examples: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.task and self.train_file:
            raise UserError(
                f"MIXTURE_OR_TASK_NAME = {self.task!r} and TRAIN_FILE both name the training "
                "data; set one of them to None"
            )
        if self.cache_dirs and not self.task:
            raise UserError("SEQIO_CACHE_DIRS holds a task's cache, so set MIXTURE_OR_TASK_NAME")
        if not (self.task_name or self.train_file):
            raise UserError("there is no data; set MIXTURE_OR_TASK_NAME or TRAIN_FILE")

    @property
    def task_name(self) -> str | None:
        return None if self.train_file else self.task or self.default_task
