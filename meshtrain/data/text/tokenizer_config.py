"""What transformers changes in a `tokenizer.json`, because `tokenizer_config.json` says so.

The changes are written into the file's content. So a run's copy, a store's fingerprint and an
export all have the tokenizer that is in use.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def as_configured(content: bytes, config: Mapping[str, Any]) -> bytes:
    """The content of the `tokenizer.json` that transformers 5 would use."""
    tokenizer = tokenizers.Tokenizer.from_buffer(content)
    has_changed = _rebuild_as_llamas(tokenizer, config)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for token in _listed_tokens(tokenizer, config):
        if token.content not in known:
            tokenizer.add_tokens([token])
            known.add(token.content)
            has_changed = True
    return tokenizer.to_str().encode() if has_changed else content


def _listed_tokens(
    tokenizer: tokenizers.Tokenizer, config: Mapping[str, Any]
) -> Iterator[tokenizers.AddedToken]:
    """The tokens that are never to be split, in the order in which they get any new ids."""
    by_id = config.get("added_tokens_decoder", {})
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    extra = extra.values() if isinstance(extra, dict) else extra
    named = [_token(x) for key, x in config.items() if key.endswith("_token") and _is_token(x)]
    yield from (_token(by_id[number]) for number in sorted(by_id, key=int))
    # A padding token that the vocabulary lacks has no row in the model, and no text needs it.
    yield from (token for token in named if tokenizer.token_to_id(token.content) is not None)
    yield from map(_token, filter(_is_token, extra))


def _is_token(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and "content" in value)


def _token(value: str | Mapping[str, Any]) -> tokenizers.AddedToken:
    fields = {"content": value} if isinstance(value, str) else value
    given: dict[str, Any] = {"special": True}
    given |= {name: fields[name] for name in _TOKEN_FIELDS if name in fields}
    return tokenizers.AddedToken(**given)


def _rebuild_as_llamas(tokenizer: tokenizers.Tokenizer, config: Mapping[str, Any]) -> bool:
    """Llama 2's file puts a space after each added token, and transformers' class does not."""
    is_llamas = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not is_llamas or tokenizer.pre_tokenizer or not tokenizer.normalizer:
        return False
    if tokenizer.normalizer.normalize_str("a b") != "▁a▁b":
        return False
    scheme = "always" if config.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme=scheme if config.get("add_prefix_space", True) else "never", split=False
    )
    return True
