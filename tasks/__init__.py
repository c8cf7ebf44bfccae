"""The shipped seqio tasks. Importing this package registers them."""

from meshtrain_tasks import python_reference

__all__ = ["python_reference"]
