"""The graph: a list of operations over named shapes that knows no mesh."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import dataclasses
import inspect
import os
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax.numpy as jnp

from meshtrain.language.errors import UserError
from meshtrain.language.shapes import Dimension

if TYPE_CHECKING:
    from meshtrain.language.tensor import Tensor
    from meshtrain.language.variables import Variable

BATCH = "batch"


@dataclasses.dataclass(frozen=True)
class VariableDType:
    """A variable's type in the checkpoint, on the device and in arithmetic.

    A type that is left out is the one before it.
    """

    master: Any = "float32"
    slice: Any = None
    activation: Any = None

    def __post_init__(self) -> None:
        dtype = None
        for field in ("master", "slice", "activation"):
            given = getattr(self, field)
            dtype = jnp.dtype(dtype if given is None else given)
            object.__setattr__(self, field, dtype)


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Operation:
    """One step of a computation.

    `function` maps the inputs' arrays to the outputs' arrays, with axes in shape order. It is
    None where the lowering supplies the values: inputs, variables, and operations that hold a
    subgraph. `per_shard` marks a function that is right on any part of its inputs, and whose inputs
    XLA would gather all the same.
    """

    kind: str
    inputs: tuple[Tensor, ...] = ()
    function: Callable[..., Any] | None = None
    unsplittable: frozenset[str] = frozenset()
    per_shard: bool = False
    has_gradient: bool = True
    flops: float = 0
    backward_flops: float = 0
    name: str = ""
    outputs: tuple[Tensor, ...] = dataclasses.field(init=False)
    block: Block = dataclasses.field(init=False)
    index: int = dataclasses.field(init=False)
    source: str = dataclasses.field(init=False)
    mesh: str | None = dataclasses.field(init=False)

    @property
    def subgraphs(self) -> tuple[Block, ...]:
        return ()

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name} at {self.source}>"


class Term(NamedTuple):
    """A weighted mean, kept as sums so that microbatches and batches pool exactly.

    Each keeps the batch dimension, if the values had one, and a dimension for each enclosing loop.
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
    parameters: list[Tensor] = dataclasses.field(default_factory=list)
    results: list[Tensor] = dataclasses.field(default_factory=list)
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
        """The tensors of enclosing blocks that this one uses."""
        used = [*(x for operation in self.operations for x in operation.inputs), *self.results]
        return list(dict.fromkeys(x for x in used if x.operation.block is not self))

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            for subgraph in operation.subgraphs:
                yield from subgraph.walk()
            yield operation


class Graph:
    """Collects the operations made inside `with Graph() as graph:`.

    `variable_dtype` is the type of every variable that does not state its own.
    """

    def __init__(self, variable_dtype: VariableDType | None = None) -> None:
        self.variable_dtype = variable_dtype or VariableDType()
        self.root = self.block = Block(self)
        self.variables: dict[str, Variable] = {}
        self.placeholders: dict[str, Tensor] = {}
        # The batch dimension under all its names. Random values are drawn row by row along it.
        self.row_dimensions = {BATCH}
        self.scope = ""
        self.mesh: str | None = None
        self._name_counts: collections.Counter[str] = collections.Counter()
        self._operation_count = 0

    @property
    def operations(self) -> list[Operation]:
        """Every operation, those of subgraphs too."""
        return list(self.root.walk())

    @property
    def tensors(self) -> list[Tensor]:
        return [x for operation in self.root.walk() for x in operation.outputs]

    @property
    def all_variables(self) -> list[Variable]:
        return list(self.variables.values())

    @property
    def trainable_variables(self) -> list[Variable]:
        return [variable for variable in self.variables.values() if variable.trainable]

    @property
    def losses(self) -> dict[str, list[Term]]:
        return self.root.losses

    @property
    def summaries(self) -> dict[str, list[Term]]:
        return self.root.summaries

    @property
    def assignments(self) -> dict[str, Tensor]:
        return self.root.assignments

    def portion(self, operations: list[Operation]) -> Self:
        """A view of some of the outermost operations, and of the variables among them."""
        view, members = copy.copy(self), set(operations)
        view.root = Block(self, operations=operations)
        view.variables = {k: v for k, v in self.variables.items() if v.value.operation in members}
        return view

    def append(self, operation: Operation, block: Block) -> None:
        self.check_visible(operation.inputs, block)
        operation.name = operation.name or self.scope + self.unique_name(operation.kind)
        operation.block, operation.index = block, self._operation_count
        operation.source, operation.mesh = caller_line(), self.mesh
        self._operation_count += 1
        block.operations.append(operation)

    def check_visible(self, tensors: Iterable[Tensor], block: Block) -> None:
        lineage = block.lineage
        for x in tensors:
            if x.operation.block not in lineage:
                place = "a loop body, which must return it" if x.graph is self else "another graph"
                raise UserError(f"{x.name} ({x.operation.source}) belongs to {place}")

    def unique_name(self, name: str) -> str:
        """`name`, then `name_1`, `name_2` and so on, counted within the current scope."""
        count = self._name_counts[self.scope + name]
        self._name_counts[self.scope + name] += 1
        return f"{name}_{count}" if count else name

    @contextlib.contextmanager
    def subgraph(self, stack: Dimension | None = None) -> Iterator[Block]:
        outer, self.block = self.block, Block(self, self.block, stack=stack)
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


_LIBRARY_MODULES = ("meshtrain.language", "meshtrain.layers", "contextlib", "jax.")


def caller_line() -> str:
    """The file and line of the model code that is calling into the language."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARY_MODULES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "?"
