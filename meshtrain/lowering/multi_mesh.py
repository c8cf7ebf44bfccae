"""A graph whose parts lie on several meshes, each with a layout of its own."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.typing import ArrayLike

from meshtrain.language.errors import UserError, located
from meshtrain.language.graph import Graph, Operation
from meshtrain.language.operations.control import Loop
from meshtrain.language.shapes import Pairs
from meshtrain.language.tensor import Tensor
from meshtrain.lowering.lowering import Arrays, Lowering, fed_value
from meshtrain.lowering.segments import Program
from meshtrain.lowering.sharding.mesh import Mesh


class MeshLayout(NamedTuple):
    mesh: Mesh
    layout: Pairs = ""
    storage_layout: Pairs = ""


class MultiMeshLowering(Lowering):
    """Used as a `Lowering` is, on one host. Its functions cannot be put under one `jax.jit`.

    Args:
        meshes: By name. The first is the main one, which takes the inputs.
        assign: An operation's mesh, or None for that of its inputs. By default, the one that
            `on_mesh` gave it, and else the main one.
        options: As for `Lowering`.
    """

    def __init__(
        self,
        graph: Graph,
        meshes: Mapping[str, MeshLayout | tuple[Any, ...]],
        assign: Callable[[Operation], str | None] | None = None,
        **options: Any,
    ) -> None:
        if jax.process_count() > 1:
            raise UserError("several meshes and placements run on one host only; use one layout")
        self._names = list(meshes)
        self._assign = assign or (lambda op: op.mesh if op.mesh in meshes else self._names[0])
        self.graph = graph
        self._mesh_of: dict[Operation, str] = {}
        self._parts = {}
        has_loops = any(isinstance(op, Loop) for op in graph.operations)
        for name, portion in self._portions().items():
            # A policy needs some loop to act on, but not one on every mesh.
            is_idle = has_loops and not any(isinstance(op, Loop) for op in portion.operations)
            with located(f"on the mesh {name}"):
                self._parts[name] = Lowering(
                    portion, *meshes[name], **options | {"remat": "none"} if is_idle else options
                )
        main = self.parts[0]
        self.mesh, self.layout, self._sharder = main.mesh, main.layout, main._sharder
        self.attention_kernels = set().union(*(part.attention_kernels for part in self.parts))

    @property
    def parts(self) -> list[Lowering]:
        return list(self._parts.values())

    def part_of(self, x: Tensor) -> Lowering:
        return self._parts[self._mesh(x.operation)]

    def with_graph(self, graph: Graph) -> Self:
        other = copy.copy(self)
        other.graph, other._mesh_of = graph, {}
        portions = other._portions()
        other._parts = {name: part.with_graph(portions[name]) for name, part in self._parts.items()}
        return other

    def initialize(self, seed: int = 0, only: Iterable[str] | None = None) -> dict[str, jax.Array]:
        wanted = set(self.graph.variables if only is None else only)
        values: dict[str, jax.Array] = {}
        for part in self.parts:
            values |= part.initialize(seed, wanted & part.graph.variables.keys())
        return values

    def program(
        self, outputs: Any, with_respect_to: Sequence[str] = (), check_nans: bool = False
    ) -> Callable[..., Any]:
        """As `function`, and with the function that pulls cotangents back to variables."""
        tensors, structure = jax.tree.flatten(outputs)
        sources = [self.graph.variables[name].value for name in with_respect_to]
        fed = self._sources(tensors)
        program = Program(self.part_of, tensors, fed, sources, check_nans)

        def run(
            variables: Arrays,
            inputs: Arrays | None = None,
            step: ArrayLike = 0,
            seed: ArrayLike = 0,
            rows: jax.Array | None = None,
        ) -> Any:
            values = {x: fed_value(x, variables, inputs) for x in fed}
            results, pull_back = program(values, (step, seed, rows))
            return jax.tree.unflatten(structure, results), pull_back

        return run

    def function(self, outputs: Any, *, check_nans: bool = False) -> Callable[..., Any]:
        program = self.program(outputs, check_nans=check_nans)
        return lambda *arguments, **options: program(*arguments, **options)[0]

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """The segments are compiled already, so this only places the results."""
        return lambda *args, **kwargs: jax.device_put(
            function(*args, **kwargs), options["out_shardings"]
        )

    def _mesh(self, operation: Operation) -> str:
        main = self._names[0]
        if operation not in self._mesh_of:
            inherited = (self._mesh(x.operation) for x in operation.inputs)
            if operation.kind == "placeholder":
                name = main
            elif operation.kind == "gradients":
                name = next(inherited)
            else:
                name = self._assign(operation) or next((n for n in inherited if n != main), main)
            self._mesh_of[operation] = name
        return self._mesh_of[operation]

    def _portions(self) -> dict[str, Graph]:
        operations = self.graph.root.operations
        for operation in operations:
            for inner in (op for body in operation.subgraphs for op in body.walk()):
                if inner.mesh in self._names and inner.mesh != self._mesh(operation):
                    raise UserError(
                        f"{inner.name} ({inner.source}) is marked for the mesh {inner.mesh}, but "
                        f"a {operation.kind} lies on one mesh as a whole"
                    )
        # What `mt.gradients` reads stays where it is.
        placed = [op for op in operations if self._mesh(op) and op.kind != "gradients"]
        return {
            name: self.graph.portion([op for op in placed if self._mesh(op) == name])
            for name in self._names
        }
