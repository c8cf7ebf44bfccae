"""The interface to a kind of file that users bring."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

from etils import epath

Example = dict[str, Any]


class Prompt(NamedTuple):
    """A row of `--input_file`."""

    where: str
    shown: dict[str, Any]  # What the output repeats of it.
    example: Example


class FileFormat(abc.ABC):
    """Reads `TRAIN_FILE`, `EVAL_FILE` and `--input_file`."""

    @abc.abstractmethod
    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Example]:
        """The examples to train or evaluate on, for a model that takes these kinds of text."""

    @abc.abstractmethod
    def prompts(self, path: epath.Path, with_targets: bool) -> Iterator[Prompt]:
        """The rows to predict or score."""
