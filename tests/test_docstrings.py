import dataclasses
import functools
import inspect
from typing import NamedTuple

import pytest

import meshtrain as mt
import meshtrain.data
import meshtrain.models


def has_own_docstring(thing):
    text = (thing.__doc__ or "").strip()
    if not text:
        return False
    if inspect.isclass(thing):
        # A dataclass or a named tuple with no docstring is given its signature as one.
        return not text.startswith(f"{thing.__name__}(")
    # An instance, such as a functools.partial, shows the docstring of its class.
    return thing.__doc__ != type(thing).__doc__


@pytest.mark.parametrize(
    "module", [mt, mt.layers, meshtrain.models, meshtrain.data], ids=lambda module: module.__name__
)
def test_every_public_name_has_a_docstring(module):
    assert [name for name in module.__all__ if not has_own_docstring(getattr(module, name))] == []


def test_generated_and_borrowed_docstrings_do_not_count():
    @dataclasses.dataclass
    class Settings:
        size: int = 1

    class Pair(NamedTuple):
        first: int

    class Child(mt.Graph):
        pass

    for thing in (Settings, Pair, Child, functools.partial(mt.add, 1), lambda: None):
        assert not has_own_docstring(thing)
