"""Objectives turn examples of text into a model's token features, and its predictions into text."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import gin
import numpy as np

from meshtrain.data.vocabulary import MASK, Vocabulary
from meshtrain.language.errors import UserError

Example = dict[str, Any]
Lengths = Mapping[str, int]


class Objective(abc.ABC):
    """An example of text has `text`, or `inputs` and `targets`."""

    takes_text: ClassVar[bool] = True
    takes_pairs: ClassVar[bool] = True
    symbols: ClassVar[Sequence[str]] = ()  # Pieces that the vocabulary must have.

    def from_text(
        self, ids: list[int], vocabulary: Vocabulary, lengths: Lengths, rng: np.random.Generator
    ) -> Iterator[Example]:
        """The training examples in one plain text. A long text gives several."""
        raise UserError(f"{type(self).__name__} needs a task with inputs and targets, not text")

    def from_pairs(self, pairs: Sequence[Example], vocabulary: Vocabulary) -> list[Example]:
        """One training example for each pair."""
        raise UserError(f"{type(self).__name__} needs a task with text, not inputs and targets")

    @abc.abstractmethod
    def prompt(self, text: str, vocabulary: Vocabulary) -> Example:
        """The example to predict from."""

    @abc.abstractmethod
    def render(
        self, text: str, prompt: Example, prediction: np.ndarray, vocabulary: Vocabulary
    ) -> Any:
        """The model's prediction for one prompt, as it goes into the output."""


def windows(ids: list[int], size: int) -> Iterator[list[int]]:
    if size < 1:
        raise UserError("TASK_FEATURE_LENGTHS leaves no room for text beside the special tokens")
    return (ids[start : start + size] for start in range(0, len(ids), size))


@gin.register
@dataclasses.dataclass(frozen=True)
class FillMask(Objective):
    """Plain text as `targets`. A prediction is the prompt with each [MASK] filled in."""

    takes_pairs: ClassVar[bool] = False
    symbols: ClassVar[Sequence[str]] = (MASK,)

    def from_text(
        self, ids: list[int], vocabulary: Vocabulary, lengths: Lengths, rng: np.random.Generator
    ) -> Iterator[Example]:
        room = lengths["targets"] - len(vocabulary.frame([]))
        return ({"targets": vocabulary.frame(window)} for window in windows(ids, room))

    def prompt(self, text: str, vocabulary: Vocabulary) -> Example:
        *before_masks, last = text.split(MASK)
        # The space before a mask belongs to the word that is hidden.
        first, *others = [*(part.rstrip(" ") for part in before_masks), last]
        ids: list[Any] = vocabulary.encode([first])[0]
        for part in others:
            ids += [vocabulary.token_ids.mask, *vocabulary.encode_continuation(part)]
        return {"targets": vocabulary.frame(ids)}

    def render(
        self, text: str, prompt: Example, prediction: np.ndarray, vocabulary: Vocabulary
    ) -> str:
        places = np.flatnonzero(np.array(prompt["targets"]) == vocabulary.token_ids.mask)
        words = [vocabulary.decode([prediction[i]]).strip().removeprefix("##") for i in places]
        return "".join(map(str.__add__, text.split(MASK), [*words, ""]))
