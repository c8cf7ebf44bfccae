"""meshtrain: write a model once over named dimensions, and train it on any mesh."""

from meshtrain import layers
from meshtrain.language import *  # noqa: F403
from meshtrain.language import __all__ as _language
from meshtrain.lowering import LayoutRules, Lowering, Mesh, MultiMeshLowering, evaluate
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
    "Model",
    "MultiMeshLowering",
    "adjustable",
    "evaluate",
    "layers",
    "layout",
    "layout_and_mesh_shape",
]
__all__ += _language
