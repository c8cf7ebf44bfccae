"""Turns TensorFlow's C++ log off, and leaves XLA's on.

One variable, `TF_CPP_MIN_LOG_LEVEL`, sets both. Each library reads it once, as it is loaded: jaxlib
at `import jax`, the CUDA plugin when JAX first looks for devices, and TensorFlow at its import.
XLA's warnings tell of stuck collectives and slow programs. TensorFlow only reads data here, and
logs errors in sound runs, such as that it found no GPU. So the level is raised for the length of
TensorFlow's import alone. That takes an import hook, since a user's module may be what imports it.
"""

import importlib.abc
import importlib.machinery
import os
import types
from typing import Any

_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_WARNINGS_AND_ABOVE, _FATAL_ONLY = "1", "3"


class QuietTensorFlow(importlib.abc.MetaPathFinder):
    """The import hook. It belongs at the front of `sys.meta_path`."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        # Importing JAX sets this level. Any other is the user's choice, for every library.
        if name != "tensorflow" or os.environ.get(_LEVEL) != _WARNINGS_AND_ABOVE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        if spec and spec.origin:
            spec.loader = _QuietLoader(name, spec.origin)
        return spec


class _QuietLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        os.environ[_LEVEL] = _FATAL_ONLY
        try:
            super().exec_module(module)
        finally:
            os.environ[_LEVEL] = _WARNINGS_AND_ABOVE
