"""Tokenizers: the interface, SentencePiece models, and plain numbers."""

import abc
import dataclasses
import io
import itertools
import random
from collections.abc import Iterable, Sequence

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from meshtrain.language.errors import UserError
from meshtrain.language.features import TokenIds

MASK = "[MASK]"
SENTENCEPIECE_FILE = "sentencepiece.model"
_SAMPLED_LINES = 200_000
_LONGEST_SAMPLE = 1000
# Below this size, the 256 pieces that spell out an unseen character would crowd out the words.
_BYTE_FALLBACK_FROM = 2048


class Vocabulary(abc.ABC):
    """Turns text into ids and back."""

    token_ids: TokenIds
    # What the tokenizer puts around a whole text, such as [CLS] and [SEP].
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    ends_prompts = False  # Whether a prompt that is to be continued gets the suffix too.

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, with no prefix or suffix."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        """The text of `ids`, less any that the tokenizer does not know."""

    def id_of(self, piece: str) -> int | None:
        return None

    def files(self) -> dict[str, bytes]:
        """What to keep in the run's folder."""
        return {}

    def reserve_mask(self) -> None:
        """Adds an id for [MASK] after the last, if the tokenizer has none."""
        if (ids := self.token_ids).mask is None:
            self.token_ids = dataclasses.replace(ids, size=ids.size + 1, mask=ids.size)

    def frame(self, ids: Sequence[int]) -> list[int]:
        return [*self.prefix, *ids, *self.suffix]

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of `text` where it follows other text, and so does not start a word by itself."""
        anchor, joined, alone = self.encode(["0", "0" + text, text])
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else alone


class SentencePiece(Vocabulary):
    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        bos, eos = (
            i if i >= 0 else None for i in (self._processor.bos_id(), self._processor.eos_id())
        )
        self.token_ids = TokenIds(len(self._processor), bos, eos, self.id_of(MASK))
        self.prefix, self.suffix = [] if bos is None else [bos], [] if eos is None else [eos]

    @property
    def is_whole(self) -> bool:
        """Whether the model has its last part, which a file that was cut short lacks."""
        proto = sentencepiece_model_pb2.ModelProto.FromString(self.model)  # type: ignore[attr-defined]
        return bool(proto.HasField("normalizer_spec"))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._processor.encode(list(texts))

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        processor = self._processor
        known = [int(i) for i in ids if i < len(processor) and not processor.is_unused(int(i))]
        if not keep_special:
            return processor.decode(known)
        return "".join(processor.id_to_piece(known)).replace("▁", " ")

    def id_of(self, piece: str) -> int | None:
        # seqio spells its sentinels with a leading space.
        ids = self._processor.piece_to_id([piece, "▁" + piece])
        return next((i for i in ids if i != self._processor.unk_id()), None)

    def files(self) -> dict[str, bytes]:
        return {SENTENCEPIECE_FILE: self.model}


def trained_token_ids(size: int) -> TokenIds:
    """The ids that `train_sentencepiece` will give, known before any text is read."""
    return TokenIds(size, bos=3, eos=1, mask=4)


def train_sentencepiece(
    texts: Iterable[str], size: int, symbols: Sequence[str] = ()
) -> SentencePiece:
    """A unigram model of exactly `size` pieces, from an even sample of `texts`."""
    ids, model, roomy = trained_token_ids(size), io.BytesIO(), size >= _BYTE_FALLBACK_FROM
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_sample(texts)),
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
            byte_fallback=roomy,
            character_coverage=0.9995 if roomy else 1.0,
            num_threads=4,  # Fixed, as the result depends on it.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"cannot train a vocabulary of {size} pieces on this text; raise VOCAB_SIZE, or give a "
            f"tokenizer with VOCABULARY. SentencePiece says: {str(error).rpartition('] ')[2]}"
        ) from error
    # A small corpus gives fewer pieces, but the model's shape was settled before it was read.
    proto = sentencepiece_model_pb2.ModelProto.FromString(model.getvalue())  # type: ignore[attr-defined]
    for index in range(len(proto.pieces), size):
        proto.pieces.add(piece=f"<unused_{index}>", type=proto.SentencePiece.UNUSED)
    return SentencePiece(proto.SerializeToString())


def _sample(texts: Iterable[str]) -> list[str]:
    """A reservoir sample of lines. SentencePiece's own does not repeat from run to run."""
    lines = (
        line[start : start + _LONGEST_SAMPLE]
        for text in texts
        for line in text.split("\n")
        for start in range(0, len(line), _LONGEST_SAMPLE)
    )
    sample, rng = list(itertools.islice(lines, _SAMPLED_LINES)), random.Random(0)
    for seen, line in enumerate(lines, _SAMPLED_LINES + 1):
        if (slot := rng.randrange(seen)) < _SAMPLED_LINES:
            sample[slot] = line
    return sample


class Numerals(Vocabulary):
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
