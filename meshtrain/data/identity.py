"""What a checkpoint records of its data. A saved position holds only while all of it does."""

import dataclasses
import datetime
from typing import Any

import pydantic

# Runs that began in an earlier format are not refused for what their release let pass.
FIRST_STRICT_FORMAT = 3


class SourceIdentity(pydantic.BaseModel):
    """One source of `TRAIN_FILE`, by its content and not by its path."""

    checksum: int
    examples: int | None = None
    weights: dict[int, float] = {0: 1.0}


class Content(pydantic.BaseModel):
    """A task's split, or some sources.

    Attributes:
        in_chunks: Whether it is read as `older_runs.py` does.
    """

    task: str | None = None
    split: str | None = None
    sources: list[SourceIdentity] = []
    in_chunks: bool = False

    @property
    def keys(self) -> list[str]:
        """What a position knows each source by. Two may have the same content."""
        contents = [f"{x.checksum:08x}-{x.examples}" for x in self.sources]
        return [f"{x}-{contents[:index].count(x)}" for index, x in enumerate(contents)]

    def continues(self, saved: "Content", is_by_order: bool) -> bool:
        """Whether only the weights have changed, or sources were only added or only removed.

        One that goes as another comes is taken for a file that has changed.
        """
        if (self.task, self.split, self.in_chunks) != (saved.task, saved.split, saved.in_chunks):
            return False
        old, new = set(saved.keys), set(self.keys)
        return self.keys == saved.keys if is_by_order else old <= new or new <= old

    def __str__(self) -> str:
        if self.task:
            return f"{self.task}, split {self.split}"
        return "; ".join(
            f"{x.examples or 'its'} examples with checksum {x.checksum:08x}" for x in self.sources
        )


class DataIdentity(pydantic.BaseModel):
    content: Content
    batch_size: int
    shards: int
    seed: int
    packing: bool
    features: dict[str, str]  # The shape of each in a row.

    def described(self) -> dict[str, Any]:
        """The same, by the names that a user knows."""
        return {
            "BATCH_SIZE": self.batch_size,
            "DATA_SHARDS": self.shards,
            "training data": self.content,
            "packing": self.packing,
            "RANDOM_SEED": self.seed,
            **{f"feature {name}": shape for name, shape in self.features.items()},
        }


def today() -> datetime.date:
    return datetime.date.today()


@dataclasses.dataclass(frozen=True)
class History:
    """What a run's checkpoint says of its data. The default is a new run's.

    Attributes:
        saved_format: The checkpoint's format.
        first_format: The one that the run began in.
        date: The day on which it began, which its chat template takes for today.
    """

    identity: DataIdentity | None = None
    saved_format: int | None = None
    first_format: int | None = None
    date: datetime.date = dataclasses.field(default_factory=lambda: today())

    @property
    def is_strict(self) -> bool:
        return self.first_format is None or self.first_format >= FIRST_STRICT_FORMAT
