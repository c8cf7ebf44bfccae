"""From a graph, a mesh and a layout to sharded JAX."""

from meshtrain.lowering.layout import LayoutRules
from meshtrain.lowering.lowering import Lowering, evaluate
from meshtrain.lowering.mesh import Mesh
from meshtrain.lowering.multi_mesh import MultiMeshLowering

__all__ = ["LayoutRules", "Lowering", "Mesh", "MultiMeshLowering", "evaluate"]
