"""Examples, from seqio tasks and users' files. TensorFlow is imported only when one is read."""

from meshtrain.data import metrics
from meshtrain.data.files.array_files import ArrayFiles
from meshtrain.data.files.criteo import CriteoFiles
from meshtrain.data.files.text_files import TextFiles
from meshtrain.data.settings import Data
from meshtrain.data.text.objectives import Classification, Continuation, FillMask, TextToText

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
