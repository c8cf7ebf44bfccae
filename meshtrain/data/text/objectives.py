"""Objectives turn examples of text into a model's token features, and its predictions into text."""

import abc
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import gin
import numpy as np
from pydantic import Field

from meshtrain.data.files.formats import Example
from meshtrain.data.files.text_files import label_name
from meshtrain.data.text.span_corruption import SENTINELS, SpanCorruption
from meshtrain.data.text.vocabulary import MASK, Vocabulary
from meshtrain.language.errors import UserError
from meshtrain.language.features import NO_TOKEN

Lengths = Mapping[str, int]


class Objective(abc.ABC):
    """An example of text has `text`, or `inputs` and `targets`."""

    takes_text: ClassVar[bool] = True
    takes_pairs: ClassVar[bool] = True
    symbols: ClassVar[Sequence[str]] = ()  # Pieces that the vocabulary must have.
    answer: ClassVar[str] = ""  # The feature that a prompt leaves empty.

    def from_text(
        self, ids: list[int], vocabulary: Vocabulary, lengths: Lengths, rng: np.random.Generator
    ) -> Iterator[Example]:
        """The training examples in one plain text. A long text gives several."""
        raise UserError(f"{type(self).__name__} needs a task with inputs and targets, not text")

    def from_pairs(self, pairs: Sequence[Example], vocabulary: Vocabulary) -> list[Example]:
        """One training example for each pair."""
        raise UserError(f"{type(self).__name__} needs a task with text, not inputs and targets")

    def to_score(self, inputs: str, targets: str, vocabulary: Vocabulary) -> Example:
        return self.from_pairs([{"inputs": inputs, "targets": targets}], vocabulary)[0]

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


@gin.register
@dataclasses.dataclass(frozen=True)
class Continuation(Objective):
    """Plain text as `targets`, or `targets` that go on from `inputs`, for a decoder alone."""

    answer: ClassVar[str] = "targets"

    def from_text(
        self, ids: list[int], vocabulary: Vocabulary, lengths: Lengths, rng: np.random.Generator
    ) -> Iterator[Example]:
        whole = [*vocabulary.prefix, *ids, *_end(vocabulary)]
        return ({"targets": window} for window in windows(whole, lengths["targets"]) if window[1:])

    def from_pairs(self, pairs: Sequence[Example], vocabulary: Vocabulary) -> list[Example]:
        inputs, targets = (vocabulary.encode([p[k] for p in pairs]) for k in ("inputs", "targets"))
        return [
            {"inputs": self._opening(first, vocabulary), "targets": [*second, *_end(vocabulary)]}
            for first, second in zip(inputs, targets, strict=True)
        ]

    def prompt(self, text: str, vocabulary: Vocabulary) -> Example:
        return {"inputs": self._opening(vocabulary.encode([text])[0], vocabulary), "targets": []}

    def to_score(self, inputs: str, targets: str, vocabulary: Vocabulary) -> Example:
        """With no end token: the likelihood that the text goes on so, whatever comes after."""
        return self.prompt(inputs, vocabulary) | {"targets": vocabulary.encode([targets])[0]}

    def render(
        self, text: str, prompt: Example, prediction: np.ndarray, vocabulary: Vocabulary
    ) -> str:
        # Decoded after its prompt, the continuation keeps the space that it may start with.
        ids, added = list(prompt.get("inputs", ())), _written(prediction, vocabulary)
        before, whole = vocabulary.decode(ids), vocabulary.decode(ids + added)
        return whole[len(before) :] if whole.startswith(before) else vocabulary.decode(added)

    def _opening(self, ids: list[int], vocabulary: Vocabulary) -> list[int]:
        """Never empty, as the first token of the targets must follow something."""
        opening = vocabulary.frame(ids) if vocabulary.ends_prompts else [*vocabulary.prefix, *ids]
        bos, eos = vocabulary.token_ids.bos, vocabulary.token_ids.eos
        return opening or [(eos or 0) if bos is None else bos]


@gin.register
@dataclasses.dataclass(frozen=True)
class TextToText(Objective):
    """Pairs as they are, and plain text by span corruption, for an encoder-decoder."""

    answer: ClassVar[str] = "targets"
    symbols: ClassVar[Sequence[str]] = SENTINELS

    noise_density: Annotated[float, Field(gt=0, lt=1)] = 0.15
    mean_span_length: Annotated[float, Field(ge=1)] = 3.0

    def from_text(
        self, ids: list[int], vocabulary: Vocabulary, lengths: Lengths, rng: np.random.Generator
    ) -> Iterator[Example]:
        spans, end = SpanCorruption(self.noise_density, self.mean_span_length), _end(vocabulary)
        size = spans.longest_text(lengths["inputs"] - len(end), lengths["targets"] - len(end))
        for window in windows(ids, size):
            if len(window) > 1:
                inputs, targets = spans.corrupt(window, _sentinels(vocabulary), rng)
                yield {"inputs": inputs + end, "targets": targets + end}

    def from_pairs(self, pairs: Sequence[Example], vocabulary: Vocabulary) -> list[Example]:
        # As in span corruption, the space before a sentinel belongs to the span that it names.
        inputs, targets = (
            vocabulary.encode([re.sub(r" (?=<extra_id_\d+>)", "", pair[name]) for pair in pairs])
            for name in ("inputs", "targets")
        )
        return [
            {"inputs": [*first, *vocabulary.suffix], "targets": [*second, *_end(vocabulary)]}
            for first, second in zip(inputs, targets, strict=True)
        ]

    def prompt(self, text: str, vocabulary: Vocabulary) -> Example:
        return self.to_score(text, "", vocabulary) | {"targets": []}

    def render(
        self, text: str, prompt: Example, prediction: np.ndarray, vocabulary: Vocabulary
    ) -> str:
        return vocabulary.decode(_written(prediction, vocabulary))


@gin.register
@dataclasses.dataclass(frozen=True)
class Classification(Objective):
    """`inputs` and the index of `targets` among `labels`. A prediction is a label."""

    takes_text: ClassVar[bool] = False
    answer: ClassVar[str] = "label"

    labels: Sequence[str | int]

    def from_pairs(self, pairs: Sequence[Example], vocabulary: Vocabulary) -> list[Example]:
        names = [str(label) for label in self.labels]
        indices = [names.index(label_name(str(p["targets"]), names, "the data")) for p in pairs]
        encoded = vocabulary.encode([pair["inputs"] for pair in pairs])
        return [
            {"inputs": vocabulary.frame(ids), "label": [index]}
            for ids, index in zip(encoded, indices, strict=True)
        ]

    def prompt(self, text: str, vocabulary: Vocabulary) -> Example:
        return {"inputs": vocabulary.frame(vocabulary.encode([text])[0]), "label": []}

    def render(
        self, text: str, prompt: Example, prediction: np.ndarray, vocabulary: Vocabulary
    ) -> str:
        return str(self.labels[int(prediction)])


def _end(vocabulary: Vocabulary) -> list[int]:
    return list(vocabulary.token_ids.stops[:1])


def _written(prediction: np.ndarray, vocabulary: Vocabulary) -> list[int]:
    """The tokens that a decoder wrote before it stopped."""
    return [i for i in prediction.tolist() if i not in (NO_TOKEN, *vocabulary.token_ids.stops)]


@functools.lru_cache(maxsize=1)
def _sentinels(vocabulary: Vocabulary) -> list[int]:
    ids = [index for index in map(vocabulary.id_of, SENTINELS) if index is not None]
    if len(ids) < len(SENTINELS):
        raise UserError(
            f"span corruption needs a vocabulary with the pieces {SENTINELS[0]} to {SENTINELS[-1]}"
        )
    return ids
