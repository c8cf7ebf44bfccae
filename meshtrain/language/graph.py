"""The graph: a list of operations over named shapes that knows no mesh.

A `Graph` has a root `Block`, which lists `Operation`s. An operation reads and makes `Tensor`s, and
a loop also holds a block of its own. A `Variable` is a tensor whose value lasts between steps.
These classes all point at one another, and `x + y` adds an operation, so they share this file with
the three functions that add one: `elementwise` calls `apply`, which calls `emit`.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from meshtrain.language.arrays import align, output_types
from meshtrain.language.dtypes import VariableDType
from meshtrain.language.errors import UserError, caller_line
from meshtrain.language.packing import Packing
from meshtrain.language.shapes import Dimension, DimensionLike, Shape, broadcast_shapes, name_of

BATCH = "batch"
_MAX_ELEMENTS = 2**56  # XLA aborts the process when a size in bytes overflows 64 bits.

# As in `jax.nn.initializers`: (key, sizes, dtype) -> array.
Initializer = Callable[[jax.Array, Any, Any], jax.Array]


def _operator(function: Callable[..., jax.Array]) -> Callable[..., Tensor]:
    """The method for an operator that has the tensor on its left, as in `x - 1`."""
    return lambda *operands: elementwise(function, *operands)


def _reflected(function: Callable[..., jax.Array]) -> Callable[..., Tensor]:
    """The method for an operator that has the tensor on its right, as in `1 - x`."""
    return lambda right, left: elementwise(function, left, right)


@dataclasses.dataclass(eq=False, repr=False)
class Tensor:
    """An array with named dimensions. It has no value until it is run, as by `mt.evaluate`.

    Python's operators match dimensions by name, and broadcast along the others. The exceptions
    are `==` and `!=`, which compare identity; `mt.equal` compares values.

    Attributes:
        operation: The operation that makes it.
        shape: Its dimensions, in the order of the array's axes.
        dtype: The NumPy dtype of its entries.
        variable: The variable, if this is its stored value or one layer's slice of that.

    >>> mt.ones("batch:2") * mt.ones("d_model:3")
    <Tensor multiply [batch=2, d_model=3] float32>
    """

    operation: Operation
    shape: Shape
    dtype: np.dtype
    variable: Variable | None = None

    @property
    def graph(self) -> Graph:
        """The graph that it belongs to. `with x.graph:` adds more operations to that graph."""
        return self.operation.block.graph

    @property
    def name(self) -> str:
        """The name of its operation, with the variable scope in front."""
        return self.operation.name

    @property
    def bytes(self) -> int:
        """The size of the whole array in memory, before any layout splits it."""
        return self.shape.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"<Tensor {self.name} {self.shape} {self.dtype}>"

    def __bool__(self) -> bool:
        raise UserError(f"{self} has no value while the graph is built; choose with mt.where")

    __array_ufunc__ = None  # Makes `np.float32(2) * tensor` defer to the tensor.
    __add__, __radd__ = _operator(jnp.add), _reflected(jnp.add)
    __sub__, __rsub__ = _operator(jnp.subtract), _reflected(jnp.subtract)
    __mul__, __rmul__ = _operator(jnp.multiply), _reflected(jnp.multiply)
    __truediv__, __rtruediv__ = _operator(jnp.divide), _reflected(jnp.divide)
    __floordiv__, __rfloordiv__ = _operator(jnp.floor_divide), _reflected(jnp.floor_divide)
    __mod__, __rmod__ = _operator(jnp.mod), _reflected(jnp.mod)
    __pow__, __rpow__ = _operator(jnp.power), _reflected(jnp.power)
    __and__, __rand__ = _operator(jnp.bitwise_and), _reflected(jnp.bitwise_and)
    __or__, __ror__ = _operator(jnp.bitwise_or), _reflected(jnp.bitwise_or)
    __lt__, __le__ = _operator(jnp.less), _operator(jnp.less_equal)
    __gt__, __ge__ = _operator(jnp.greater), _operator(jnp.greater_equal)
    __neg__, __abs__ = _operator(jnp.negative), _operator(jnp.abs)
    __invert__ = _operator(jnp.invert)


Operand = Tensor | bool | int | float


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Operation:
    """One node of the graph. The lowering runs it, and the planner estimates its cost."""

    kind: str  # Such as "elementwise", "contraction" or "repeat".
    inputs: tuple[Tensor, ...] = ()
    # From the inputs' arrays to the outputs' arrays, with axes in shape order. It is None where
    # the lowering supplies the values, as for placeholders, variables and loops.
    function: Callable[..., Any] | None = None
    unsplittable: frozenset[str] = frozenset()  # The dimensions that a layout must leave whole.
    # The function is right on each shard by itself, but XLA would all-gather its inputs.
    per_shard: bool = False
    has_gradient: bool = True
    is_sum: bool = False  # It adds its inputs, so its gradient reads none of them.
    flops: float = 0
    backward_flops: float = 0
    matmul_dtype: str | None = None  # Of a product in 8 bits, whose function gathers its weights.
    name: str = ""

    # These are set when it is added to a graph.
    outputs: tuple[Tensor, ...] = dataclasses.field(init=False)
    block: Block = dataclasses.field(init=False)
    index: int = dataclasses.field(init=False)  # Counts the graph's operations as they are made.
    source: str = dataclasses.field(init=False)  # The model's file and line.
    mesh: str | None = dataclasses.field(init=False)  # From `on_mesh`.

    @property
    def subgraphs(self) -> tuple[Block, ...]:
        """The blocks that it holds, such as the body of a loop."""
        return ()

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name} at {self.source}>"


@dataclasses.dataclass(eq=False)
class Variable:
    """A named array that lasts between steps. `get_variable` makes one, and documents it."""

    name: str
    stack: Shape  # One dimension for each enclosing `repeat`.
    layer_shape: Shape  # The shape that one layer sees.
    dtype: VariableDType
    initializer: Initializer  # Makes one layer.
    trainable: bool
    input_dims: Shape | None  # The dimensions that a kernel sums over, if the model said.
    value: Tensor = dataclasses.field(init=False, repr=False)  # All layers, as they are stored.
    is_frozen: bool = False  # It never changes, so a run saves it only once.
    steering: Callable[[jax.Array, jax.Array], jax.Array] | None = None  # The rule of `steer`.
    # If it holds the codes of a packed kernel: how, and that kernel.
    packing: Packing | None = None
    unpacked: Variable | None = None

    def freeze(self) -> None:
        self.trainable, self.is_frozen = False, True

    @property
    def shape(self) -> Shape:
        """The stored shape, which has the dimensions of the stack first."""
        return self.stack + self.layer_shape

    @property
    def is_stack_of_vectors(self) -> bool:
        """Whether each layer of a `repeat` has a vector or a scalar of it, such as a norm's."""
        return len(self.stack) > 0 and len(self.layer_shape) <= 1

    @property
    def is_kernel(self) -> bool:
        """Whether it is a matrix of weights, and not a bias or the scale of a norm."""
        if self.input_dims is None:
            return len(self.layer_shape) > 1
        return len(self.input_dims) > 0


class Term(NamedTuple):
    """A weighted mean, `total / weight`, kept as sums so that microbatches pool exactly.

    Each sum keeps any batch dimension that the values had, and a dimension for each enclosing loop.
    """

    total: Tensor
    weight: Tensor
    nonzero: Tensor  # The number of weights that are not zero.


@dataclasses.dataclass(eq=False)
class Block:
    """The operations of the whole graph, or of a subgraph such as the body of a loop."""

    graph: Graph
    parent: Block | None = None
    operations: list[Operation] = dataclasses.field(default_factory=list)
    # A subgraph is a function from its parameters to its results.
    parameters: list[Tensor] = dataclasses.field(default_factory=list)
    results: list[Tensor] = dataclasses.field(default_factory=list)
    # The side outputs of `add_loss`, `summary` and `assign`, by name.
    losses: dict[str, list[Term]] = dataclasses.field(default_factory=dict)
    summaries: dict[str, list[Term]] = dataclasses.field(default_factory=dict)
    assignments: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    # For the body of `repeat`: its dimension, and each stacked tensor's slice for one layer.
    stack: Dimension | None = None
    slices: dict[Tensor, Tensor] = dataclasses.field(default_factory=dict)

    @property
    def lineage(self) -> list[Block]:
        """The blocks from the root down to this one."""
        return [*self.parent.lineage, self] if self.parent else [self]

    @property
    def captures(self) -> list[Tensor]:
        """The tensors of enclosing blocks that this one uses, in the order of their first use."""
        inputs = [x for operation in self.operations for x in operation.inputs]
        from_outside = [x for x in inputs + self.results if x.operation.block is not self]
        return list(dict.fromkeys(from_outside))

    def walk(self) -> Iterator[Operation]:
        """Yields each operation, after the operations of any subgraph that it holds."""
        for operation in self.operations:
            for subgraph in operation.subgraphs:
                yield from subgraph.walk()
            yield operation


class Guest(NamedTuple):
    """A second model that is being built into a graph, such as a teacher."""

    scope: str
    dtype: VariableDType
    shares: Callable[[str], bool]  # Whether it reads the first model's variable of this name.


class Graph:
    """Collects the operations and variables that are made inside `with Graph() as graph:`.

    Attributes:
        variable_dtype: The dtypes of every variable that does not state its own.
        variables: The variables, by name.
        placeholders: The inputs, by name.

    >>> with mt.Graph() as graph:
    ...     y = mt.layers.dense(mt.placeholder("x", "batch:8,io:4"), "hidden:16")
    >>> {variable.name: variable.shape for variable in graph.all_variables}
    {'dense/kernel': [io=4, hidden=16], 'dense/bias': [hidden=16]}
    """

    def __init__(self, variable_dtype: VariableDType | None = None) -> None:
        self.variable_dtype = variable_dtype or VariableDType()
        self.root = Block(self)
        self.variables: dict[str, Variable] = {}
        self.placeholders: dict[str, Tensor] = {}
        # The batch dimension under all its names. Random values are drawn row by row along it.
        self.row_dimensions = {BATCH}
        # The block, variable scope and mesh that the next operation gets.
        self.block = self.root
        self.scope = ""
        self.mesh: str | None = None
        self.guest: Guest | None = None
        self._name_counts: collections.Counter[str] = collections.Counter()
        self._operation_count = 0

    @property
    def operations(self) -> list[Operation]:
        """Every operation, those of subgraphs too."""
        return list(self.root.walk())

    @property
    def tensors(self) -> list[Tensor]:
        """The outputs of every operation."""
        return [x for operation in self.root.walk() for x in operation.outputs]

    @property
    def all_variables(self) -> list[Variable]:
        """The variables, in the order they were made. Each has a `name` and a `shape`."""
        return list(self.variables.values())

    @property
    def trainable_variables(self) -> list[Variable]:
        """The variables that an optimizer updates. `mt.gradients` takes them as they are."""
        return [variable for variable in self.variables.values() if variable.trainable]

    @property
    def losses(self) -> dict[str, list[Term]]:
        """The terms that `add_loss` has added, by name."""
        return self.root.losses

    @property
    def summaries(self) -> dict[str, list[Term]]:
        """The terms that `summary` has added, by name."""
        return self.root.summaries

    @property
    def assignments(self) -> dict[str, Tensor]:
        """The new values that `assign` has given, by the variable's name."""
        return self.root.assignments

    def portion(self, operations: list[Operation]) -> Self:
        """A view of some of the root's operations, and of the variables among them."""
        members = set(operations)
        view = copy.copy(self)
        view.root = Block(self, operations=operations)
        view.variables = {
            name: variable
            for name, variable in self.variables.items()
            if variable.value.operation in members
        }
        return view

    def append(self, operation: Operation, block: Block) -> None:
        """Adds an operation to `block`, and records its name and where it came from."""
        self.check_visible(operation.inputs, block)
        if not operation.name:
            operation.name = self.scope + self.unique_name(operation.kind)
        operation.block = block
        operation.index = self._operation_count
        operation.source = caller_line()
        operation.mesh = self.mesh
        self._operation_count += 1
        block.operations.append(operation)

    def check_visible(self, tensors: Iterable[Tensor], block: Block) -> None:
        """Refuses a tensor that was made neither in `block` nor in a block around it."""
        lineage = block.lineage
        for x in tensors:
            if x.operation.block not in lineage:
                place = "a loop body, which must return it" if x.graph is self else "another graph"
                raise UserError(f"{x.name} ({x.operation.source}) belongs to {place}")

    def own_name(self, name: str) -> str:
        """A name in the current scope, as the model that is being built knows it."""
        return (self.scope + name).removeprefix(self.guest.scope if self.guest else "")

    def unique_name(self, name: str) -> str:
        """`name`, then `name_1`, `name_2` and so on, counted within the current scope."""
        count = self._name_counts[self.scope + name]
        self._name_counts[self.scope + name] += 1
        return f"{name}_{count}" if count else name

    def remember_names(self) -> Callable[[], None]:
        """Returns a function that frees the names that `unique_name` has given since this call.

        A layer that is built a second time then finds the variables that it made the first time.
        """
        counts = self._name_counts.copy()

        def restore() -> None:
            self._name_counts = counts

        return restore

    @contextlib.contextmanager
    def subgraph(self, stack: Dimension | None = None) -> Iterator[Block]:
        """Opens a new block inside the current one. Its variables are stacked along `stack`."""
        outer = self.block
        self.block = Block(self, parent=outer, stack=stack)
        try:
            with self:
                yield self.block
        finally:
            self.block = outer

    def __enter__(self) -> Self:
        _open_graphs.set((*_open_graphs.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _open_graphs.set(_open_graphs.get()[:-1])


_open_graphs: contextvars.ContextVar[tuple[Graph, ...]] = contextvars.ContextVar(
    "open_graphs", default=()
)
_prompt_graph = Graph()


def current_graph(*inputs: Tensor) -> Graph:
    """The innermost open graph; else that of the inputs; else the one for work at a prompt."""
    if open_graphs := _open_graphs.get():
        return open_graphs[-1]
    return inputs[0].graph if inputs else _prompt_graph


def ancestors(tensors: Iterable[Tensor], known: Container[Tensor] = ()) -> list[Operation]:
    """The operations needed to compute `tensors` from the `known` ones, in creation order."""
    needed: set[Operation] = set()
    frontier = list(tensors)
    while frontier:
        x = frontier.pop()
        if x not in known and x.operation not in needed:
            needed.add(x.operation)
            frontier.extend(x.operation.inputs)
    return sorted(needed, key=lambda operation: operation.index)


def emit(
    operation: Operation, types: Iterable[tuple[Shape, DTypeLike]], block: Block | None = None
) -> tuple[Tensor, ...]:
    """Adds an operation with outputs of these shapes and dtypes, by default to the open block."""
    block = block or current_graph(*operation.inputs).block
    block.graph.append(operation, block)
    operation.outputs = tuple(
        Tensor(operation, shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in types
    )
    for x in operation.outputs:
        if x.shape.size > _MAX_ELEMENTS:
            raise UserError(
                f"{x.name} {x.shape} ({operation.source}) has more elements than any machine can "
                "hold. Lower the settings that give these sizes."
            )
    return operation.outputs


def apply(
    kind: str,
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    shapes: Sequence[Shape],
    *,
    name: str | None = None,
    unsplittable: Iterable[DimensionLike] = (),
    per_shard: bool = False,
    flops: float | None = None,
) -> tuple[Tensor, ...]:
    """Adds a pure function of arrays to the graph, and returns a tensor for each of `shapes`.

    JAX gives the dtypes. `flops` is by default one for each entry of the largest input or output.
    """
    name = name or kind
    arguments = [jax.ShapeDtypeStruct(x.shape.sizes, x.dtype) for x in inputs]
    types = output_types(name, function, arguments, shapes)
    if flops is None:
        input_shapes = [x.shape for x in inputs]
        flops = max(shape.size for shape in [*shapes, *input_shapes])
    # The backward pass costs about one forward pass for each factor that can have a gradient.
    float_inputs = [x for x in inputs if jnp.issubdtype(x.dtype, jnp.floating)]
    graph = current_graph(*inputs)
    operation = Operation(
        kind=kind,
        name=graph.scope + graph.unique_name(name),
        inputs=tuple(inputs),
        function=function,
        unsplittable=frozenset(map(name_of, unsplittable)),
        per_shard=per_shard,
        flops=flops,
        backward_flops=flops * min(2, len(float_inputs)),
    )
    return emit(operation, types)


def elementwise(
    function: Callable[..., jax.Array], *operands: Operand, name: str | None = None
) -> Tensor:
    """Applies `function` to tensors, which are matched by dimension name, and Python scalars."""
    for operand in operands:
        if not isinstance(operand, Tensor) and np.ndim(operand) > 0:
            raise UserError("an array has no dimension names; wrap it in mt.constant(array, shape)")
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = broadcast_shapes(x.shape for x in tensors)

    def aligned_function(*arrays: jax.Array) -> jax.Array:
        # Each tensor's array takes its place among the operands. Scalars are passed as they are.
        aligned = (align(array, x.shape, shape) for array, x in zip(arrays, tensors, strict=True))
        arguments = [next(aligned) if isinstance(x, Tensor) else x for x in operands]
        return function(*arguments)

    name = name or getattr(function, "__name__", None)
    (result,) = apply("elementwise", aligned_function, tensors, [shape], name=name)
    result.operation.is_sum = function is jnp.add
    return result
