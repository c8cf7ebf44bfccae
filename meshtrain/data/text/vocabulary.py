"""Tokenizers: the interface, SentencePiece models, and plain numbers."""

import abc
import dataclasses
import datetime
import functools
import io
import itertools
import logging
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from meshtrain.language.errors import UserError
from meshtrain.language.features import TokenIds

MASK = "[MASK]"
SENTENCEPIECE_FILE = "sentencepiece.model"
# Names of chat templates. As in transformers, a conversation with tools takes the second, if any.
DEFAULT_TEMPLATE, TOOL_TEMPLATE = "default", "tool_use"
_WORD_START = "▁"  # How SentencePiece spells a space.
_SAMPLED_LINES = 200_000  # What a vocabulary is trained on.
_LONGEST_SAMPLE = 1000  # In characters. A longer line counts as several.
# Below this size, the 256 pieces that spell out an unseen character would crowd out the words.
_BYTE_FALLBACK_FROM = 2048

logger = logging.getLogger(__name__)


class Located(NamedTuple):
    """A text's ids, and for each the start and the end of its characters in the text."""

    ids: list[int]
    spans: Sequence[tuple[int, int]]


class Vocabulary(abc.ABC):
    """Turns text into ids and back."""

    token_ids: TokenIds
    # What the tokenizer puts around a whole text, such as [CLS] and [SEP].
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    ends_prompts = False  # Whether a prompt that is to be continued gets the suffix too.
    chat_templates: Mapping[str, str] = {}  # In Jinja, by name.
    date = datetime.date.today()  # What they are told is today. A run sets its own.

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with no prefix or suffix."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """The text of `ids`, less any that the tokenizer does not know.

        Args:
            keep_special: Whether to spell out special tokens, such as the end of a text.
        """

    def locate(self, texts: Sequence[str]) -> list[Located]:
        """As `encode`, with the place of each token."""
        raise UserError("conversations need a tokenizer of text; give one with VOCABULARY")

    def encode_joined(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        """The ids of each pair's two texts end to end, cut where the second begins.

        A token that has characters of both belongs to the second.
        """
        halves = []
        located = self.locate([first + second for first, second in pairs])
        for (first, _), (ids, spans) in zip(pairs, located, strict=True):
            cut = next((i for i, (_, end) in enumerate(spans) if end > len(first)), len(ids))
            halves.append((ids[:cut], ids[cut:]))
        return halves

    @property
    def separator(self) -> Sequence[int]:
        """What goes between the two texts of a classifier's pair, such as [SEP]."""
        return self.suffix

    @property
    def unknown(self) -> int | None:
        """The id that stands for text which the vocabulary cannot spell, if there is one."""
        return None

    @property
    def special_tokens(self) -> Mapping[str, str]:
        """Their spellings, by the names that a chat template uses, such as `eos_token`."""
        ids = {"bos_token": self.token_ids.bos, "eos_token": self.token_ids.eos}
        return {
            name: self.decode([i], keep_special=True) for name, i in ids.items() if i is not None
        }

    def id_of(self, piece: str) -> int | None:
        """The id of one token, such as [MASK], or None if the vocabulary lacks it."""
        return None

    def files(self) -> dict[str, bytes]:
        """What to keep in the run's folder: each file's name and content."""
        return {}

    def reserve_mask(self, limit: int | None = None) -> None:
        """Adds an id for [MASK] after the last, if the tokenizer has none.

        If the model's `limit` of ids leaves no room, RoBERTa's `<mask>` serves instead.
        """
        ids = self.token_ids
        if ids.mask is not None:
            return
        if limit == ids.size and (mask := self.id_of("<mask>")) is not None:
            self.token_ids = dataclasses.replace(ids, mask=mask)
        else:
            self.token_ids = dataclasses.replace(ids, size=ids.size + 1, mask=ids.size)

    def unframed(self, ids: list[int]) -> list[int]:
        """A text's ids, less a start or an end token that it spells out and would get twice."""
        ids = self.without_prefix(ids)
        return ids[:-1] if ids and ids[-1] in (self.token_ids.eos, *self.suffix[-1:]) else ids

    def without_prefix(self, ids: list[int]) -> list[int]:
        return ids[len(self.prefix) :] if ids[: len(self.prefix)] == list(self.prefix) else ids

    def frame(self, ids: Sequence[int]) -> list[int]:
        """The ids of a whole text, with the prefix and the suffix around them."""
        return [*self.prefix, *ids, *self.suffix]

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of `text` where it follows other text, and so does not start a word by itself."""
        # It is encoded after a digit, whose ids are then dropped.
        digit, joined, alone = self.encode(["0", "0" + text, text])
        if joined[: len(digit)] == digit:
            return joined[len(digit) :]
        return alone  # The digit merged with the text.


class SentencePiece(Vocabulary):
    """A SentencePiece tokenizer, from the bytes of its model file."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        # SentencePiece gives -1 for a special token that the model lacks.
        bos = self._processor.bos_id() if self._processor.bos_id() >= 0 else None
        eos = self._processor.eos_id() if self._processor.eos_id() >= 0 else None
        self.token_ids = TokenIds(len(self._processor), bos, eos, self.id_of(MASK))
        self.prefix = [] if bos is None else [bos]
        self.suffix = [] if eos is None else [eos]
        marks = [self._processor.id_to_piece(token) for token in (*self.prefix, *self.suffix)]
        self._marks = re.compile("|".join(map(re.escape, marks)) or "(?!)")

    @property
    def is_whole(self) -> bool:
        """Whether the model has its last part, which a file that was cut short lacks."""
        return bool(_parse_model(self.model).HasField("normalizer_spec"))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if any(map(self._marks.search, texts)):
            return [located.ids for located in self.locate(texts)]
        return self._processor.encode(list(texts))

    def locate(self, texts: Sequence[str]) -> list[Located]:
        """A start or an end token that a text spells out is that token, as in transformers."""
        return [self._locate(text) for text in texts]

    def _locate(self, text: str) -> Located:
        ids: list[int] = []
        spans: list[tuple[int, int]] = []
        start = 0
        for mark in [*self._marks.finditer(text), None]:
            processor = self._within_a_text if start else self._processor
            run = processor.encode_as_offset_mapping(text[start : mark.start() if mark else None])
            ids += run["ids"]
            # The bytes of a character, all but the last, have no width.
            spans += [(start + a, start + max(b, a + 1)) for a, b in run["offsets"]]
            if mark:
                ids.append(self._processor.piece_to_id(mark[0]))
                spans.append(mark.span())
                start = mark.end()
        return Located(ids, spans)

    @functools.cached_property
    def _within_a_text(self) -> sentencepiece.SentencePieceProcessor:
        """The same model, which puts no space before what it is given."""
        proto = _parse_model(self.model)
        proto.normalizer_spec.add_dummy_prefix = False
        return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())

    @property
    def unknown(self) -> int | None:
        return self._processor.unk_id()

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        processor = self._processor
        known = [int(token) for token in ids if token < len(processor)]
        known = [token for token in known if not processor.is_unused(token)]
        if not keep_special:
            return processor.decode(known)
        # Plain decoding drops the start and the end token, and spells the unknown one as `⁇`.
        specials = {*self.prefix, *self.suffix, processor.unk_id()}
        text = ""
        for is_special, run in itertools.groupby(known, key=specials.__contains__):
            if is_special:
                text += "".join(processor.id_to_piece(list(run)))
            else:
                text += (self._within_a_text if text else processor).decode(list(run))
        return text

    def id_of(self, piece: str) -> int | None:
        # seqio spells its sentinels with a leading space.
        for spelling in (piece, _WORD_START + piece):
            token = self._processor.piece_to_id(spelling)
            if token != self._processor.unk_id():
                return token
        return None

    def files(self) -> dict[str, bytes]:
        return {SENTENCEPIECE_FILE: self.model}


def _parse_model(model: bytes) -> Any:
    """The protocol buffer in a SentencePiece model file."""
    return sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]


def trained_token_ids(size: int) -> TokenIds:
    """The ids that `train_sentencepiece` will give, known before any text is read."""
    return TokenIds(size, bos=3, eos=1, mask=4)


def train_sentencepiece(
    texts: Iterable[str], size: int, symbols: Sequence[str] = ()
) -> SentencePiece:
    """Trains a unigram model of exactly `size` pieces, on an even sample of `texts`.

    Args:
        symbols: Pieces that the model must have, beside [MASK] and the line break.
    """
    logger.info("Training a SentencePiece vocabulary of %d pieces.", size)
    ids = trained_token_ids(size)
    byte_fallback = size >= _BYTE_FALLBACK_FROM
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_sample_lines(texts)),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            pad_id=0,
            eos_id=ids.eos,
            unk_id=2,
            bos_id=ids.bos,
            user_defined_symbols=list(dict.fromkeys([MASK, "\n", *symbols])),
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            split_digits=True,
            byte_fallback=byte_fallback,
            character_coverage=0.9995 if byte_fallback else 1.0,
            num_threads=4,  # Fixed, as the result depends on it.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"cannot train a vocabulary of {size} pieces on this text; raise VOCAB_SIZE, or give a "
            f"tokenizer with VOCABULARY. SentencePiece says: {str(error).rpartition('] ')[2]}"
        ) from error
    # A small corpus gives fewer pieces, but the model's shape was settled before it was read.
    proto = _parse_model(model.getvalue())
    for index in range(len(proto.pieces), size):
        proto.pieces.add(piece=f"<unused_{index}>", type=proto.SentencePiece.UNUSED)
    return SentencePiece(proto.SerializeToString())


def _sample_lines(texts: Iterable[str]) -> list[str]:
    """A reservoir sample of lines. SentencePiece's own does not repeat from run to run."""
    lines = (
        line[start : start + _LONGEST_SAMPLE]
        for text in texts
        for line in text.split("\n")
        for start in range(0, len(line), _LONGEST_SAMPLE)
    )
    sample = list(itertools.islice(lines, _SAMPLED_LINES))
    rng = random.Random(0)
    for seen, line in enumerate(lines, _SAMPLED_LINES + 1):
        slot = rng.randrange(seen)
        if slot < _SAMPLED_LINES:
            sample[slot] = line
    return sample


class TokenisedApart(Vocabulary):
    """A vocabulary whose training data has a pair's texts tokenised each by itself."""

    def encode_joined(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        return [(first, second) for first, second in map(self.encode, pairs)]


class Numerals(TokenisedApart):
    """For data that has no text: ids written as numbers with spaces between."""

    def __init__(self, size: int) -> None:
        self.token_ids = trained_token_ids(size)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        for text in texts:
            if not all(word.isdecimal() for word in text.split()):
                raise UserError(
                    f"this run has no tokenizer, so it cannot read {text[:40]!r}; "
                    "give ids, as in '17 4 256'"
                )
        return [[int(word) for word in text.split()] for text in texts]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return " ".join(map(str, ids))
