"""meshtrain: write a model once over named dimensions, and train it on any mesh.

The examples in the docstrings assume `import meshtrain as mt` and `import numpy as np`.

>>> x = mt.constant([[1, 2, 3], [4, 5, 6]], "batch:2,length:3")
>>> print(mt.evaluate(mt.reduce_sum(x, "length")))
[ 6 15]
"""

from meshtrain import layers, methods
from meshtrain.api import load, train
from meshtrain.language import *  # noqa: F403
from meshtrain.language import __all__ as _language_names
from meshtrain.lowering import LayoutRules, Lowering, Mesh, MultiMeshLowering, evaluate
from meshtrain.methods import Method
from meshtrain.models import Batch, Model, adjustable
from meshtrain.planning import Chip, LayoutOptimizer, MemoryEstimator, layout, layout_and_mesh_shape

__all__ = [
    "Batch",
    "Chip",
    "LayoutOptimizer",
    "LayoutRules",
    "Lowering",
    "MemoryEstimator",
    "Mesh",
    "Method",
    "Model",
    "MultiMeshLowering",
    "adjustable",
    "evaluate",
    "layers",
    "layout",
    "layout_and_mesh_shape",
    "load",
    "methods",
    "train",
]
__all__ += _language_names
