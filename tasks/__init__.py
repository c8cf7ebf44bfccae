"""The shipped seqio tasks. Importing this package registers them."""

from meshtrain_tasks import c4, glue, images, python_reference, spheres, wmt

__all__ = ["c4", "glue", "images", "python_reference", "spheres", "wmt"]
