"""The faults that a layout can have on a graph, each with what would work instead."""

import math
from collections.abc import Iterator

from meshtrain.language.errors import suggest
from meshtrain.language.graph import Graph
from meshtrain.language.operations.control import Loop
from meshtrain.language.operations.meshes import is_move
from meshtrain.language.shapes import Shape
from meshtrain.language.tensor import Tensor
from meshtrain.lowering.sharding.layout import Layout


def _tensors(graph: Graph) -> list[Tensor]:
    """Those that it makes and, if it is one mesh's portion, those that arrive from another."""
    read = (x for op in graph.operations if not is_move(op) for x in op.inputs)
    return list(dict.fromkeys([*graph.tensors, *read]))


def dimension_names(graph: Graph) -> set[str]:
    return {name for x in _tensors(graph) for name in x.shape.names}


def stored_dimension_names(graph: Graph) -> set[str]:
    return {name for variable in graph.all_variables for name in variable.shape.names}


def layout_faults(graph: Graph, layout: Layout) -> list[str]:
    return [*_idle_rule_faults(graph, layout), *split_faults(graph, layout)]


def _idle_rule_faults(graph: Graph, layout: Layout) -> Iterator[str]:
    """Rules that name nothing, and axes that split nothing."""
    for label, rules, owner, known in (
        ("layout", layout.rules, "tensor", dimension_names(graph)),
        ("storage layout", layout.storage_rules, "variable", stored_dimension_names(graph)),
    ):
        for name, axes in rules.items():
            rule = f"{label} rule {rules.rule(name)}"
            if name not in known:
                yield f"{rule}: no {owner} has a dimension {name}. {suggest(name, known)}"
            for axis in axes:
                if axis not in layout.mesh_shape:
                    yield (
                        f"{rule}: mesh {layout.mesh_shape} has no axis {axis}. "
                        + suggest(axis, layout.mesh_shape.names)
                    )
    every_rule = (*layout.rules.values(), *layout.storage_rules.values())
    for axis, size in layout.mesh_shape:
        if size > 1 and not any(axis in axes for axes in every_rule):
            yield (
                f"mesh axis {axis}={size} splits nothing, so its devices would repeat each other's "
                f"work. Add a layout rule such as batch:{axis}, or remove the axis."
            )


def split_faults(graph: Graph, layout: Layout) -> Iterator[str]:
    """Splits that cannot be made. Each is reported once, on a variable if it touches one."""
    faults: dict[object, str] = {}
    for x in sorted(_tensors(graph), key=lambda x: x.variable is None):
        for cause, fault in _tensor_faults(graph, layout, x):
            faults.setdefault(cause, fault)
    for operation in graph.operations:
        for x in (*operation.inputs, *operation.outputs):
            for name, axes in layout.tensor_split(x).items():
                if axes and name in operation.unsplittable:
                    faults[name] = (
                        f"layout rule {name}:{'+'.join(axes)} splits a dimension that "
                        f"{operation.name} ({operation.source}) needs whole. Remove the rule."
                    )
        if isinstance(operation, Loop):
            faults = dict(_pipeline_faults(layout, operation)) | faults
    return iter(faults.values())


def _pipeline_faults(layout: Layout, loop: Loop) -> Iterator[tuple[object, str]]:
    """The devices of a stage work on their own layers, so its axis can split nothing inside."""
    stages = layout.split(Shape(loop.dim))[loop.dim.name]
    for x in loop.body.slices:
        if stored := set(layout.tensor_split(x)[loop.dim.name]) - set(stages):
            fault = (
                f"storage rule {loop.dim.name}:{min(stored)} splits a dimension that {loop.name} "
                f"({loop.source}) needs whole. Store by another, or make it a layout rule."
            )
            yield loop.dim.name, fault
    inner = (x for step in loop.body.walk() for x in step.outputs) if stages else ()
    for x in (*inner, *(loop.body.captures if stages else ())):
        for name, axes in layout.split(x.shape).items():
            if shared := set(axes) & set(stages):
                axis = min(shared)
                fault = (
                    f"layout rules {loop.dim.name}:{axis} and {name}:{axis} share an axis, but "
                    f"{x.name} {x.shape} ({x.operation.source}) is inside a pipeline's stage. "
                    "Give one of them another axis."
                )
                yield frozenset([loop.dim.name, name]), fault


def _tensor_faults(graph: Graph, layout: Layout, x: Tensor) -> Iterator[tuple[object, str]]:
    owners: dict[str, str] = {}
    for name, axes in layout.tensor_split(x).items():
        size, joined = x.shape[name].size, "+".join(axes)
        if size % layout.ways(axes):
            common = math.gcd(*(y.shape[name].size for y in _tensors(graph) if name in y.shape))
            sizes = [n for n in range(2, min(common, 4096) + 1) if common % n == 0] or [1]
            fault = (
                f"layout rule {name}:{joined} cannot split {x.name} {x.shape}: {size} is not "
                f"divisible by {joined}={layout.ways(axes)} ({x.operation.source}). "
                f"Sizes of {joined} that work: {', '.join(map(str, sizes))}."
            )
            yield name, fault
        for axis in axes:
            if (owner := owners.setdefault(axis, name)) != name:
                fault = (
                    f"layout rules {owner}:{axis} and {name}:{axis} put two dimensions of {x.name} "
                    f"{x.shape} on one axis ({x.operation.source}). Give one of them another axis."
                )
                yield frozenset([owner, name]), fault
