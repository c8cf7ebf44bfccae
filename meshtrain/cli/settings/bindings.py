"""Gin bindings as plain data that remember where they were written.

gin's own store forgets that, and accepts a macro or a scope that nothing reads. So bindings are
gathered and checked in this form, and gin is then given the same text that the run saves.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gin

from meshtrain.language.errors import UserError, suggest

# gin has no public way to list or look up what is registered. Its version is pinned.
_REGISTRY, _CONSTANTS = gin.config._REGISTRY, gin.config._CONSTANTS


@dataclasses.dataclass(frozen=True)
class Macro:
    name: str

    @property
    def is_constant(self) -> bool:
        return bool(_CONSTANTS.matching_selectors(self.name))

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True)
class Reference:
    scope: str
    selector: str  # In full, with its module.
    called: bool

    def __repr__(self) -> str:
        return f"@{_scoped(self.scope, self.selector)}{'()' if self.called else ''}"


class Key(NamedTuple):
    """`scope/selector.name`, or a macro's name if there is no selector."""

    name: str
    selector: str = ""
    scope: str = ""

    def __str__(self) -> str:
        return f"{_scoped(self.scope, self.selector)}.{self.name}" if self.selector else self.name


@dataclasses.dataclass
class Binding:
    value: Any
    where: str
    from_user: bool
    # Other readings of a flag's text, to try if `value` is not of the type that the setting takes.
    alternatives: tuple[Any, ...] = ()
    replaced: tuple[Any, ...] = ()  # The values of earlier bindings of the same key.
    is_saved: bool = False  # It comes from a run's own config.gin.


Bindings = dict[Key, Binding]


def _scoped(scope: str, selector: str) -> str:
    return f"{scope}/" * bool(scope) + _REGISTRY.minimal_selector(selector)


def is_ours(selector: str) -> bool:
    return selector.startswith("meshtrain.")


def full_selector(selector: str, from_user: bool) -> str:
    matches = _REGISTRY.matching_selectors(selector)
    if len(matches) > 1:
        # A user's own `Transformer` is what their files mean, and ours is what ours mean.
        matches = [match for match in matches if is_ours(match) != from_user] or matches
    if len(matches) > 1:
        raise UserError(f"{selector} could be any of {', '.join(matches)}; write its module too")
    if not matches:
        known = [_REGISTRY.minimal_selector(name) for name, _ in _REGISTRY.items()]
        raise UserError(
            f"nothing is registered with gin as {selector}. {suggest(selector, known)} "
            "Load a module of your own with --module_import."
        )
    return str(matches[0])


def configurable(selector: str) -> Any:
    """The class or function that is registered under a full selector."""
    return _REGISTRY[selector].wrapped


def links(value: Any) -> Iterator[Macro | Reference]:
    """The macros and references anywhere in a value."""
    if isinstance(value, Macro | Reference):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from links(item)


def gin_text(imports: list[str], bindings: Mapping[Key, Binding]) -> str:
    """The imports, then the macros, then each configurable's bindings."""
    sections: dict[object, list[str]] = {"imports": [f"import {module}" for module in imports]}
    for key in sorted(bindings, key=lambda key: (bool(key.selector), str(key).lower())):
        line = f"{key} = {bindings[key].value!r}"
        sections.setdefault((key.scope, key.selector), []).append(line)
    return "\n\n".join("\n".join(lines) for lines in sections.values() if lines) + "\n"
