"""meshtrain: write a model once over named dimensions, and train it on any mesh."""

from meshtrain import layers
from meshtrain.language import *  # noqa: F403
from meshtrain.language import __all__ as _language
from meshtrain.lowering import LayoutRules, Lowering, Mesh, evaluate
from meshtrain.models import Batch, Model

__all__ = ["Batch", "LayoutRules", "Lowering", "Mesh", "Model", "evaluate", "layers"]
__all__ += _language
