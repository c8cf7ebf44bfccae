"""Gin bindings as plain data that remember where they were written.

gin's own store forgets that, and accepts a macro or a scope that nothing reads. So bindings are
gathered and checked in this form, and gin is then given the same text that the run saves.

    head/Schedule.peak = %RATE      Key("peak", "meshtrain...Schedule", "head"), a Macro
    OPTIMIZER = @adamw()            Key("OPTIMIZER"), a Reference that is called
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from meshtrain.cli.settings.registry import shortest_selector


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%NAME` in a value."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@scope/selector` in a value, or `@scope/selector()` if it is called."""

    scope: str
    selector: str  # In full, with its module.
    called: bool

    def __repr__(self) -> str:
        return f"@{_scoped(self.scope, self.selector)}{'()' if self.called else ''}"


class Key(NamedTuple):
    """The left side of a binding: `scope/selector.name`, or a macro's name alone."""

    name: str
    selector: str = ""
    scope: str = ""

    @property
    def is_macro(self) -> bool:
        return not self.selector

    def __str__(self) -> str:
        return self.name if self.is_macro else f"{_scoped(self.scope, self.selector)}.{self.name}"


@dataclasses.dataclass
class Binding:
    """The right side of a binding, and where it came from."""

    value: Any
    where: str  # A file and line, or a flag.
    from_user: bool  # False if it is a shipped default.
    # Other readings of a flag's text, to try if `value` is not of the type that the setting takes.
    alternatives: tuple[Any, ...] = ()
    replaced: tuple[Any, ...] = ()  # The values of earlier bindings of the same key.
    is_saved: bool = False  # It comes from a run's own config.gin.


Bindings = dict[Key, Binding]


def leaves(value: Any) -> Iterator[Any]:
    """All that is in a value's lists, tuples and dicts, the dicts' keys too."""
    if isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def links(value: Any) -> list[Macro | Reference]:
    """The macros and references anywhere in a value."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, Macro | Reference)]


def origin_of(bindings: Bindings, key: Key) -> Key:
    """The macro that `key` takes its value from, through any others; or else `key`."""
    binding = bindings.get(key)
    if binding and isinstance(binding.value, Macro) and Key(binding.value.name) in bindings:
        return origin_of(bindings, Key(binding.value.name))
    return key


def gin_text(imports: list[str], bindings: Mapping[Key, Binding]) -> str:
    """The imports, then the macros, then each configurable's bindings."""
    sections: dict[object, list[str]] = {"imports": [f"import {module}" for module in imports]}
    for key in sorted(bindings, key=lambda key: (not key.is_macro, str(key).lower())):
        line = f"{key} = {bindings[key].value!r}"
        sections.setdefault((key.scope, key.selector), []).append(line)
    return "\n\n".join("\n".join(lines) for lines in sections.values() if lines) + "\n"


def _scoped(scope: str, selector: str) -> str:
    name = shortest_selector(selector)
    return f"{scope}/{name}" if scope else name
