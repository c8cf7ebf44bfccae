"""A graph whose parts lie on several meshes, each with a layout of its own.

1. Each outermost operation is given to one mesh. A loop goes to one mesh with its whole body.
2. The operations of one mesh are a portion of the graph, and an ordinary `Lowering` lays that
   portion out. These lowerings are the `parts`. A part checks its own layout, initialises its own
   variables and gives its tensors their shardings.
3. A function of the graph is a `segments.Program`, which compiles each stretch of operations on one
   mesh separately, and carries the arrays between the meshes.

With an embedding table on a mesh of its own:

    main mesh,  batch:x        ids [batch]                        y [batch, d] -> loss
                                  |  device_put                      ^  device_put
    table mesh, vocab:rows        +-> gather(table [vocab, d], ids) -+
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.typing import ArrayLike

from meshtrain.language.errors import UserError, located
from meshtrain.language.graph import Graph, Operation, Tensor, Variable
from meshtrain.language.operations.control import Loop
from meshtrain.language.operations.differentiation import Gradients
from meshtrain.language.shapes import Pairs
from meshtrain.lowering.lowering import Arrays, Lowering, fed_value
from meshtrain.lowering.rules import lowering_rule
from meshtrain.lowering.segments import Program, RandomInputs
from meshtrain.lowering.sharding.mesh import Mesh


class MeshLayout(NamedTuple):
    """A mesh, with the rules that a `Lowering` takes for it."""

    mesh: Mesh
    layout: Pairs = ""
    storage_layout: Pairs = ""


class MultiMeshLowering(Lowering):
    """Lays a graph out on several meshes of one host. The meshes may share devices.

    It is used as a `Lowering` is, except that its functions cannot be put under one `jax.jit`.

        with mt.Graph() as graph:
            x = mt.placeholder("x", "batch:8,d:4")
            with mt.on_mesh("wide"):
                y = mt.layers.dense(x, "hidden:16")
            total = mt.reduce_sum(y)

        devices = jax.devices()
        meshes = {
            "main": (mt.Mesh("data:2", devices[:2]), "batch:data"),
            "wide": (mt.Mesh("model:2", devices[2:4]), "hidden:model"),
        }
        lowering = mt.MultiMeshLowering(graph, meshes)
        lowering.compile(total)(lowering.initialize(), {"x": np.ones((8, 4))})

    Args:
        meshes: By name, a tuple of a mesh and, if wanted, its layout and its storage layout. The
            first is the main mesh, which takes the inputs.
        assign: Gives the name of an operation's mesh, or None to follow the operation's inputs. By
            default an operation is on the mesh that `on_mesh` named, and else on the main one.
        options: The keyword arguments of `Lowering`, for every mesh.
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
        self.graph = graph
        self._mesh_names = list(meshes)
        self._assign = assign or self._marked_mesh
        self._chosen_meshes: dict[Operation, str] = {}

        self._parts: dict[str, Lowering] = {}
        for name, portion in self._portions().items():
            part_options = dict(options)
            # A remat policy needs some loop to act on, but not one on every mesh.
            if _has_loop(graph) and not _has_loop(portion):
                part_options["remat"] = "none"
            with located(f"on the mesh {name}"):
                self._parts[name] = Lowering(portion, *meshes[name], **part_options)

        main = self.parts[0]
        self.mesh, self.layout, self._sharder = main.mesh, main.layout, main._sharder
        self.refused = main.refused

    @property
    def parts(self) -> list[Lowering]:
        """One lowering for each mesh, the main one first."""
        return list(self._parts.values())

    def part_of(self, x: Tensor) -> Lowering:
        """The part whose mesh `x` is on."""
        return self._parts[self._mesh_of(x.operation)]

    def with_graph(self, graph: Graph) -> Self:
        """The same meshes and layouts, for another graph of the same model."""
        other = copy.copy(self)
        other.graph = graph
        other._chosen_meshes = {}
        portions = other._portions()
        other._parts = {name: part.with_graph(portions[name]) for name, part in self._parts.items()}
        return other

    def initial_values(self, variables: Sequence[Variable], seed: int) -> dict[str, jax.Array]:
        """The first values of these variables, each on its own mesh."""
        values: dict[str, jax.Array] = {}
        for part in self.parts:
            own = [x for x in variables if x.name in part.graph.variables]
            values |= part.initial_values(own, seed)
        return values

    def program(
        self, outputs: Any, with_respect_to: Sequence[str] = (), check_nans: bool = False
    ) -> Callable[..., Any]:
        """As `function`, but the function returns a pair: the outputs, and their pull-back.

        The pull-back takes pairs of an output tensor and its cotangent. It returns the gradient of
        each variable that `with_respect_to` names.
        """
        tensors, structure = jax.tree.flatten(outputs)
        differentiated = [self.graph.variables[name].value for name in with_respect_to]
        fed = self._sources(tensors)
        program = Program(self.part_of, tensors, fed, differentiated, check_nans)

        def run(
            variables: Arrays,
            inputs: Arrays | None = None,
            step: ArrayLike = 0,
            seed: ArrayLike = 0,
            rows: jax.Array | None = None,
        ) -> Any:
            values = {x: fed_value(x, variables, inputs) for x in fed}
            results, pull_back = program(values, RandomInputs(step, seed, rows))
            return jax.tree.unflatten(structure, results), pull_back

        return run

    def function(
        self, outputs: Any, *, check_nans: bool = False, with_options: bool = False
    ) -> Callable[..., Any]:
        """The function `(variables, inputs, step=0, seed=0)` of a pytree of tensors.

        Its segments are compiled on the first call. `check_nans` is for calls under
        `jax.disable_jit()`. Its kernels keep to the default compiler options in any case.
        """
        program = self.program(outputs, check_nans=check_nans)

        def run(*args: Any, **kwargs: Any) -> Any:
            results, _ = program(*args, **kwargs)
            return results

        return run

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """Only puts the results where `out_shardings` says, as each segment has its own `jit`."""

        def placed(*args: Any, **kwargs: Any) -> Any:
            return jax.device_put(function(*args, **kwargs), options["out_shardings"])

        return placed

    @property
    def _main_mesh(self) -> str:
        return self._mesh_names[0]

    def _marked_mesh(self, operation: Operation) -> str:
        """The default for `assign`."""
        if operation.mesh is not None and operation.mesh in self._mesh_names:
            return operation.mesh
        return self._main_mesh

    def _mesh_of(self, operation: Operation) -> str:
        if operation not in self._chosen_meshes:
            self._chosen_meshes[operation] = self._choose_mesh(operation)
        return self._chosen_meshes[operation]

    def _choose_mesh(self, operation: Operation) -> str:
        if lowering_rule(operation).is_input:
            return self._main_mesh
        if isinstance(operation, Gradients):
            return self._mesh_of(operation.inputs[0].operation)
        if assigned := self._assign(operation):
            return assigned
        # It follows its first input that is off the main mesh.
        for x in operation.inputs:
            if self._mesh_of(x.operation) != self._main_mesh:
                return self._mesh_of(x.operation)
        return self._main_mesh

    def _portions(self) -> dict[str, Graph]:
        """For each mesh, a view of the graph that has only its operations."""
        operations_on: dict[str, list[Operation]] = {name: [] for name in self._mesh_names}
        for operation in self.graph.root.operations:
            mesh = self._mesh_of(operation)
            self._check_body_is_on(mesh, operation)
            # An `mt.gradients` is in no portion, since what it reads stays where it is.
            if not isinstance(operation, Gradients) and mesh in operations_on:
                operations_on[mesh].append(operation)
        return {name: self.graph.portion(operations) for name, operations in operations_on.items()}

    def _check_body_is_on(self, mesh: str, operation: Operation) -> None:
        for body in operation.subgraphs:
            for inner in body.walk():
                if inner.mesh in self._mesh_names and inner.mesh != mesh:
                    raise UserError(
                        f"{inner.name} ({inner.source}) is marked for the mesh {inner.mesh}, but "
                        f"a {operation.kind} lies on one mesh as a whole"
                    )


def _has_loop(graph: Graph) -> bool:
    return any(isinstance(operation, Loop) for operation in graph.operations)
