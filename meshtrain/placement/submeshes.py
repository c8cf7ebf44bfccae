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

from meshtrain.language import Graph, UserError
from meshtrain.language.errors import located, suggest
from meshtrain.language.graph import Operation
from meshtrain.lowering import LayoutRules, Lowering, Mesh
from meshtrain.lowering.multi_mesh import MeshLayout, MultiMeshLowering
from meshtrain.lowering.sharding.checks import dimension_names
from meshtrain.placement.units import fingerprint
from meshtrain.training.step.optimizers import Pattern

_Value = str | int | Sequence[str]
PairsSetting = str | Mapping[str, _Value] | Sequence[str | Sequence[_Value]]
DeviceNumbers = Annotated[Sequence[NonNegativeInt], Field(min_length=1)]

_MAIN = "main"


@gin.register
@dataclasses.dataclass(frozen=True)
class Submesh:
    """It takes the operations that are marked `on_mesh(name)`, and those whose names match.

    Args:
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
    meshes, names = {_MAIN: main}, [operation.name for operation in graph.root.operations]
    for each in submeshes:
        with located(f"the mesh {each.name}"):
            if each.name in meshes:
                raise UserError("another mesh has that name")
            for pattern in each.operations:
                if not any(re.fullmatch(pattern, name) for name in names):
                    raise UserError(f"{pattern!r} matches no operation. {suggest(pattern, names)}")
            if not any(map(each.takes, graph.root.operations)):
                raise UserError("no operation is on it; set Submesh.operations, or use mt.on_mesh")
            mesh = Mesh(each.shape, numbered(devices, each.devices, "Submesh.devices"))
        meshes[each.name] = MeshLayout(mesh, each.layout, each.storage_layout)

    def assign(operation: Operation) -> str:
        takers = [each.name for each in submeshes if each.takes(operation)]
        if len(takers) > 1:
            raise UserError(f"the meshes {' and '.join(takers)} both take {operation.name}")
        return takers[0] if takers else _MAIN

    if has_default_rules:
        own = graph.portion([op for op in graph.root.operations if assign(op) == _MAIN])
        rules = LayoutRules(main.layout).restricted(dimension_names(own), main.mesh.shape)
        meshes[_MAIN] = main._replace(layout=rules)
    return MultiMeshLowering(graph, meshes, assign, **options)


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
        if self.graph not in ("", fingerprint(graph)):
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
