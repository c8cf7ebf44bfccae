"""Objectives turn examples of text into a model's token features, and its predictions into text."""

import abc
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import gin
import numpy as np
from pydantic import Field

from meshtrain.data.text import chat
from meshtrain.data.text.documents import SECOND, Conversation, Example, Pair, batched
from meshtrain.data.text.span_corruption import SENTINELS, SpanCorruption
from meshtrain.data.text.vocabulary import MASK, Vocabulary
from meshtrain.language.errors import UserError
from meshtrain.language.features import NO_TOKEN

Lengths = Mapping[str, int]  # The sequence length of each token feature.

_NO_CONVERSATIONS = (
    "the data holds conversations, which need a decoder-only model (configs/lm.gin). "
    "To read another column, name it with TEXT_COLUMN."
)


class Objective(abc.ABC):
    """What a model learns from documents, and how it is prompted."""

    takes_text: ClassVar[bool] = True  # Whether it has `from_text`.
    takes_pairs: ClassVar[bool] = True  # Whether it has `from_pairs`.
    symbols: ClassVar[Sequence[str]] = ()  # Pieces that the vocabulary must have.
    answer: ClassVar[str] = ""  # The feature that a prompt leaves empty.
    # Whether a piece is just a stretch of the text in its `text_frame`, which may be cut anywhere.
    reads_running_text: ClassVar[bool] = False
    shortest_piece: ClassVar[int] = 1  # In tokens. A shorter one is dropped.

    def from_text(
        self, ids: list[int], vocabulary: Vocabulary, lengths: Lengths, rng: np.random.Generator
    ) -> Iterator[Example]:
        """The training examples in one plain text: one for each piece that it is cut into."""
        ids = framed_text(ids, vocabulary) if self.reads_running_text else vocabulary.unframed(ids)
        for piece in batched(ids, self.longest_piece(vocabulary, lengths)):
            if len(piece) >= self.shortest_piece:
                yield self.from_piece(piece, vocabulary, rng)

    def longest_piece(self, vocabulary: Vocabulary, lengths: Lengths) -> int:
        """The most tokens of a plain text whose example fits in a row."""
        raise UserError(f"{type(self).__name__} needs a task with inputs and targets, not text")

    def from_piece(
        self, ids: list[int], vocabulary: Vocabulary, rng: np.random.Generator
    ) -> Example:
        """The example for one piece. Its features' lengths must follow from `len(ids)` alone."""
        raise NotImplementedError

    def from_pairs(self, pairs: Sequence[Pair], vocabulary: Vocabulary) -> list[Example]:
        """One training example for each pair."""
        raise UserError(f"{type(self).__name__} needs a task with text, not inputs and targets")

    def from_conversations(
        self, conversations: Sequence[Conversation], vocabulary: Vocabulary
    ) -> list[Example]:
        """One training example for each conversation."""
        raise UserError(_NO_CONVERSATIONS)

    def reply_prompt(self, conversation: Conversation, vocabulary: Vocabulary) -> Example:
        """The example from which to predict the assistant's next turn."""
        raise UserError(_NO_CONVERSATIONS)

    def to_score(self, pair: Pair, vocabulary: Vocabulary) -> Example:
        """The example whose likelihood is the score of the targets, given the inputs."""
        return self.from_pairs([pair], vocabulary)[0]

    @abc.abstractmethod
    def prompt(self, pair: Pair, vocabulary: Vocabulary) -> Example:
        """The example to predict from. It has nothing of the pair's targets."""

    @abc.abstractmethod
    def render(
        self, text: str, prompt: Example, prediction: np.ndarray, vocabulary: Vocabulary
    ) -> Any:
        """The model's prediction for one prompt, as it goes into the output.

        Args:
            text: The prompt as the user wrote it.
            prompt: What the method `prompt` made of that.
            prediction: The model's output for it, such as ids of shape [length].
        """


def text_frame(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """The tokens before and after each text, where texts follow one another."""
    return list(vocabulary.prefix), _end(vocabulary)


def framed_text(ids: list[int], vocabulary: Vocabulary) -> list[int]:
    """A text's ids in that frame. What it has of the frame already, it does not get twice."""
    return [*vocabulary.prefix, *_ended(vocabulary.without_prefix(ids), vocabulary)]


@gin.register
@dataclasses.dataclass(frozen=True)
class FillMask(Objective):
    """BERT's objective, for `Data.objective`: predict hidden tokens. It has no fields.

    Plain text is cut to the row's length, and each piece is framed by the tokenizer's special
    tokens, as `targets`. The model chooses the tokens to hide. A prediction is the prompt with each
    [MASK] filled in: `the [MASK] sat` may give `the cat sat`.
    """

    takes_pairs: ClassVar[bool] = False
    symbols: ClassVar[Sequence[str]] = (MASK,)

    def longest_piece(self, vocabulary: Vocabulary, lengths: Lengths) -> int:
        room = lengths["targets"] - len(vocabulary.frame([]))
        if room < 1:
            raise UserError(
                "TASK_FEATURE_LENGTHS leaves no room for text beside the special tokens"
            )
        return room

    def from_piece(
        self, ids: list[int], vocabulary: Vocabulary, rng: np.random.Generator
    ) -> Example:
        return {"targets": vocabulary.frame(ids)}

    def prompt(self, pair: Pair, vocabulary: Vocabulary) -> Example:
        parts = _around_masks(only_inputs(pair), vocabulary)
        # The space before a mask belongs to the word that is hidden.
        parts[:-1] = [part.rstrip(" ") for part in parts[:-1]]
        ids: list[Any] = vocabulary.encode([parts[0]])[0]
        for part in parts[1:]:
            ids += [vocabulary.token_ids.mask, *vocabulary.encode_continuation(part)]
        return {"targets": vocabulary.frame(vocabulary.unframed(ids))}

    def render(
        self, text: str, prompt: Example, prediction: np.ndarray, vocabulary: Vocabulary
    ) -> str:
        masked = np.flatnonzero(np.array(prompt["targets"]) == vocabulary.token_ids.mask)
        tokens = [vocabulary.decode([prediction[position]]) for position in masked]
        # WordPiece marks a token that goes on with a word by ##.
        words = [token.strip().removeprefix("##") for token in tokens]
        parts = _around_masks(text, vocabulary)
        return "".join(part + word for part, word in zip(parts, [*words, ""], strict=False))


@gin.register
@dataclasses.dataclass(frozen=True)
class Continuation(Objective):
    """A decoder-only model's objective, for `Data.objective`: the next token. It has no fields.

    Plain text gets an end token, and is cut to the row's length as `targets`. A pair's `targets`
    go on from its `inputs`, and the two are tokenised as one text. Of a conversation, the
    assistant's turns are learned. A prediction is the text that follows the prompt: `the cat` may
    give ` sat on the mat`.
    """

    answer: ClassVar[str] = "targets"
    reads_running_text: ClassVar[bool] = True
    shortest_piece: ClassVar[int] = 2  # One token has nothing to predict.

    def longest_piece(self, vocabulary: Vocabulary, lengths: Lengths) -> int:
        return lengths["targets"]

    def from_piece(
        self, ids: list[int], vocabulary: Vocabulary, rng: np.random.Generator
    ) -> Example:
        return {"targets": ids}

    def from_pairs(self, pairs: Sequence[Pair], vocabulary: Vocabulary) -> list[Example]:
        examples = self._joined(pairs, vocabulary)
        return [x | {"targets": _ended(x["targets"], vocabulary)} for x in examples]

    def from_conversations(
        self, conversations: Sequence[Conversation], vocabulary: Vocabulary
    ) -> list[Example]:
        return chat.encode_conversations(conversations, vocabulary)

    def reply_prompt(self, conversation: Conversation, vocabulary: Vocabulary) -> Example:
        return {"inputs": chat.encode_for_a_reply(conversation, vocabulary), "targets": []}

    def prompt(self, pair: Pair, vocabulary: Vocabulary) -> Example:
        (ids,) = vocabulary.encode([only_inputs(pair)])
        return {"inputs": self._opening(ids, vocabulary), "targets": []}

    def to_score(self, pair: Pair, vocabulary: Vocabulary) -> Example:
        """The pair with no end token: the score is for its targets, whatever comes after them."""
        return self._joined([pair], vocabulary)[0]

    def render(
        self, text: str, prompt: Example, prediction: np.ndarray, vocabulary: Vocabulary
    ) -> str:
        # Decoded after its prompt, the continuation keeps the space that it may start with.
        prompt_ids = list(prompt.get("inputs", ()))
        generated = _generated_ids(prediction, vocabulary)
        prompt_text = vocabulary.decode(prompt_ids, keep_special=True)
        whole_text = vocabulary.decode(prompt_ids + generated, keep_special=True)
        # Text that follows no text starts with no space.
        if vocabulary.decode(prompt_ids) and whole_text.startswith(prompt_text):
            written = whole_text.removeprefix(prompt_text)
        else:
            written = vocabulary.decode(generated, keep_special=True)
        for stop in chat.stop_texts(vocabulary):
            written = written.partition(stop)[0]
        return written

    def _joined(self, pairs: Sequence[Pair], vocabulary: Vocabulary) -> list[Example]:
        texts = [(only_inputs(pair), pair.targets) for pair in pairs]
        return [
            {
                "inputs": self._opening(inputs, vocabulary),
                "targets": targets if inputs else vocabulary.without_prefix(targets),
            }
            for inputs, targets in vocabulary.encode_joined(texts)
        ]

    def _opening(self, ids: list[int], vocabulary: Vocabulary) -> list[int]:
        """A prompt's ids with their special tokens.

        It is never empty, as the first token of the targets must follow something.
        """
        if vocabulary.ends_prompts:
            opening = vocabulary.frame(vocabulary.unframed(ids))
        else:
            opening = [*vocabulary.prefix, *vocabulary.without_prefix(ids)]
        if opening:
            return opening
        if vocabulary.token_ids.bos is not None:
            return [vocabulary.token_ids.bos]
        return [vocabulary.token_ids.eos or 0]


@gin.register
@dataclasses.dataclass(frozen=True)
class TextToText(Objective):
    """T5's objective, for `Data.objective`: an encoder reads `inputs`, a decoder writes `targets`.

    A pair is taken as it is. Plain text becomes a pair by span corruption: `the cat sat down` may
    give the inputs `the <extra_id_0> down` and the targets `<extra_id_0> cat sat`. A prediction is
    the decoder's text.

    Attributes:
        noise_density: The fraction of a plain text's tokens that are cut out.
        mean_span_length: The mean number of tokens in a span that is cut out.
    """

    answer: ClassVar[str] = "targets"
    symbols: ClassVar[Sequence[str]] = SENTINELS
    shortest_piece: ClassVar[int] = 2  # One token is needed to cut, and one to keep.

    noise_density: Annotated[float, Field(gt=0, lt=1)] = 0.15
    mean_span_length: Annotated[float, Field(ge=1)] = 3.0

    def longest_piece(self, vocabulary: Vocabulary, lengths: Lengths) -> int:
        corruption = SpanCorruption(self.noise_density, self.mean_span_length)
        end = _end(vocabulary)
        return corruption.longest_text(lengths["inputs"] - len(end), lengths["targets"] - len(end))

    def from_piece(
        self, ids: list[int], vocabulary: Vocabulary, rng: np.random.Generator
    ) -> Example:
        corruption = SpanCorruption(self.noise_density, self.mean_span_length)
        inputs, targets = corruption.corrupt(ids, _sentinel_ids(vocabulary), rng)
        end = _end(vocabulary)
        return {"inputs": inputs + end, "targets": targets + end}

    def from_pairs(self, pairs: Sequence[Pair], vocabulary: Vocabulary) -> list[Example]:
        all_inputs = vocabulary.encode([_unspace_sentinels(only_inputs(x)) for x in pairs])
        all_targets = vocabulary.encode([_unspace_sentinels(x.targets) for x in pairs])
        return [
            {
                "inputs": _ended(inputs, vocabulary) if vocabulary.suffix else inputs,
                "targets": _ended(targets, vocabulary),
            }
            for inputs, targets in zip(all_inputs, all_targets, strict=True)
        ]

    def prompt(self, pair: Pair, vocabulary: Vocabulary) -> Example:
        return self.to_score(pair._replace(targets=""), vocabulary) | {"targets": []}

    def render(
        self, text: str, prompt: Example, prediction: np.ndarray, vocabulary: Vocabulary
    ) -> str:
        return vocabulary.decode(_generated_ids(prediction, vocabulary), keep_special=True)


@gin.register
@dataclasses.dataclass(frozen=True)
class Classification(Objective):
    """A classifier's objective, for `Data.objective`: choose a label for one text or two.

    A pair becomes its tokenised `inputs`, and as `label` the index of its `targets` among `labels`.
    A prediction is a label. For example, `Classification(labels=["negative", "positive"])`.

    Attributes:
        labels: The classes, in order. If they are words, the data may give their numbers instead.
            With None, `targets` is a number to predict.
    """

    takes_text: ClassVar[bool] = False
    answer: ClassVar[str] = "label"

    labels: Sequence[str | int] | None

    def from_pairs(self, pairs: Sequence[Pair], vocabulary: Vocabulary) -> list[Example]:
        return [
            example | {"label": [self._label(str(pair.targets))]}
            for example, pair in zip(self._framed(pairs, vocabulary), pairs, strict=True)
        ]

    def prompt(self, pair: Pair, vocabulary: Vocabulary) -> Example:
        return self._framed([pair], vocabulary)[0] | {"label": []}

    def render(
        self, text: str, prompt: Example, prediction: np.ndarray, vocabulary: Vocabulary
    ) -> str | float:
        return str(self.labels[int(prediction)]) if self.labels else float(prediction)

    def _label(self, targets: str) -> int | float:
        if self.labels:
            names = [str(label) for label in self.labels]
            return names.index(label_name(targets, names))
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float(targets)):
                return number
        raise UserError(f"with LABELS = None a target is a number, and {targets[:40]!r} is not")

    def _framed(self, pairs: Sequence[Pair], vocabulary: Vocabulary) -> list[Example]:
        """Each pair's inputs as `[CLS] a [SEP]`, or its two as `[CLS] a [SEP] b [SEP]`."""
        firsts = map(vocabulary.unframed, vocabulary.encode([pair.inputs for pair in pairs]))
        if pairs[0].second_inputs is None:
            return [{"inputs": vocabulary.frame(ids)} for ids in firsts]
        texts = [pair.second_inputs or "" for pair in pairs]
        seconds = map(vocabulary.unframed, vocabulary.encode(texts))
        examples = []
        for first, second in zip(firsts, seconds, strict=True):
            ids = vocabulary.frame([*first, *vocabulary.separator, *second])
            start = len(vocabulary.prefix) + len(first) + len(vocabulary.separator[:1])
            examples.append({"inputs": ids, SECOND: [0] * start + [1] * (len(ids) - start)})
        return examples


def label_name(value: str, labels: Sequence[str | int]) -> str:
    """The label that `value` names. If the labels are words, it may be a label's index instead."""
    names = [str(label) for label in labels]
    if value not in names:
        value = value.strip()  # Spaces are text in a table, but make no new label.
    if value in names:
        return value
    if len(in_any_case := [name for name in names if name.casefold() == value.casefold()]) == 1:
        return in_any_case[0]
    labels_are_words = not any(name.isdecimal() for name in names)
    if labels_are_words and value.isdecimal() and int(value) < len(names):
        return names[int(value)]
    is_a_score = "." in value and value.replace(".", "", 1).lstrip("-").isdecimal()
    raise UserError(
        f"the label {value!r} is not one of LABELS = {names}; list them all"
        + (", or set LABELS = None to predict a number" if is_a_score else "")
    )


def only_inputs(pair: Pair) -> str:
    if pair.second_inputs is not None:
        raise UserError(
            "two columns in INPUTS_COLUMN are for a classifier. To make one prompt of them, set "
            "INPUTS_TEMPLATE, as in '{{ instruction }} {{ input }}'."
        )
    return pair.inputs


def _around_masks(text: str, vocabulary: Vocabulary) -> list[str]:
    """The parts of a text between its masks, which RoBERTa's users spell `<mask>`."""
    is_the_mask = vocabulary.id_of("<mask>") == vocabulary.token_ids.mask
    return (text.replace("<mask>", MASK) if is_the_mask else text).split(MASK)


def _ended(ids: list[int], vocabulary: Vocabulary) -> list[int]:
    """The ids with an end token after them, unless they have one."""
    return ids if ids and ids[-1] in vocabulary.token_ids.stops else ids + _end(vocabulary)


def _end(vocabulary: Vocabulary) -> list[int]:
    """The token that ends a text, or nothing if the vocabulary has none."""
    return list(vocabulary.token_ids.stops[:1])


def _generated_ids(prediction: np.ndarray, vocabulary: Vocabulary) -> list[int]:
    """The tokens that a decoder wrote before it stopped."""
    not_text = (NO_TOKEN, *chat.stop_ids(vocabulary))
    return [token for token in prediction.tolist() if token not in not_text]


def _unspace_sentinels(text: str) -> str:
    """Drops the space before each sentinel. In span corruption it belongs to the span."""
    return re.sub(r" (?=<extra_id_\d+>)", "", text)


@functools.lru_cache(maxsize=1)
def _sentinel_ids(vocabulary: Vocabulary) -> list[int]:
    ids = [token for token in map(vocabulary.id_of, SENTINELS) if token is not None]
    if len(ids) < len(SENTINELS):
        raise UserError(
            f"span corruption needs a vocabulary with the pieces {SENTINELS[0]} to {SENTINELS[-1]}"
        )
    return ids
