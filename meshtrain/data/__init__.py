"""Examples, from seqio tasks and users' files. TensorFlow is imported only when one is read."""

from meshtrain.data import metrics
from meshtrain.data.array_files import ArrayFiles
from meshtrain.data.criteo import CriteoFiles
from meshtrain.data.objectives import Classification, Continuation, FillMask, TextToText
from meshtrain.data.settings import Data
from meshtrain.data.text_files import TextFiles

__all__ = [
    "ArrayFiles",
    "Classification",
    "Continuation",
    "CriteoFiles",
    "Data",
    "FillMask",
    "TextFiles",
    "TextToText",
    "metrics",
]
