"""Turns a public checkpoint's config into bindings, so that the run's own config is complete."""

import dataclasses
from typing import Any

from meshtrain.cli.settings.bindings import Binding, Key, Macro, Reference
from meshtrain.cli.settings.gin_reader import GinReader
from meshtrain.cli.settings.registry import configurable, our_selector
from meshtrain.language.errors import UserError, refuse
from meshtrain.pretrained.reading import PublicCheckpoint

_CONFIG_OF_MODEL = {
    "MaskedLM": "configs/bert.gin",
    "Classifier": "configs/bert_classifier.gin",
    "EncoderDecoder": "configs/t5.gin",
    "LanguageModel": "configs/lm.gin",
}


def bind_pretrained(reader: GinReader, name: str) -> None:
    """Binds the checkpoint's sizes over the shipped ones. A user's that differ are refused."""
    checkpoint = PublicCheckpoint(name)
    model = _checked_model(reader, checkpoint)
    selectors = [*map(our_selector, ("Transformer", "Embedding", "Data")), model.selector]
    faults = []
    for field, value in checkpoint.settings.items():
        selector = next(selector for selector in selectors if field in _fields_of(selector))
        key = _origin(reader, Key(field, selector))
        bound = reader.bindings.get(key)
        if bound and _contradicts(bound, value):
            faults.append(
                f"{bound.where}: {key} = {bound.value!r}, but {name} has {value!r}; leave it unset"
            )
        reader.bind(key, Binding(value, name, from_user=False))
    refuse(faults)

    # These are only better defaults, so a user's own stay.
    defaults = dict(checkpoint.family.fine_tuning)
    if checkpoint.labels:
        defaults["LABELS"] = checkpoint.labels
    for macro, value in defaults.items():
        bound = reader.bindings.get(Key(macro))
        if bound and not bound.from_user:
            reader.bind(Key(macro), Binding(value, name, from_user=False))


def _checked_model(reader: GinReader, checkpoint: PublicCheckpoint) -> Reference:
    """What `MODEL` is bound to, which must be a class that the checkpoint's family has."""
    family = checkpoint.family
    model = reader.bindings[_origin(reader, Key("model", our_selector("Experiment")))].value
    if isinstance(model, Reference) and model.selector in map(our_selector, family.architectures):
        return model
    configs = " or ".join(_CONFIG_OF_MODEL[name] for name in family.architectures)
    raise UserError(
        f"{checkpoint.name} is a {family.model_type} model; use it with --gin_file={configs}"
    )


def _contradicts(binding: Binding, value: Any) -> bool:
    """Whether a user has set something other than `value`. None counts as unset."""
    readings = (binding.value, *binding.alternatives)
    return binding.from_user and binding.value is not None and value not in readings


def _fields_of(selector: str) -> list[str]:
    return [field.name for field in dataclasses.fields(configurable(selector))]


def _origin(reader: GinReader, key: Key) -> Key:
    """The macro that `key` takes its value from, through any others; or else `key`."""
    binding = reader.bindings.get(key)
    if binding and isinstance(binding.value, Macro) and Key(binding.value.name) in reader.bindings:
        return _origin(reader, Key(binding.value.name))
    return key
