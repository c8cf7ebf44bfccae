"""Tokenizers in Hugging Face's `tokenizer.json` form, and the loading of any saved vocabulary."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import sentencepiece
import tokenizers
from etils import epath

from meshtrain.data.text.tokenizer_config import as_configured
from meshtrain.data.text.vocabulary import (
    DEFAULT_TEMPLATE,
    MASK,
    SENTENCEPIECE_FILE,
    Located,
    SentencePiece,
    Vocabulary,
)
from meshtrain.language.errors import UserError
from meshtrain.language.features import TokenIds

TOKENIZER_FILE = "tokenizer.json"
WORDPIECE_FILE = "vocab.txt"  # All that an older BERT has.
# Files beside a tokenizer that name the tokens which start and end a text. Later ones win.
_TOKENIZER_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")
_MODEL_CONFIGS = ("config.json", "generation_config.json")
SIDE_FILES = (*_TOKENIZER_CONFIGS, *_MODEL_CONFIGS)
CHAT_TEMPLATE_FILE = "chat_template.jinja"
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
FILES_BESIDE_A_TOKENIZER = (*SIDE_FILES, CHAT_TEMPLATE_FILE)


class JsonTokenizer(Vocabulary):
    """A Hugging Face tokenizer.

    Args:
        files: The content of `tokenizer.json` and of the files beside it, by name.

    Attributes:
        configured_stops: The ids that the model's config ends a generation with.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = dict(files)
        self._tokenizer = tokenizers.Tokenizer.from_buffer(files[TOKENIZER_FILE])
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.prefix, self._separator, self.suffix = self._tokens_around_texts()
        self._tokenizer.post_processor = None  # It would trim the spaces off each token's span.

        self._config = _merged(files, _TOKENIZER_CONFIGS)
        bos = self._configured_ids("bos", self.prefix)[:1]
        self.configured_stops = self._configured_ids("eos", self.suffix)
        # The tokenizer's own end token is the one that its chat template ends a turn with.
        stops = list(dict.fromkeys([*self._named_id("eos"), *self.configured_stops]))
        self.token_ids = TokenIds(
            self._tokenizer.get_vocab_size(),
            bos=bos[0] if bos else None,
            eos=stops[0] if stops else None,
            mask=self.id_of(MASK),
            other_stops=tuple(stops[1:]),
        )
        self.chat_templates = _chat_templates(files, self._config.get("chat_template"))

    @property
    def separator(self) -> Sequence[int]:
        return self._separator

    @functools.cached_property
    def unknown(self) -> int | None:
        model = self._tokenizer.model
        if isinstance(model, tokenizers.models.Unigram):  # It has no attribute for this.
            return json.loads(self._files[TOKENIZER_FILE])["model"]["unk_id"]
        return self.id_of(model.unk_token) if model.unk_token else None

    @property
    def special_tokens(self) -> Mapping[str, str]:
        return {**super().special_tokens, **self._named_tokens()}

    def locate(self, texts: Sequence[str]) -> list[Located]:
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=False)
        return [Located(encoding.ids, encoding.offsets) for encoding in encodings]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        plain_ids = [int(token) for token in ids]
        return self._tokenizer.decode(plain_ids, skip_special_tokens=not keep_special)

    def id_of(self, piece: str) -> int | None:
        return self._tokenizer.token_to_id(piece)

    def files(self) -> dict[str, bytes]:
        return self._files

    def _tokens_around_texts(self) -> tuple[list[int], list[int], list[int]]:
        """The ids that the tokenizer adds before a text, between two, and after one."""
        one, two = self._tokenizer.encode("a"), self._tokenizer.encode("a", "a")
        # An added token belongs to no sequence.
        of_text = [index for index, owner in enumerate(one.sequence_ids) if owner is not None]
        start, end = of_text[0], of_text[-1] + 1
        return one.ids[:start], two.ids[end : two.sequence_ids.index(1)], one.ids[end:]

    def _named_tokens(self) -> dict[str, str]:
        named = {key: token for key, token in self._config.items() if key.endswith("_token")}
        named = {key: x["content"] if isinstance(x, dict) else x for key, x in named.items()}
        return {key: token for key, token in named.items() if isinstance(token, str)}

    def _named_id(self, role: str) -> list[int]:
        """The id that the tokenizer's own config gives the role `bos` or `eos`, if any."""
        token = self._named_tokens().get(f"{role}_token")
        found = self.id_of(token) if token else None
        return [] if found is None else [found]

    def _configured_ids(self, role: str, added: Sequence[int]) -> list[int]:
        """The model's ids for a role, or else the tokenizer's, or else the last that it adds."""
        found = _merged(self._files, _MODEL_CONFIGS).get(f"{role}_token_id")
        if found is None:
            return self._named_id(role) or list(added[-1:])
        return found if isinstance(found, list) else [found]


def _merged(files: Mapping[str, bytes], names: Sequence[str]) -> dict[str, Any]:
    """The settings that have a value in some of the side files."""
    configs = [json.loads(files.get(name, b"{}")) for name in names]
    return {key: x for config in configs for key, x in config.items() if x not in (None, [], "")}


def template_file(name: str) -> str:
    """Where transformers keeps the chat template of this name."""
    is_default = name == DEFAULT_TEMPLATE
    return CHAT_TEMPLATE_FILE if is_default else f"{NAMED_TEMPLATES_FOLDER}/{name}.jinja"


def _chat_templates(files: Mapping[str, bytes], in_config: Any = None) -> dict[str, str]:
    """The templates by name. Their own files win over the config's text, or its list."""
    if not isinstance(in_config, list):
        in_config = [{"name": DEFAULT_TEMPLATE, "template": in_config}] if in_config else []
    templates = {entry["name"]: entry["template"] for entry in in_config}
    for file, content in files.items():
        name = DEFAULT_TEMPLATE if file == CHAT_TEMPLATE_FILE else epath.Path(file).stem
        if file == template_file(name) and content:
            templates[name] = content.decode("utf-8-sig").replace("\r\n", "\n")
    # A name becomes a file's, so it must not lead out of the folder.
    return {name: text for name, text in templates.items() if re.fullmatch(r"[\w.-]+", name)}


def saved_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """What a folder keeps of a vocabulary: its own files, and the chat templates in use."""
    files, templates = vocabulary.files(), vocabulary.chat_templates
    return files and files | {template_file(x): text.encode() for x, text in templates.items()}


def vocabulary_files_in(folder: epath.Path) -> list[str]:
    """The names of the files that a vocabulary has there."""
    names = [SENTENCEPIECE_FILE, TOKENIZER_FILE, *FILES_BESIDE_A_TOKENIZER]
    if (named := folder / NAMED_TEMPLATES_FOLDER).is_dir():
        names += sorted(template_file(x.stem) for x in named.iterdir() if x.suffix == ".jinja")
    return [name for name in names if (folder / name).exists()]


def _side_files(folder: epath.Path) -> dict[str, bytes]:
    names = set(vocabulary_files_in(folder)) - {SENTENCEPIECE_FILE, TOKENIZER_FILE}
    return {name: (folder / name).read_bytes() for name in sorted(names)}


def pieces_of(vocabulary: Vocabulary) -> list[str]:
    """Each id's token, as the vocabulary's files spell it; or nothing if it has no files."""
    files = vocabulary.files()
    if SENTENCEPIECE_FILE in files:
        processor = sentencepiece.SentencePieceProcessor(model_proto=files[SENTENCEPIECE_FILE])
        return list(processor.id_to_piece(list(range(len(processor)))))
    if TOKENIZER_FILE in files:
        tokenizer = tokenizers.Tokenizer.from_buffer(files[TOKENIZER_FILE])
        return [tokenizer.id_to_token(index) or "" for index in range(tokenizer.get_vocab_size())]
    return []


def load_vocabulary(
    path: epath.Path, is_a_copy: bool = False, base: epath.Path | None = None
) -> Vocabulary:
    """Reads a `tokenizer.json`, a SentencePiece model, or a folder that holds either.

    Args:
        is_a_copy: Whether a run or a store saved it. Its `tokenizer.json` is then final.
        base: A folder with the files that are not beside it, such as an adapter's base model.
    """
    if path.is_dir():
        names = (SENTENCEPIECE_FILE, TOKENIZER_FILE, WORDPIECE_FILE)
        found = [path / name for name in names if (path / name).exists()]
        if not found:
            raise UserError(
                f"{path} has no {TOKENIZER_FILE}. Save a tokenizer there with transformers' "
                "save_pretrained, or name one with VOCABULARY."
            )
        path = found[0]
    try:
        files = _side_files(path.parent)
        if base:
            # The base's template files would win over a template in this folder's config.
            has_own = "chat_template" in _merged(files, _TOKENIZER_CONFIGS)
            theirs = _side_files(base).items()
            files = {k: x for k, x in theirs if not (has_own and k.endswith(".jinja"))} | files
        if path.suffix != ".json" and path.name != WORDPIECE_FILE:
            vocabulary = SentencePiece(path.read_bytes())
            vocabulary.chat_templates = _chat_templates(files)
            return vocabulary
        content = path.read_bytes() if path.suffix == ".json" else _from_wordpieces(path, files)
        if not is_a_copy:
            content = as_configured(content, _merged(files, _TOKENIZER_CONFIGS))
        return JsonTokenizer(files | {TOKENIZER_FILE: content})
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"cannot read {path} as a tokenizer: {error}") from error


def _from_wordpieces(path: epath.Path, beside: Mapping[str, bytes]) -> bytes:
    """The `tokenizer.json` that transformers makes of BERT's list of tokens."""
    config = json.loads(beside.get("tokenizer_config.json", b"{}"))
    tokens = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    if not {"[CLS]", "[SEP]"} <= set(tokens):
        raise ValueError("it lacks BERT's [CLS] and [SEP]")
    tokenizer = tokenizers.BertWordPieceTokenizer(
        {token: index for index, token in enumerate(tokens)},
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
    )
    return tokenizer.to_str().encode()
