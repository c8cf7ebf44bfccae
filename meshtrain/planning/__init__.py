"""The planner: finds the fastest layout that fits. It reads only the graph.

`hardware/` says what the machines are, `cost/` what a plan costs on them, `search/` which plan is
best, and `report/` how that is told. `library.py` has the public names.
"""

from meshtrain.planning.hardware.chips import Chip
from meshtrain.planning.library import (
    LayoutOptimizer,
    MemoryEstimator,
    layout,
    layout_and_mesh_shape,
)

__all__ = ["Chip", "LayoutOptimizer", "MemoryEstimator", "layout", "layout_and_mesh_shape"]
