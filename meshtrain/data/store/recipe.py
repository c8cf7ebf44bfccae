"""All that decides a store's content. A changed file, setting or tokenizer is another recipe."""

import dataclasses
import hashlib
import json
from typing import Any, Self

import pydantic

from meshtrain.data.text.tokenizer_files import TOKENIZER_FILE
from meshtrain.data.text.vocabulary import (
    DEFAULT_TEMPLATE,
    SENTENCEPIECE_FILE,
    TOOL_TEMPLATE,
    Vocabulary,
)

STORE_VERSION = 2


class Settings(pydantic.BaseModel):
    """A dataclass, by its name and the fields that are set. So a new field changes no recipe."""

    name: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, part: Any) -> Self:
        fields = dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()
        values = {
            x.name: getattr(part, x.name) for x in fields if getattr(part, x.name) != x.default
        }
        as_json = json.loads(json.dumps(values, default=repr))
        return cls(
            name=type(part).__name__, fields={k: x for k, x in as_json.items() if x is not None}
        )

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={x!r}' for name, x in self.fields.items())})"


class Recipe(pydantic.BaseModel):
    """What a store is made from.

    Attributes:
        files: A digest of their paths, sizes and times.
        reading: Their format.
        tokenizer: Its `fingerprint`.
        unknown: The id of its unknown token.
        stops: Its end tokens. A text that ends in one has ended.
        objective: It decides the ids of pairs and conversations. Those of plain text serve any.
        chat: What else decides a conversation's ids.
        date: The run's, if its chat template can write that.
    """

    version: int = STORE_VERSION
    files: str
    reading: Settings
    tokenizer: str
    vocabulary_size: int
    unknown: int | None
    stops: list[int] = []
    objective: Settings
    chat: dict[str, Any]
    date: str | None = None

    @classmethod
    def of(cls, files: str, reading: Any, objective: Any, tokenizer: Vocabulary) -> Self:
        templates = tokenizer.chat_templates
        writes_the_date = any("strftime_now" in source for source in templates.values())
        return cls(
            files=files,
            reading=Settings.of(reading),
            tokenizer=fingerprint(tokenizer),
            vocabulary_size=tokenizer.token_ids.size,
            unknown=tokenizer.unknown,
            stops=list(tokenizer.token_ids.stops),
            objective=Settings.of(objective),
            chat={
                "chat template": digest(templates.get(DEFAULT_TEMPLATE)),
                "template for tools": digest(templates.get(TOOL_TEMPLATE)),
                "special tokens": dict(tokenizer.special_tokens),
            },
            date=tokenizer.date.isoformat() if writes_the_date else None,
        )


def fingerprint(tokenizer: Vocabulary) -> str:
    """A hash of all that decides a text's ids. A model's config, which may lie beside, is not."""
    files = tokenizer.files()
    model = files.get(SENTENCEPIECE_FILE) or files.get(TOKENIZER_FILE, b"")
    special_ids = (
        tokenizer.prefix,
        tokenizer.suffix,
        tokenizer.token_ids.bos,
        tokenizer.token_ids.eos,
    )
    return digest([hashlib.sha256(model).hexdigest(), special_ids])


def digest(recipe: Any) -> str:
    """A short name for a JSON value."""
    return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:32]
