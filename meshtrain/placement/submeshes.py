"""The settings that put parts of a model on other meshes, or each operation on a device."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import gin
import pydantic
from etils import epath
from pydantic import Field, NonNegativeInt

from meshtrain import upgrades
from meshtrain.language import Graph, UserError
from meshtrain.language.errors import located, suggest
from meshtrain.language.graph import Operation
from meshtrain.language.patterns import Pattern
from meshtrain.lowering import LayoutRules, Lowering, Mesh
from meshtrain.lowering.multi_mesh import MeshLayout, MultiMeshLowering
from meshtrain.lowering.sharding.checks import dimension_names
from meshtrain.placement.units import fingerprint

_Value = str | int | Sequence[str]
PairsSetting = str | Mapping[str, _Value] | Sequence[str | Sequence[_Value]]
DeviceNumbers = Annotated[Sequence[NonNegativeInt], Field(min_length=1)]

_MAIN = "main"


@gin.register
@dataclasses.dataclass(frozen=True)
class Submesh:
    """A further mesh, for the operations marked `mt.on_mesh(name)` and those whose names match.

    Args:
        name: What `mt.on_mesh` calls it.
        shape, layout, storage_layout: As `MESH_SHAPE`, `LAYOUT` and `STORAGE_LAYOUT` are.
        devices: Their numbers, from 0. By default, all.
        operations: Regular expressions. A name starts with its scope, as a variable's does.
    """

    name: str
    shape: PairsSetting
    layout: PairsSetting = ""
    storage_layout: PairsSetting = ""
    devices: DeviceNumbers | None = None
    operations: Sequence[Pattern] = ()

    def takes(self, operation: Operation) -> bool:
        matches = (re.fullmatch(pattern, operation.name) for pattern in self.operations)
        return operation.mesh == self.name or any(matches)


def numbered(devices: Sequence[Any], numbers: Sequence[int] | None, setting: str) -> list[Any]:
    """The devices with these numbers, or all of them. `setting` is for the error message."""
    if numbers and (max(numbers) >= len(devices) or len(set(numbers)) < len(numbers)):
        raise UserError(
            f"{setting} needs the devices {list(numbers)}, each once, and there are "
            f"{len(devices)}, numbered from 0"
        )
    return [devices[number] for number in numbers] if numbers else list(devices)


def with_submeshes(
    graph: Graph,
    main: MeshLayout,
    submeshes: Sequence[Submesh],
    devices: Sequence[Any],
    has_default_rules: bool,
    **options: Any,
) -> Lowering:
    """Lowers the graph over the main mesh and the submeshes. `options` are `Lowering`'s.

    With `has_default_rules`, the main mesh drops its rules for dimensions that it does not have.
    """
    meshes = {_MAIN: main}
    for submesh in submeshes:
        with located(f"the mesh {submesh.name}"):
            if submesh.name in meshes:
                raise UserError("another mesh has that name")
            _check_takes_something(submesh, graph.root.operations)
            mesh = Mesh(submesh.shape, numbered(devices, submesh.devices, "Submesh.devices"))
        meshes[submesh.name] = MeshLayout(mesh, submesh.layout, submesh.storage_layout)

    def mesh_of(operation: Operation) -> str:
        takers = [submesh.name for submesh in submeshes if submesh.takes(operation)]
        if len(takers) > 1:
            raise UserError(f"the meshes {' and '.join(takers)} both take {operation.name}")
        return takers[0] if takers else _MAIN

    if has_default_rules:
        on_main = graph.portion([op for op in graph.root.operations if mesh_of(op) == _MAIN])
        rules = LayoutRules(main.layout).restricted(dimension_names(on_main), main.mesh.shape)
        meshes[_MAIN] = main._replace(layout=rules)
    return MultiMeshLowering(graph, meshes, mesh_of, **options)


def _check_takes_something(submesh: Submesh, operations: Sequence[Operation]) -> None:
    names = [operation.name for operation in operations]
    for pattern in submesh.operations:
        if not any(re.fullmatch(pattern, name) for name in names):
            raise UserError(f"{pattern!r} matches no operation. {suggest(pattern, names)}")
    if not any(map(submesh.takes, operations)):
        raise UserError("no operation is on it; set Submesh.operations, or use mt.on_mesh")


class Placement(pydantic.BaseModel):
    """What training needs of a `placement.json`."""

    graph: Annotated[str, Field(min_length=1)]  # Its fingerprint. Only `check`'s copy has none.
    assignment: Annotated[dict[str, NonNegativeInt], Field(min_length=1)]

    @classmethod
    def read(cls, path: str) -> "Placement":
        try:
            return cls.model_validate(json.loads(epath.Path(path).read_bytes()))
        except (OSError, ValueError) as error:
            raise UserError(
                f"PLACEMENT: cannot read {path} as a placement.json: {error}"
            ) from error

    def lower(self, graph: Graph, devices: Sequence[Any], **options: Any) -> Lowering:
        """Lowers the graph with a mesh of one device for each device that is used."""
        if not self._is_for(graph):
            raise UserError(
                "PLACEMENT was made for another graph: the model, a size, the batch or a type "
                "differs. Make it again with --mode=place, or set PLACEMENT=None."
            )
        used = sorted(set(self.assignment.values()))
        meshes = [Mesh("", [device]) for device in numbered(devices, used, "PLACEMENT")]
        if len(meshes) == 1:
            return Lowering(graph, meshes[0], **options)
        names = {name: f"device {number}" for name, number in self.assignment.items()}
        layouts = {
            f"device {number}": MeshLayout(mesh) for number, mesh in zip(used, meshes, strict=True)
        }
        return MultiMeshLowering(graph, layouts, lambda op: names.get(op.name), **options)

    def _is_for(self, graph: Graph) -> bool:
        if upgrades.names_operations(self.graph):  # Any placement gives right results.
            return graph.variables.keys() <= self.assignment.keys()
        return self.graph in ("", fingerprint(graph))
