"""A run's tokenizer, in the files that transformers reads."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from meshtrain.data.text.chat import stop_ids
from meshtrain.data.text.span_corruption import SENTINELS
from meshtrain.data.text.tokenizer_files import TOKENIZER_FILE, saved_files
from meshtrain.data.text.vocabulary import DEFAULT_TEMPLATE, MASK, SENTENCEPIECE_FILE, Vocabulary
from meshtrain.language.errors import UserError

_TOKENIZER_CONFIG = "tokenizer_config.json"
_GENERATION_CONFIG = "generation_config.json"
_NEVER_CHOSEN = -1e4  # A score so low that no text is ever cut into a piece that has it.


def tokenizer_files(vocabulary: Vocabulary, model_type: str) -> dict[str, bytes]:
    """The contents of the tokenizer's files, by name. A SentencePiece model is converted."""
    files = saved_files(vocabulary)
    if files.pop(SENTENCEPIECE_FILE, None):
        files |= _converted(vocabulary, model_type)
    if not files:
        return {}
    config = json.loads(files.get(_TOKENIZER_CONFIG, b"{}"))
    # transformers 4 does not know version 5's name for its general class. Both know this one.
    if config.get("tokenizer_class", "TokenizersBackend") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # By default version 4 adds token types, which `generate` refuses.
    types = ["token_type_ids"] if model_type == "bert" else []
    config.setdefault("model_input_names", ["input_ids", *types, "attention_mask"])
    if "chat_template" in config:  # transformers 4 may read this one first.
        templates = vocabulary.chat_templates
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        config["chat_template"] = listed if len(listed) > 1 else templates.get(DEFAULT_TEMPLATE)
    if (
        _GENERATION_CONFIG in files
    ):  # It may lack the token that training ended each text or turn with.
        generation = json.loads(files[_GENERATION_CONFIG])
        generation["eos_token_id"] = list(stop_ids(vocabulary)) or None
        files[_GENERATION_CONFIG] = json.dumps(generation, indent=2).encode()
    return files | {_TOKENIZER_CONFIG: json.dumps(config, indent=2).encode()}


def padding_id(files: Mapping[str, bytes]) -> int | None:
    """The id that the model's config or else its tokenizer pads with, if either says."""
    found = json.loads(files.get("config.json", b"{}")).get("pad_token_id")
    token = json.loads(files.get(_TOKENIZER_CONFIG, b"{}")).get("pad_token")
    if found is None and token:
        content = token["content"] if isinstance(token, dict) else token
        return tokenizers.Tokenizer.from_buffer(files[TOKENIZER_FILE]).token_to_id(content)
    return found


def _converted(vocabulary: Vocabulary, model_type: str) -> dict[str, bytes]:
    # The tokens around a text are those that the family's objective puts there.
    prefix = [] if model_type == "t5" else vocabulary.prefix
    suffix = vocabulary.suffix if model_type in ("t5", "bert", "roberta", "distilbert") else []
    tokenizer = _from_sentencepiece(vocabulary.files()[SENTENCEPIECE_FILE], prefix, suffix)

    ids = vocabulary.token_ids
    roles = {"bos_token": ids.bos, "eos_token": ids.eos, "mask_token": ids.mask, "pad_token": 0}
    config = {role: tokenizer.id_to_token(i) for role, i in roles.items() if i is not None}
    return {
        TOKENIZER_FILE: tokenizer.to_str().encode(),
        _TOKENIZER_CONFIG: json.dumps(config).encode(),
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
    one = [*before, "$A", *after]
    two = [*one, "$B:1", *(f"{piece}:1" for piece in after)]
    return processors.TemplateProcessing(one, two, list(ids.items()))
