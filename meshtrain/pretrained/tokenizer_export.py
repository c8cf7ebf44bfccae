"""A run's tokenizer, in the files that transformers reads."""

import json
from collections.abc import Sequence

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from meshtrain.data.text.span_corruption import SENTINELS
from meshtrain.data.text.tokenizer_files import TOKENIZER_FILE
from meshtrain.data.text.vocabulary import MASK, SENTENCEPIECE_FILE, Vocabulary
from meshtrain.language.errors import UserError


def tokenizer_files(vocabulary: Vocabulary, model_type: str) -> dict[str, bytes]:
    files = dict(vocabulary.files())
    if TOKENIZER_FILE in files:
        return files
    if SENTENCEPIECE_FILE not in files:
        return {}
    # What goes around a text is what the family's objective puts there.
    prefix = [] if model_type == "t5" else vocabulary.prefix
    suffix = vocabulary.suffix if model_type in ("t5", "bert") else []
    tokenizer = _converted(files[SENTENCEPIECE_FILE], prefix, suffix)
    ids = vocabulary.token_ids
    roles = {"bos_token": ids.bos, "eos_token": ids.eos, "mask_token": ids.mask, "pad_token": 0}
    config = {role: tokenizer.id_to_token(i) for role, i in roles.items() if i is not None}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    return {
        TOKENIZER_FILE: tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
    }


def _converted(model: bytes, prefix: Sequence[int], suffix: Sequence[int]) -> tokenizers.Tokenizer:
    proto = sentencepiece_model_pb2.ModelProto.FromString(model)  # type: ignore[attr-defined]
    trainer, normalizer, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    if trainer.model_type != trainer.UNIGRAM:
        raise UserError(
            "only a unigram SentencePiece model can be exported; give VOCABULARY a tokenizer.json"
        )
    # The pieces that no text should ever be cut into get a score that never wins.
    texts = (kinds.NORMAL, kinds.USER_DEFINED)
    scored = [(p.piece, p.score if p.type in texts else -1e4) for p in proto.pieces]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    )
    steps: list[normalizers.Normalizer] = (
        [normalizers.Precompiled(normalizer.precompiled_charsmap)]
        if normalizer.precompiled_charsmap
        else []
    )
    if normalizer.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" +"), " ")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    marks = [
        p.piece for p in proto.pieces if p.type == kinds.CONTROL or p.piece in (MASK, *SENTINELS)
    ]
    tokenizer.add_special_tokens([tokenizers.AddedToken(mark, lstrip=True) for mark in marks])
    around = {proto.pieces[i].piece: i for i in (*prefix, *suffix)}
    template = [
        *(proto.pieces[i].piece for i in prefix),
        "$A",
        *(proto.pieces[i].piece for i in suffix),
    ]
    tokenizer.post_processor = processors.TemplateProcessing(template, None, list(around.items()))
    return tokenizer
