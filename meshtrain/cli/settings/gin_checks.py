"""Makes sure that each of a user's settings is read, and is of the type that its reader takes."""

import collections.abc
import inspect
import math
import types
import typing
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydantic

from meshtrain.cli.settings.bindings import (
    Binding,
    Bindings,
    Key,
    Macro,
    Reference,
    configurable,
    is_ours,
    links,
)
from meshtrain.language.errors import refuse, suggest

_STRICT = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
_PLAIN_TYPES = (bool, int, float, str, type(None), list, tuple, dict)

# Devices count steps and sizes in int32, and compute with rates in float32.
_INT32, _FLOAT32 = np.iinfo(np.int32), np.finfo(np.float32)
# These parameters are XLA's or stay on the host, where a huge count is a way to say "never".
_UNBOUNDED = {
    "checkpoint_period",
    "compiler_options",
    "eval_period",
    "latest",
    "log_period",
    "max_compiles",
    "max_eval_examples",
    "max_skipped_steps",
    "total_steps",
    "train_steps",
}


def checked(bindings: Bindings, root: Reference) -> Bindings:
    """The bindings that `root` reads, each value as the type that it takes. Refuses any fault."""
    walk = _Walk(bindings)
    walk.visit(root, scope="")
    for key in bindings:
        # A user's own function may be called from Python, where no reference shows it.
        if key.selector and not key.scope and not is_ours(key.selector):
            walk.visit(Reference("", key.selector, called=False), scope="")
    # What a run saved may be left over once a flag replaces the part that read it.
    made = (key for key, each in bindings.items() if each.from_user and not each.is_saved)
    unread = (key for key in made if key not in walk.read)
    refuse(list(dict.fromkeys([*map(walk.unread_fault, unread), *walk.faults])))
    return {key: binding for key, binding in bindings.items() if key in walk.read}


class _Walk:
    """Follows references and macros as gin will, without calling anything."""

    def __init__(self, bindings: Bindings) -> None:
        self.bindings = bindings
        self.read: set[Key] = set()
        self.faults: list[str] = []
        self._visited: set[tuple[str, str]] = set()
        self._path: list[Key] = []

    def visit(self, reference: Reference, scope: str) -> None:
        scope = reference.scope or scope
        if (scope, reference.selector) in self._visited:
            return
        self._visited.add((scope, reference.selector))
        # A binding applies in its scope and those inside it, and the innermost wins.
        keys = [
            key
            for key in self.bindings
            if key.selector == reference.selector
            and f"{scope}/".startswith(key.scope and f"{key.scope}/")
        ]
        winners = {key.name: key for key in sorted(keys, key=lambda key: len(key.scope))}
        parameters = _parameters(reference.selector)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for name, key in winners.items():
            if name in parameters or takes_any:
                self._read(key, _annotation(reference.selector, name), scope)
        for name, parameter in parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            is_missing = parameter.default is parameter.empty and name not in winners
            if reference.called and is_missing and not is_variadic:
                self.faults.append(
                    f"{Key(name, reference.selector)} is not set. Bind it, or start from a "
                    "runnable file such as configs/bert.gin."
                )

    def _read(self, key: Key, annotation: Any, scope: str) -> None:
        binding = self.bindings[key]
        if key in self._path:
            cycle = " -> ".join(map(str, [*self._path[self._path.index(key) :], key]))
            self.faults.append(f"{binding.where}: {key} is defined by itself: {cycle}")
            return
        self.read.add(key)
        self._path.append(key)
        for link in links(binding.value):
            if isinstance(link, Reference):
                self.visit(link, scope)
                self.faults += _reference_faults(key, binding, link, annotation)
            elif link.name == "gin.REQUIRED":
                self.faults.append(f"{binding.where}: {key} must be set, as in --gin.{key}=...")
            elif Key(link.name) in self.bindings:
                # gin evaluates a macro in a scope of the macro's name.
                self._read(Key(link.name), annotation if link is binding.value else Any, link.name)
            elif not link.is_constant:
                hint = suggest(link.name, (k.name for k in self.bindings if not k.selector))
                self.faults.append(f"{binding.where}: {key} uses {link}, which is not set. {hint}")
        type_faults = []
        if not any(links(binding.value)):
            type_faults = _settle_type(key, binding, annotation)
        reader = next(each for each in reversed(self._path) if each.selector)
        self.faults += type_faults or _number_faults(key, binding, reader)
        self._path.pop()

    def unread_fault(self, key: Key) -> str:
        start = f"{self.bindings[key].where}: nothing reads {key}"
        if not key.selector:
            for reader in self.read:
                binding = self.bindings[reader]
                if Macro(key.name) in links(binding.replaced):
                    return (
                        f"{start}, as {reader} is bound directly ({binding.where}). Set only one."
                    )
            return f"{start}. {suggest(key.name, (k.name for k in self.read if not k.selector))}"
        if key.name not in (parameters := _parameters(key.selector)):
            return f"{start}: there is no such parameter. {suggest(key.name, parameters)}"
        scopes = {scope for scope, selector in self._visited if selector == key.selector}
        if not scopes:
            return f"{start}, as this configuration does not use {key.selector.rpartition('.')[2]}"
        if key.scope and not any(f"{scope}/".startswith(f"{key.scope}/") for scope in scopes):
            named = {scope for scope in scopes if Key(scope) not in self.bindings} - {""}
            hint = suggest(key.scope, named) if named else "Leave the scope out."
            return f"{start}: nothing uses the scope {key.scope}. {hint}"
        hiders = [str(k) for k in self.read if (k.name, k.selector) == (key.name, key.selector)]
        return f"{start}, as it is hidden by {' and '.join(sorted(hiders))}. Set that instead."


def _parameters(selector: str) -> collections.abc.Mapping[str, inspect.Parameter]:
    return inspect.signature(configurable(selector)).parameters


def _hints(target: Any) -> dict[str, Any]:
    try:
        function = target.__init__ if inspect.isclass(target) else target
        return typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):
        return {}


def _annotation(selector: str, name: str) -> Any:
    annotation = _hints(configurable(selector)).get(name, Any)
    # Users' annotations of richer types are often loose, so they are not held to them.
    is_plain = all(leaf in _PLAIN_TYPES for leaf in _leaves(annotation))
    return annotation if is_ours(selector) or is_plain else Any


def _leaves(annotation: Any) -> Iterator[Any]:
    """The types that a union or a container is made of."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        yield from map(type, arguments)
    elif origin is collections.abc.Callable or not arguments:
        yield origin or annotation
    else:
        for argument in arguments[:1] if origin is typing.Annotated else arguments:
            yield from () if argument is ... else _leaves(argument)


def _reference_faults(
    key: Key, binding: Binding, reference: Reference, annotation: Any
) -> list[str]:
    wanted, target = list(_leaves(annotation)), configurable(reference.selector)
    is_single = reference is binding.value and (inspect.isclass(target) or not reference.called)
    if is_single and typing.get_origin(annotation) is collections.abc.Sequence:
        return [f"{binding.where}: {key} takes a list; write [{reference}]"]
    if not {Any, collections.abc.Callable, list, tuple, dict}.isdisjoint(wanted):
        return []
    if not reference.called:
        return [
            f"{binding.where}: {key} takes {_describe(annotation)}; write {reference}() to call it"
        ]
    if reference is not binding.value and inspect.isclass(annotation):
        return [f"{binding.where}: {key} takes {_describe(annotation)}, not {binding.value!r}"]
    made = target if inspect.isclass(target) else _hints(target).get("return")
    if inspect.isclass(made) and not issubclass(made, tuple(wanted)):
        return [f"{binding.where}: {key} takes {_describe(annotation)}, not {reference}"]
    return []


def _settle_type(key: Key, binding: Binding, annotation: Any) -> list[str]:
    """Keeps the first reading of the value that is of the right type."""
    if annotation is Any:
        return []
    adapter = pydantic.TypeAdapter(tuple[annotation], config=_STRICT)
    causes = []
    readings = [binding.value, *binding.alternatives]
    if isinstance(binding.value, float) and binding.value.is_integer():
        readings.append(int(binding.value))  # As in TRAIN_STEPS = 1e5.
    for reading in readings:
        try:
            (binding.value,) = adapter.validate_python((reading,))
            return []
        except pydantic.ValidationError as error:
            causes += [
                e["msg"] for e in error.errors() if not e["type"].endswith(("_type", "_of", "_str"))
            ]
    cause = (
        causes[0].removeprefix("Input ").removeprefix("Value error, ")
        if causes
        else f"takes {_describe(annotation)}"
    )
    return [f"{binding.where}: {key} {cause}, not {binding.value!r}"]


def _number_faults(key: Key, binding: Binding, reader: Key) -> list[str]:
    """Refuses numbers that 32 bits cannot hold, if it is our own code that computes with them."""
    is_bounded = is_ours(reader.selector) and reader.name not in _UNBOUNDED and not binding.is_saved
    for number in _numbers(binding.value):
        if isinstance(number, float) and not math.isfinite(number):
            wanted = "finite"  # For any reader, as gin cannot read inf from the saved config.
        elif not is_bounded:
            continue
        elif isinstance(number, int) and abs(number) > _INT32.max:
            wanted = f"at most {_INT32.max:,} in size"
        elif number and not float(_FLOAT32.tiny) <= abs(number) <= float(_FLOAT32.max):
            wanted = f"between {_FLOAT32.tiny:.1e} and {_FLOAT32.max:.1e} in size"
        else:
            continue
        return [f"{binding.where}: {key} should be {wanted}, not {number!r}"]
    return []


def _numbers(value: Any) -> Iterator[int | float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _numbers(item)


def _describe(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _describe(arguments[0])
    if origin is typing.Literal:
        return " or ".join(map(repr, arguments))
    if origin in (typing.Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_describe, arguments)))
    names = {
        int: "a whole number",
        float: "a number",
        str: "text",
        bool: "True or False",
        type(None): "None",
        collections.abc.Sequence: "a list",
        collections.abc.Mapping: "a dict",
    }
    kind = origin or annotation
    name = names.get(kind, f"a value of type {kind.__name__}")
    item = _describe(arguments[-1]) if origin and arguments and arguments[-1] is not ... else ""
    return f"{name} (each item {item})" if item and " (" not in item else name
