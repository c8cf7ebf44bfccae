"""The interface to a kind of file that users bring."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from etils import epath

from meshtrain.data.text.documents import Record


class Prompt(NamedTuple):
    """A row of `--input_file`."""

    where: str  # Its file and line, for messages.
    shown: dict[str, Any]  # What the output repeats of it.
    record: Record


class FileFormat(abc.ABC):
    """Reads `TRAIN_FILE`, `EVAL_FILE` and `--input_file`.

    Attributes:
        gives: Documents are tokenised into a store. The other two are copied at each start.
    """

    gives: ClassVar[Literal["documents", "prompts", "arrays"]] = "documents"

    @abc.abstractmethod
    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Record]:
        """The documents or the examples to train or evaluate on.

        Args:
            takes_text: Whether the model can learn from plain text.
            takes_pairs: Whether it can learn from inputs and targets.
        """

    @abc.abstractmethod
    def prompts(self, path: epath.Path, with_targets: bool) -> Iterator[Prompt]:
        """The rows to predict from or, `with_targets`, to score."""

    def check_settings(self, paths: Sequence[epath.Path]) -> None:  # noqa: B027
        """Refuses a setting that has no effect on any of a run's files."""
