"""A run's tokenizer, in the files that transformers reads."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from meshtrain.data.text.span_corruption import SENTINELS
from meshtrain.data.text.tokenizer_files import TOKENIZER_FILE
from meshtrain.data.text.vocabulary import MASK, SENTENCEPIECE_FILE, Vocabulary
from meshtrain.language.errors import UserError

_NEVER_CHOSEN = -1e4  # A score so low that no text is ever cut into a piece that has it.


def tokenizer_files(vocabulary: Vocabulary, model_type: str) -> dict[str, bytes]:
    """The contents of the tokenizer's files, by name. A SentencePiece model is converted."""
    files = dict(vocabulary.files())
    if TOKENIZER_FILE in files:
        return files
    if SENTENCEPIECE_FILE not in files:
        return {}

    # The tokens around a text are those that the family's objective puts there.
    prefix = [] if model_type == "t5" else vocabulary.prefix
    suffix = vocabulary.suffix if model_type in ("t5", "bert") else []
    tokenizer = _from_sentencepiece(files[SENTENCEPIECE_FILE], prefix, suffix)

    ids = vocabulary.token_ids
    roles = {"bos_token": ids.bos, "eos_token": ids.eos, "mask_token": ids.mask, "pad_token": 0}
    config = {role: tokenizer.id_to_token(i) for role, i in roles.items() if i is not None}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {
        TOKENIZER_FILE: tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
    }


def _from_sentencepiece(
    model: bytes, prefix: Sequence[int], suffix: Sequence[int]
) -> tokenizers.Tokenizer:
    """A tokenizer that cuts text as the model does, and puts `prefix` and `suffix` around it."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
    tokenizer = tokenizers.Tokenizer(_unigram_model(proto))
    tokenizer.normalizer = _normalizer(proto.normalizer_spec)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),  # The space that `Metaspace` puts first.
        ]
    )
    special_tokens = [
        tokenizers.AddedToken(entry.piece, lstrip=True)
        for entry in proto.pieces
        if entry.type == proto.SentencePiece.CONTROL or entry.piece in (MASK, *SENTINELS)
    ]
    tokenizer.add_special_tokens(special_tokens)
    pieces = [entry.piece for entry in proto.pieces]
    tokenizer.post_processor = _surrounding(pieces, prefix, suffix)
    return tokenizer


def _unigram_model(proto: Any) -> tokenizers.models.Unigram:
    trainer = proto.trainer_spec
    if trainer.model_type != trainer.UNIGRAM:
        raise UserError(
            "only a unigram SentencePiece model can be exported; give VOCABULARY a tokenizer.json"
        )
    text_types = (proto.SentencePiece.NORMAL, proto.SentencePiece.USER_DEFINED)
    scored_pieces = [
        (entry.piece, entry.score if entry.type in text_types else _NEVER_CHOSEN)
        for entry in proto.pieces
    ]
    return tokenizers.models.Unigram(scored_pieces, trainer.unk_id, trainer.byte_fallback)


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Strip())
        steps.append(normalizers.Replace(tokenizers.Regex(" +"), " "))
    return normalizers.Sequence(steps)


def _surrounding(
    pieces: Sequence[str], prefix: Sequence[int], suffix: Sequence[int]
) -> processors.TemplateProcessing:
    """The step that puts the ids of `prefix` before a text, and those of `suffix` after it."""
    before = [pieces[i] for i in prefix]
    after = [pieces[i] for i in suffix]
    ids = {pieces[i]: i for i in (*prefix, *suffix)}
    return processors.TemplateProcessing([*before, "$A", *after], None, list(ids.items()))
