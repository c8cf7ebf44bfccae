"""The shipped seqio tasks. Importing this package registers them.

`example_task` makes a task of your own from a list of examples.
"""

from meshtrain.data.seqio.tasks import example_task
from meshtrain_tasks import c4, glue, images, python_reference, spheres, wmt

__all__ = ["c4", "example_task", "glue", "images", "python_reference", "spheres", "wmt"]
