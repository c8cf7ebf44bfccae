"""The shipped seqio tasks. Importing this package registers them."""

from meshtrain_tasks import c4, glue, python_reference, wmt

__all__ = ["c4", "glue", "python_reference", "wmt"]
