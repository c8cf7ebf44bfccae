"""Runs the `>>>` examples in the docstrings of the language and the layers."""

import doctest
import importlib
import pkgutil

import numpy as np

import meshtrain as mt


def modules():
    yield mt
    for package in (mt.language, mt.layers):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            yield importlib.import_module(found.name)


def test_the_examples_print_what_they_show():
    runner = doctest.DocTestRunner(verbose=False)
    for module in modules():
        for docstring in doctest.DocTestFinder().find(module, extraglobs={"mt": mt, "np": np}):
            with mt.Graph():  # Names start afresh, as at a new prompt.
                runner.run(docstring)
    assert runner.tries > 0
    assert runner.failures == 0
