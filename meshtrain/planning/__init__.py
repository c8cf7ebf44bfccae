"""Finds the fastest layout that fits. It reads only the graph."""

from meshtrain.planning.hardware.chips import Chip
from meshtrain.planning.library import (
    LayoutOptimizer,
    MemoryEstimator,
    layout,
    layout_and_mesh_shape,
)

__all__ = ["Chip", "LayoutOptimizer", "MemoryEstimator", "layout", "layout_and_mesh_shape"]
