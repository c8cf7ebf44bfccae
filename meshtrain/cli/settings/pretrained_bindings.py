"""Turns a public checkpoint's config into bindings, so that the run's own config is complete."""

import dataclasses
from typing import Any

from meshtrain.cli.settings.bindings import Binding, Key, Reference, leaves, origin_of
from meshtrain.cli.settings.gin_reader import GinReader
from meshtrain.cli.settings.registry import configurable, is_ours, our_selector
from meshtrain.cli.settings.subclasses import bound_model
from meshtrain.language.errors import UserError, refuse
from meshtrain.models import Attention, Rotary
from meshtrain.pretrained.matching import kind_of
from meshtrain.pretrained.reading import PublicCheckpoint

_CONFIG_OF_MODEL = {
    "MaskedLM": "configs/bert.gin",
    "Classifier": "configs/bert_classifier.gin",
    "EncoderDecoder": "configs/t5.gin",
    "LanguageModel": "configs/lm.gin",
}
_LORA_LEARNING_RATE = 2e-4
_MAY_GROW = ("num_layers", "num_decoder_layers", "vocab_size")  # With NEW_VARIABLES.
# `rotary` and `attention` may be of the same classes as these.
_SCOPE_OF_PART = {("local_rotary", Rotary): "local", ("mixers", Attention): "global"}


def config_for(checkpoint: PublicCheckpoint) -> str:
    """The shipped config whose model has the checkpoint's head."""
    model = "Classifier" if checkpoint.labels else next(iter(checkpoint.family.architectures))
    return _CONFIG_OF_MODEL[model]


def bind_pretrained(reader: GinReader, name: str) -> None:
    """Binds the checkpoint's sizes over the shipped ones. A user's that differ are refused."""
    checkpoint = PublicCheckpoint(name)
    model = _checked_model(reader, checkpoint)
    ignored = reader.bindings.get(Key("IGNORED_CONFIG_FIELDS"))
    checkpoint.check_is_understood(ignored.value if ignored else ())
    selectors = [*map(our_selector, ("Transformer", "Embedding", "Data")), model.selector]
    faults: list[str] = []
    for field, value in checkpoint.settings.items():
        # A family also has settings for the heads that this model lacks.
        if selector := next((x for x in selectors if field in _fields_of(x)), None):
            faults += _bind(reader, Key(field, selector), value, name)
    refuse(faults)

    defaults = dict(checkpoint.family.fine_tuning)
    if labels := checkpoint.labels:
        defaults["LABELS"] = labels if len(labels) > 1 else None  # One output is a score.
    if (rank := reader.bindings.get(Key("LORA_RANK"))) and rank.value:
        defaults["LEARNING_RATE"] = max(defaults["LEARNING_RATE"], _LORA_LEARNING_RATE)
    for macro, value in defaults.items():
        if Key(macro) in reader.bindings:
            _bind_default(reader, Key(macro), value, name)


def _bind(reader: GinReader, parameter: Key, value: Any, name: str) -> list[str]:
    """Binds one of the checkpoint's settings, and returns any faults in the user's."""
    key = origin_of(reader.bindings, parameter)
    bound = reader.bindings.get(key)
    if bound is None and value == _fields_of(parameter.selector)[parameter.name].default:
        return []
    if any(map(dataclasses.is_dataclass, leaves(value))):
        return _bind_parts(reader, key, value, name)
    if bound and _contradicts(bound, value):
        has_grown = parameter.name in _MAY_GROW and bound.value > value
        return [] if has_grown else [_fault(key, bound, value, name)]
    reader.bind(key, Binding(value, name, from_user=False))
    return []


def _bind_parts(reader: GinReader, key: Key, value: Any, name: str) -> list[str]:
    """Binds an object such as `Experts`, or a list with some, as references and their fields."""
    bound, parts = reader.bindings.get(key), list(leaves(value))
    given = list(leaves(bound.value)) if bound else []
    given = given if len(given) == len(parts) else [None] * len(parts)
    references = [x and _reference(key, x, own) for x, own in zip(parts, given, strict=True)]
    wanted = references if isinstance(value, list | tuple) else references[0]
    if bound and _contradicts(bound, wanted):
        return [_fault(key, bound, value, name)]
    reader.bind(key, Binding(wanted, name, from_user=False))
    distinct = {reference: part for reference, part in zip(references, parts, strict=True) if part}
    return [x for pair in distinct.items() for x in _bind_fields(reader, *pair, name)]


def _reference(key: Key, part: Any, given: Any) -> Reference:
    """What is bound already stays, if it is the part's class or a user's subclass of that."""
    selector = our_selector(type(part).__name__)
    if isinstance(given, Reference):
        bases = getattr(configurable(given.selector), "__mro__", ())
        if given.selector == selector or (type(part) in bases and not is_ours(given.selector)):
            return given
    scopes = (
        x for (f, cls), x in _SCOPE_OF_PART.items() if f == key.name and isinstance(part, cls)
    )
    return Reference(next(scopes, ""), selector, called=True)


def _bind_fields(reader: GinReader, reference: Reference, part: Any, name: str) -> list[str]:
    faults, selector = [], reference.selector
    for field in dataclasses.fields(part):
        parameter, value = Key(field.name, selector, reference.scope), getattr(part, field.name)
        if reference.scope and Key(field.name, selector) in reader.bindings:
            # The binding outside the scope is another part's, and would apply here too.
            reader.bindings.setdefault(parameter, Binding(value, name, from_user=False))
        if field.compare:
            faults += _bind(reader, parameter, value, name)
        else:
            _bind_default(reader, origin_of(reader.bindings, parameter), value, name)
    return faults


def _bind_default(reader: GinReader, key: Key, value: Any, name: str) -> None:
    """Binds what is only a better default, so that a user's own value stays."""
    bound = reader.bindings.get(key)
    if not (bound and bound.from_user):
        reader.bind(key, Binding(value, name, from_user=False))


def _fault(key: Key, bound: Binding, value: Any, name: str) -> str:
    return f"{bound.where}: {key} = {bound.value!r}, but {name} has {value!r}; leave it unset"


def _checked_model(reader: GinReader, checkpoint: PublicCheckpoint) -> Reference:
    """What `MODEL` is bound to. It must have a Transformer, and no head that the family lacks."""
    family, model = checkpoint.family, bound_model(reader)
    if model and {"transformer", "embedding"} <= _fields_of(model.selector).keys():
        kind = kind_of(configurable(model.selector))
        if kind in family.architectures or kind not in _CONFIG_OF_MODEL:
            return model
    configs = " or ".join(_CONFIG_OF_MODEL[name] for name in family.architectures)
    raise UserError(
        f"{checkpoint.name} is a {family.model_type} model; use it with --gin_file={configs}. "
        "A model of your own needs the fields `transformer` and `embedding`, which take its sizes."
    )


def _contradicts(binding: Binding, value: Any) -> bool:
    """Whether a user has set something other than `value`. None counts as unset."""
    readings = (binding.value, *binding.alternatives)
    return binding.from_user and binding.value is not None and value not in readings


def _fields_of(selector: str) -> dict[str, dataclasses.Field[Any]]:
    target = configurable(selector)
    return (
        {x.name: x for x in dataclasses.fields(target)} if dataclasses.is_dataclass(target) else {}
    )
