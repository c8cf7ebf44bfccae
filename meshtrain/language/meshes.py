"""Marks the parts of a graph that may be put on a mesh of their own.

A mark has no effect until a mesh of that name is given, so the model still runs on any one mesh.
"""

import contextlib
from collections.abc import Iterator, Mapping

import jax

from meshtrain.language.graph import Operation, Tensor, apply, current_graph
from meshtrain.language.operations.shaping import renamed_shape


@contextlib.contextmanager
def on_mesh(name: str) -> Iterator[None]:
    """Puts the operations and variables that are made inside on the mesh of this name.

    Their inputs move to that mesh. The mark has no effect until a mesh of that name is given.
    """
    graph = current_graph()
    outer = graph.mesh
    graph.mesh = name
    try:
        yield
    finally:
        graph.mesh = outer


def move(x: Tensor, mesh: str, new_names: Mapping[str, str] | None = None) -> Tensor:
    """Sends `x` to the mesh named `mesh`.

    `new_names` renames dimensions on the way, so that `x` arrives split as the new names say.
    """
    with current_graph(x), on_mesh(mesh):
        shape = renamed_shape(x, new_names or {})
        return apply("reshape", _unchanged, [x], [shape], name="move", flops=0)[0]


def is_move(operation: Operation) -> bool:
    """Whether `move` made this operation."""
    return operation.function is _unchanged


def _unchanged(array: jax.Array) -> jax.Array:
    return array
