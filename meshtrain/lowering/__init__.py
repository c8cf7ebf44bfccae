"""From a graph, a mesh and a layout to sharded JAX."""

from meshtrain.lowering.lowering import Lowering, evaluate
from meshtrain.lowering.multi_mesh import MultiMeshLowering
from meshtrain.lowering.sharding.layout import LayoutRules
from meshtrain.lowering.sharding.mesh import Mesh

__all__ = ["LayoutRules", "Lowering", "Mesh", "MultiMeshLowering", "evaluate"]
