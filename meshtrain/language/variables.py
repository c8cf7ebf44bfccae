"""Variables, which a model's training, evaluation and decoding graphs share by name."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.typing import DTypeLike

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Block, Operation, VariableDType, current_graph
from meshtrain.language.operations.shaping import transpose
from meshtrain.language.shapes import Dimensions, Shape, ShapeLike
from meshtrain.language.tensor import Tensor, emit

# As in `jax.nn.initializers`: (key, sizes, dtype) -> array.
Initializer = Callable[[jax.Array, Any, Any], jax.Array]


@dataclasses.dataclass(eq=False)
class Variable:
    name: str
    stack: Shape  # One dimension for each enclosing `repeat`.
    layer_shape: Shape
    dtype: VariableDType
    initializer: Initializer  # Makes one layer.
    trainable: bool
    input_dims: Shape | None
    value: Tensor = dataclasses.field(init=False, repr=False)  # The whole stack, at rest.

    @property
    def shape(self) -> Shape:
        return self.stack + self.layer_shape

    @property
    def is_kernel(self) -> bool:
        """False for a bias or the scale of a norm."""
        return len(self.layer_shape) > 1 if self.input_dims is None else bool(self.input_dims)


@contextlib.contextmanager
def variable_scope(name: str | None, default_name: str = "scope") -> Iterator[None]:
    """Puts `name/` before the names of variables. Entering a name again shares its variables.

    With no name, the scope is a new one: `default_name`, then `default_name_1`, and so on.
    """
    graph = current_graph()
    outer = graph.scope
    graph.scope += f"{name or graph.unique_name(default_name)}/"
    try:
        yield
    finally:
        graph.scope = outer


def get_variable(
    name: str,
    shape: ShapeLike,
    dtype: VariableDType | DTypeLike | None = None,
    initializer: Initializer | None = None,
    trainable: bool = True,
    *,
    input_dims: Dimensions | None = None,
) -> Tensor:
    """The value, in its activation type, of a variable that is made on first use.

    `input_dims` are the adjacent dimensions that a kernel sums over; a bias has none. Adafactor
    and weight decay go by them. The default initializer is normal, with a variance of one over
    their size (if not given, that of all dimensions but the last).
    """
    graph, shape = current_graph(), Shape(shape)
    name = graph.scope + name
    stack = Shape([block.stack for block in graph.block.lineage if block.stack])
    if dtype is None:
        dtype = graph.variable_dtype
    elif not isinstance(dtype, VariableDType):
        dtype = VariableDType(dtype)

    if name not in graph.variables:
        inputs = None if input_dims is None else shape.select(input_dims)
        fan_in = Shape(shape.dims[:-1] or shape.dims if inputs is None else inputs).size
        initializer = initializer or jax.nn.initializers.normal(fan_in**-0.5)
        variable = Variable(name, stack, shape, dtype, initializer, trainable, inputs)
        operation = Operation(kind="variable", name=name)
        (variable.value,) = emit(operation, [(variable.shape, dtype.slice)], graph.root)
        variable.value.variable = graph.variables[name] = variable

    variable = graph.variables[name]
    if (variable.shape, variable.dtype) != (stack + shape, dtype):
        raise UserError(
            f"variable {name} was made as {variable.shape} {variable.dtype.master} "
            f"({variable.value.operation.source}) and is asked for as {stack + shape} "
            f"{dtype.master}; give one of them another name or scope"
        )
    stored = _layer_slice(variable.value, graph.block)
    return emit(Operation(kind="read", name=name, inputs=(stored,)), [(shape, dtype.activation)])[0]


def _layer_slice(stored: Tensor, block: Block) -> Tensor:
    """The part of a stacked variable that belongs to the current layer of each `repeat`."""
    for body in block.lineage:
        if body.stack is None:
            continue
        if stored not in body.slices:
            operation = Operation(kind="parameter", name=stored.name)
            (part,) = emit(operation, [(stored.shape - body.stack, stored.dtype)], body)
            part.variable, body.slices[stored] = stored.variable, part
        stored = body.slices[stored]
    return stored


def variable_of(x: Tensor) -> Variable | None:
    """The variable that `x` holds, if `x` came from `get_variable`."""
    return x.operation.inputs[0].variable if x.operation.kind == "read" else x.variable


def assign(variable: Tensor, value: Tensor) -> None:
    """Gives a variable a new value at the end of the step. The last assignment wins."""
    target = variable_of(variable)
    if target is None or target.trainable:
        raise UserError(f"assign needs a variable made with trainable=False, not {variable}")
    current_graph(value).block.assignments[target.name] = transpose(value, variable.shape)
