"""Gives a user's subclass of a shipped model the bindings of that model.

MODEL = @MyLM()      then also reads     LanguageModel.lengths = %TASK_FEATURE_LENGTHS
"""

import dataclasses
import inspect

from meshtrain.cli.settings.bindings import Key, Reference, origin_of
from meshtrain.cli.settings.gin_reader import GinReader
from meshtrain.cli.settings.registry import configurable, is_ours, our_selector


def bound_model(reader: GinReader) -> Reference | None:
    """What `MODEL` is bound to."""
    key = origin_of(reader.bindings, Key("model", our_selector("Experiment")))
    value = reader.bindings[key].value if key in reader.bindings else None
    return value if isinstance(value, Reference) else None


def inherit_bindings(reader: GinReader) -> None:
    """The subclass's own bindings win, and so does a default that it has changed."""
    model = bound_model(reader)
    if (
        not model
        or is_ours(model.selector)
        or not inspect.isclass(cls := configurable(model.selector))
    ):
        return
    own = inspect.signature(cls).parameters
    for key, binding in list(reader.bindings.items()):
        if key.scope or key.name not in own or not is_ours(key.selector):
            continue
        base = configurable(key.selector)
        if (
            base in cls.__mro__
            and own[key.name].default == inspect.signature(base).parameters[key.name].default
        ):
            reader.bindings.setdefault(
                key._replace(selector=model.selector), dataclasses.replace(binding)
            )
