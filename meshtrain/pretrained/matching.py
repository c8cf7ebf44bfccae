"""Finds the family that a model can be exported as, with nothing lost.

Each family writes a config from the model's settings, and then reads that config back. It matches
if it accounts for every field of the Transformer, the embedding and the model, in one of 3 ways:

- The field reads back with the value that it was written from.
- The family lists the field as without effect.
- The field is at its default.

So a new option is refused until a family learns to write it. Fields made with `adjustable()`, such
as dropout rates, are no part of what the weights mean, and are not looked at.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshtrain.language.errors import UserError
from meshtrain.models import Embedding, Model
from meshtrain.models.text.text_model import TextModel
from meshtrain.pretrained.families import FAMILIES
from meshtrain.pretrained.family import Config, Family, Settings

# A model's two parts are checked field by field, and every family writes a classifier's labels.
_CHECKED_ELSEWHERE = ("transformer", "embedding", "labels")


class _Option(NamedTuple):
    """A field of the model or of one of its parts."""

    name: str
    value: Any
    default: Any  # `dataclasses.MISSING` if it has none.


def matching_family(model: Model, vocab_size: int) -> tuple[Family, Config]:
    """The first family that matches, and its config. Refuses with the nearest if none does."""
    families = [f for f in FAMILIES.values() if type(model).__name__ in f.architectures]
    if not families or not isinstance(model, TextModel) or type(model.embedding) is not Embedding:
        raise UserError(
            "export writes a shipped Transformer model with the plain Embedding head, "
            "and transformers has no class for this one"
        )
    options = [*_options(model.transformer), *_options(model.embedding)]
    options += [option for option in _options(model) if option.name not in _CHECKED_ELSEWHERE]
    settings = {option.name: option.value for option in options}
    settings |= _resolved_settings(model, vocab_size)

    refusals = []
    for family in families:
        config = family.config(settings)
        needs = list(_unmet_needs(family, config, settings, options))
        if not needs:
            return family, config
        refusals.append((len(needs), f"{family.model_type} needs {'; '.join(needs)}"))
    _, nearest = min(refusals)
    raise UserError(f"transformers has no class for this model. The nearest is {nearest}.")


def _unmet_needs(
    family: Family, config: Config, settings: Settings, options: list[_Option]
) -> Iterator[str]:
    """What would have to change for `config` to describe the model."""
    read_back = family.settings({**config, "has_output_table": not settings["tied"]})
    for name, value in read_back.items():
        if settings[name] != value:
            yield f"{name} = {value!r}, not {settings[name]!r}"
    for name, value, default in options:
        if name in read_back or name in family.without_effect:
            continue
        if default is dataclasses.MISSING:
            yield f"a model with no {name}"
        elif _as_tuple(value) != _as_tuple(default):
            yield f"{name} = {default!r}, not {value!r}"


def _options(part: Any) -> Iterator[_Option]:
    """The fields of a dataclass that are not `adjustable()`."""
    for field in dataclasses.fields(part):
        if field.compare:
            yield _Option(field.name, getattr(part, field.name), _default(type(part), field.name))


def _default(cls: type, name: str) -> Any:
    """A field's default in the class that introduced it, since a subclass may give it another."""
    bases = [base for base in reversed(cls.__mro__) if dataclasses.is_dataclass(base)]
    field = next(f for base in bases for f in dataclasses.fields(base) if f.name == name)
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return field.default


def _resolved_settings(model: TextModel, vocab_size: int) -> Settings:
    """The settings that a field may leave open, in the form in which a family reads them back."""
    transformer = model.transformer
    return {
        "vocab_size": vocab_size,
        "d_kv": transformer.head_dim.size,
        "num_kv_heads": transformer.kv_heads.size,
        "attention_windows": list(transformer.attention_windows),
        "num_decoder_layers": getattr(model, "decoder", transformer).num_layers,
    }


def _as_tuple(value: Any) -> Any:
    """Makes a list from gin equal to the tuple that a default has to be."""
    return tuple(value) if isinstance(value, list) else value
