"""A run's examples, from seqio tasks and users' files.

`Data` holds the settings. Its `files` is a file format: `TextFiles`, `ArrayFiles` or `CriteoFiles`.
Its `objective` turns text into a model's features: `Continuation`, `FillMask`, `TextToText` or
`Classification`. `metrics` has functions to evaluate with.

To read the code, start at `corpus.py`. TensorFlow is imported only for a task or TFRecords.
"""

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
