"""Examples, from seqio tasks and users' files. TensorFlow is imported only when one is read."""

from meshtrain.data.objectives import FillMask, Objective
from meshtrain.data.settings import Data
from meshtrain.data.text_files import TextFiles

__all__ = ["Data", "FillMask", "Objective", "TextFiles"]
