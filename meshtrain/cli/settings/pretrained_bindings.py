"""Turns a public checkpoint's config into bindings, so that the run's own config is complete."""

import dataclasses

from meshtrain.cli.settings.bindings import (
    Binding,
    Key,
    Macro,
    Reference,
    configurable,
    full_selector,
)
from meshtrain.cli.settings.gin_reader import GinReader
from meshtrain.language.errors import UserError, refuse
from meshtrain.pretrained.reading import PublicCheckpoint

_CONFIG_OF = {
    "MaskedLM": "configs/bert.gin",
    "Classifier": "configs/bert_classifier.gin",
    "EncoderDecoder": "configs/t5.gin",
    "LanguageModel": "configs/lm.gin",
}


def bind_pretrained(reader: GinReader, name: str) -> None:
    """The checkpoint's sizes replace the shipped ones. A user's that differ are refused."""
    checkpoint = PublicCheckpoint(name)
    family, settings = checkpoint.family, checkpoint.settings
    model = reader.bindings[_source(reader, Key("model", _ours("Experiment")))].value
    if not isinstance(model, Reference) or model.selector not in map(_ours, family.architectures):
        configs = " or ".join(_CONFIG_OF[kind] for kind in family.architectures)
        raise UserError(f"{name} is a {family.model_type} model; use it with --gin_file={configs}")

    owners = [_ours("Transformer"), _ours("Embedding"), _ours("Data"), model.selector]
    faults = []
    for field, value in settings.items():
        owner = next(
            o for o in owners if field in (f.name for f in dataclasses.fields(configurable(o)))
        )
        key = _source(reader, Key(field, owner))
        given = reader.bindings.get(key)
        if (
            given
            and given.from_user
            and value not in (given.value, *given.alternatives)
            and given.value is not None
        ):
            faults.append(
                f"{given.where}: {key} = {given.value!r}, but {name} has {value!r}; leave it unset"
            )
        reader.bind(key, Binding(value, name, from_user=False))
    refuse(faults)

    defaults = family.fine_tuning | ({"LABELS": checkpoint.labels} if checkpoint.labels else {})
    for macro, value in defaults.items():
        if (given := reader.bindings.get(Key(macro))) and not given.from_user:
            reader.bind(Key(macro), Binding(value, name, from_user=False))


def _ours(selector: str) -> str:
    return full_selector(selector, from_user=False)


def _source(reader: GinReader, key: Key) -> Key:
    """The macro that `key` takes its value from, or else `key`."""
    binding = reader.bindings.get(key)
    if binding and isinstance(binding.value, Macro) and Key(binding.value.name) in reader.bindings:
        return _source(reader, Key(binding.value.name))
    return key
