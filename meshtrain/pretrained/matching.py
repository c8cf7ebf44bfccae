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
from meshtrain.pretrained.one_form import in_one_form
from meshtrain.pretrained.reading import PublicCheckpoint

# A model's two parts are checked field by field, and every family writes a classifier's labels.
_CHECKED_ELSEWHERE = ("transformer", "embedding", "labels")
_COMPUTING_METHODS = (
    *("__call__", "feed_forward", "normalize", "dense"),  # Of a Transformer.
    *("teacher_forced", "embed", "encode", "decode", "head", "logits"),  # Of a model.
)


class _Option(NamedTuple):
    """A field of the model or of one of its parts."""

    name: str
    value: Any
    default: Any  # `dataclasses.MISSING` if it has none.


def kind_of(model: type) -> str:
    """The name of the shipped class that a model is or derives from, as families spell it."""
    return _shipped_base(model).__name__


def _shipped_base(cls: type) -> type:
    return next((x for x in cls.__mro__ if x.__module__.startswith("meshtrain.")), object)


def matching_family(
    model: Model, vocab_size: int, preferred: str | None = None
) -> tuple[Family, Config]:
    """The first family that matches, and its config. Refuses with the nearest if none does.

    Args:
        preferred: The `model_type` to try first.
    """
    families = [f for f in FAMILIES.values() if kind_of(type(model)) in f.architectures]
    families.sort(key=lambda family: family.model_type != preferred)
    if not families or not isinstance(model, TextModel) or type(model.embedding) is not Embedding:
        raise UserError(
            "export writes a shipped Transformer model with the plain Embedding head, "
            "and transformers has no class for this one"
        )
    for part in model, model.transformer:
        _check_overrides_no_method(part)
    options = [*_options(model.transformer), *_options(model.embedding)]
    options += [option for option in _options(model) if option.name not in _CHECKED_ELSEWHERE]
    settings = {option.name: option.value for option in options}
    settings = in_one_form(settings | _resolved_settings(model, vocab_size))

    refusals = []
    for family in families:
        config = family.config(settings)
        needs = list(_unmet_needs(family, config, settings, options))
        if not needs:
            return family, config
        refusals.append((len(needs), f"{family.model_type} needs {'; '.join(needs)}"))
    _, nearest = min(refusals, key=lambda refusal: refusal[0])
    raise UserError(f"transformers has no class for this model. The nearest is {nearest}.")


def describes(config: Config, checkpoint: PublicCheckpoint) -> bool:
    """Whether a config that the checkpoint's family wrote is of the checkpoint's own model."""
    ours = checkpoint.family.settings({**config, "has_output_table": True})
    return in_one_form(ours) == in_one_form(checkpoint.settings)


def _unmet_needs(
    family: Family, config: Config, settings: Settings, options: list[_Option]
) -> Iterator[str]:
    """What would have to change for `config` to describe the model."""
    try:
        read_back = family.settings({**config, "has_output_table": not settings["tied"]})
    except UserError as error:
        yield from [str(error)] * len(options)  # So that it is never the nearest.
        return
    for name, value in in_one_form(read_back).items():
        if settings.get(name, value) != value:  # A head that the model lacks may have settings.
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


def _check_overrides_no_method(part: object) -> None:
    """Refuses a user's subclass that computes something else, which no field would show."""
    classes, shipped = type(part).__mro__, _shipped_base(type(part))
    for name in _COMPUTING_METHODS:
        if hasattr(shipped, name) and any(
            name in vars(x) for x in classes[: classes.index(shipped)]
        ):
            raise UserError(
                f"transformers has no class for this model: {type(part).__name__} overrides {name}"
            )


def _as_tuple(value: Any) -> Any:
    """Makes a list from gin equal to the tuple that a default has to be."""
    return tuple(value) if isinstance(value, list) else value
