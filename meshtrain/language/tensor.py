"""Names that have moved to `graph.py` and `arrays.py`."""

from meshtrain.language.arrays import align
from meshtrain.language.graph import Tensor

__all__ = ["Tensor", "align"]
