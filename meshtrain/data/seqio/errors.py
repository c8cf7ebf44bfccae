"""Short messages for what goes wrong in reading a task. Importing this imports TensorFlow."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from meshtrain.language.errors import UserError


@contextlib.contextmanager
def reading(task_name: str) -> Iterator[None]:
    """Turns what TensorFlow and seqio raise about a task's data into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except (tf.errors.OpError, OSError, ValueError) as error:
        raise UserError(f"cannot read the task {task_name}: {_cause(error)}") from error


def without_node_name(message: str) -> str:
    """TensorFlow's message, less the `{{function_node ...}} ` that it starts with."""
    return message.rpartition("}} ")[2]


def _cause(error: Exception) -> str:
    """The error's text, less the names of TensorFlow's node and operation around it."""
    message = without_node_name(str(getattr(error, "message", error)))
    return message.partition(" [Op:")[0].strip()
