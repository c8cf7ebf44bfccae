"""What is registered with gin, looked up by selector.

A selector is a class's or a function's name, with as much of its module as is needed to tell it
from others: `Optimizer`, or in full `meshtrain.training.step.optimizers.Optimizer`.

gin has no public way to list its registry or to complete a selector. So this file, and no other,
reads its private maps. gin's version is pinned, and tests/cli/settings/test_registry.py covers each
use.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import gin

from meshtrain.cli.settings.t5x_names import T5X_CONFIGURABLES
from meshtrain.language.errors import UserError, suggest

_REGISTRY, _CONSTANTS = gin.config._REGISTRY, gin.config._CONSTANTS
_CONFIG_PARTS = ("_CONFIG", "_SINGLETONS", "_IMPORTS", "_OPERATIVE_CONFIG")
_registered_on_demand: set[str] = set()


def selectors() -> list[str]:
    """Every full selector."""
    return [selector for selector, _ in _REGISTRY.items()]


def configurable(selector: str) -> Any:
    """The class or function that is registered under a full selector."""
    return _REGISTRY[selector].wrapped


def shortest_selector(selector: str) -> str:
    """The least of a full selector that names nothing else.

    What was registered on demand keeps its module, by which a saved config finds it again.
    """
    if selector in _registered_on_demand:
        return selector
    return str(_REGISTRY.minimal_selector(selector))


def selector_of(target: Any, module: str, name: str) -> str:
    """The full selector of a class or a function. If it has none, it is registered under these."""
    if known := gin.config._inverse_lookup(target):
        return str(known.selector)
    gin.external_configurable(target, name, module)
    _registered_on_demand.add(f"{module}.{name}")
    return f"{module}.{name}"


@contextlib.contextmanager
def with_an_empty_config() -> Iterator[None]:
    """Sets gin's bindings aside, and puts them back afterwards."""
    saved = {name: getattr(gin.config, name).copy() for name in _CONFIG_PARTS}
    was_locked = gin.config_is_locked()
    gin.clear_config()
    try:
        yield
    finally:
        gin.clear_config()
        for name, content in saved.items():
            getattr(gin.config, name).update(content)
        gin.config._set_config_is_locked(was_locked)


def is_constant(macro: str) -> bool:
    """Whether `%macro` is defined in Python, with `gin.constant`."""
    return bool(_CONSTANTS.matching_selectors(macro))


def is_ours(selector: str) -> bool:
    return selector.startswith("meshtrain.")


def our_selector(name: str) -> str:
    """The full selector of one of meshtrain's own classes or functions."""
    return full_selector(name, from_user=False)


def full_selector(selector: str, from_user: bool) -> str:
    """Completes a selector that was written in a user's file, or else in a shipped one."""
    matches = _REGISTRY.matching_selectors(selector)
    if len(matches) > 1:
        # A user's own `Transformer` is what their files mean, and ours is what ours mean.
        matches = [match for match in matches if is_ours(match) != from_user] or matches
    if len(matches) > 1:
        raise UserError(f"{selector} could be any of {', '.join(matches)}; write its module too")
    if matches:
        return str(matches[0])
    if selector.rpartition(".")[2] in T5X_CONFIGURABLES:
        raise UserError(f"{selector} is T5X's. {T5X_CONFIGURABLES[selector.rpartition('.')[2]]}")
    hint = suggest(selector, map(shortest_selector, selectors()))
    raise UserError(
        f"nothing is registered with gin as {selector}. {hint} "
        "Load a module of your own with --module_import."
    )
