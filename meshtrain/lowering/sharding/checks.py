"""The faults that a layout can have on a graph, each with what would work instead."""

import math
from collections.abc import Hashable, Iterator

from meshtrain.language.errors import suggest
from meshtrain.language.graph import Graph, Operation, Tensor
from meshtrain.language.meshes import is_move
from meshtrain.language.operations.control import Loop
from meshtrain.language.shapes import Shape
from meshtrain.lowering.sharding.layout import Layout, LayoutRules

# A cause and a message. The cause is a dimension's name, or the set of two names that clash. One
# bad rule touches many tensors, so only one message is kept for each cause.
_Fault = tuple[Hashable, str]

_LARGEST_SUGGESTED_AXIS = 4096


def dimension_names(graph: Graph) -> set[str]:
    """The names that a layout rule can split."""
    return {name for x in _tensors(graph) for name in x.shape.names}


def stored_dimension_names(graph: Graph) -> set[str]:
    """The names that a storage rule can split, which are those of the variables' dimensions."""
    return {name for variable in graph.all_variables for name in variable.shape.names}


def layout_faults(graph: Graph, layout: Layout) -> list[str]:
    """Every fault: rules that name nothing, axes that split nothing, and impossible splits."""
    in_use, at_rest = dimension_names(graph), stored_dimension_names(graph)
    return [
        *_unknown_names(layout.rules, "layout", "tensor", in_use, layout.mesh_shape),
        *_unknown_names(
            layout.storage_rules, "storage layout", "variable", at_rest, layout.mesh_shape
        ),
        *_unused_axes(layout),
        *split_faults(graph, layout),
    ]


def split_faults(graph: Graph, layout: Layout) -> Iterator[str]:
    """The splits that cannot be made. Each is reported once, on a variable if it touches one."""
    messages: dict[Hashable, str] = {}
    variables_first = sorted(_tensors(graph), key=lambda x: x.variable is None)
    for x in variables_first:
        for cause, message in _tensor_faults(graph, layout, x):
            messages.setdefault(cause, message)
    for operation in graph.operations:
        # These replace a fault of size, since no size of the axis would work.
        messages.update(_unsplittable_faults(layout, operation))
        if isinstance(operation, Loop):
            # These are listed first, but replace no other message.
            messages = dict(_pipeline_faults(layout, operation)) | messages
    return iter(messages.values())


def _tensors(graph: Graph) -> list[Tensor]:
    """The graph's tensors and, if it is one mesh's portion, those that arrive from another mesh."""
    inputs = [x for op in graph.operations if not is_move(op) for x in op.inputs]
    return list(dict.fromkeys([*graph.tensors, *inputs]))


def _unknown_names(
    rules: LayoutRules, label: str, subject: str, dimensions: set[str], mesh_shape: Shape
) -> Iterator[str]:
    """Rules that name a dimension which no `subject` has, or an axis which the mesh lacks."""
    for name, axes in rules.items():
        rule = f"{label} rule {rules.rule(name)}"
        if name not in dimensions:
            yield f"{rule}: no {subject} has a dimension {name}. {suggest(name, dimensions)}"
        for axis in axes:
            if axis not in mesh_shape:
                hint = suggest(axis, mesh_shape.names)
                yield f"{rule}: mesh {mesh_shape} has no axis {axis}. {hint}"


def _unused_axes(layout: Layout) -> Iterator[str]:
    used: set[str] = set()
    for axes in (*layout.rules.values(), *layout.storage_rules.values()):
        used.update(axes)
    for axis, size in layout.mesh_shape:
        if size > 1 and axis not in used:
            yield (
                f"mesh axis {axis}={size} splits nothing, so its devices would repeat each other's "
                f"work. Add a layout rule such as batch:{axis}, or remove the axis."
            )


def _tensor_faults(graph: Graph, layout: Layout, x: Tensor) -> Iterator[_Fault]:
    """A dimension that its axes do not divide, and two dimensions on one axis."""
    first_on_axis: dict[str, str] = {}
    for name, axes in layout.tensor_split(x).items():
        size, axis_names = x.shape[name].size, "+".join(axes)
        if size % layout.ways(axes):
            working_sizes = ", ".join(map(str, _axis_sizes_that_divide(graph, name)))
            message = (
                f"layout rule {name}:{axis_names} cannot split {x.name} {x.shape}: {size} is not "
                f"divisible by {axis_names}={layout.ways(axes)} ({x.operation.source}). "
                f"Sizes of {axis_names} that work: {working_sizes}."
            )
            yield name, message
        for axis in axes:
            first = first_on_axis.setdefault(axis, name)
            if first != name:
                message = (
                    f"layout rules {first}:{axis} and {name}:{axis} put two dimensions of {x.name} "
                    f"{x.shape} on one axis ({x.operation.source}). Give one of them another axis."
                )
                yield frozenset([first, name]), message


def _axis_sizes_that_divide(graph: Graph, name: str) -> list[int]:
    """The sizes above 1 that divide this dimension in every tensor, or else just 1."""
    common = math.gcd(*(x.shape[name].size for x in _tensors(graph) if name in x.shape))
    largest = min(common, _LARGEST_SUGGESTED_AXIS)
    return [size for size in range(2, largest + 1) if common % size == 0] or [1]


def _unsplittable_faults(layout: Layout, operation: Operation) -> Iterator[_Fault]:
    """A split of a dimension that the operation needs whole."""
    for x in (*operation.inputs, *operation.outputs):
        for name, axes in layout.tensor_split(x).items():
            if axes and name in operation.unsplittable:
                message = (
                    f"layout rule {name}:{'+'.join(axes)} splits a dimension that "
                    f"{operation.name} ({operation.source}) needs whole. Remove the rule."
                )
                yield name, message


def _pipeline_faults(layout: Layout, loop: Loop) -> Iterator[_Fault]:
    """A loop's dimension that a storage rule splits, and a stage's axis that is used in the body.

    The devices of a stage work on their own layers, so the stages' axis can split nothing inside.
    """
    layers = loop.dim.name
    stage_axes = set(layout.split(Shape(loop.dim))[layers])
    for stacked in loop.body.slices:
        if storage_axes := set(layout.tensor_split(stacked)[layers]) - stage_axes:
            message = (
                f"storage rule {layers}:{min(storage_axes)} splits a dimension that {loop.name} "
                f"({loop.source}) needs whole. Store by another, or make it a layout rule."
            )
            yield layers, message
    if not stage_axes:
        return

    made_inside = [y for operation in loop.body.walk() for y in operation.outputs]
    for x in (*made_inside, *loop.body.captures):
        for name, axes in layout.split(x.shape).items():
            if shared_axes := stage_axes.intersection(axes):
                axis = min(shared_axes)
                message = (
                    f"layout rules {layers}:{axis} and {name}:{axis} share an axis, but "
                    f"{x.name} {x.shape} ({x.operation.source}) is inside a pipeline's stage. "
                    "Give one of them another axis."
                )
                yield frozenset([layers, name]), message
