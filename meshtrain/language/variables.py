"""Makes and reads variables, which a model's training, evaluation and decoding graphs share.

A model sees the last of up to three tensors. Inside `repeat` over `layers`, they are:

    operation "variable"    [layers, d_model, d_ff]    as it is stored, in the root block
    operation "parameter"   [d_model, d_ff]            one layer's slice, in the loop's body
    operation "read"        [d_model, d_ff]            that slice in the activation dtype
"""

import contextlib
from collections.abc import Iterator

import jax
from jax.typing import DTypeLike

from meshtrain.language.dtypes import VariableDType
from meshtrain.language.errors import UserError
from meshtrain.language.graph import (
    Block,
    Graph,
    Initializer,
    Operation,
    Tensor,
    Variable,
    current_graph,
    emit,
)
from meshtrain.language.shapes import Dimensions, Shape, ShapeLike


@contextlib.contextmanager
def variable_scope(name: str | None, default_name: str = "scope") -> Iterator[None]:
    """Puts `name/` before the names of variables. Entering a name again shares its variables.

    With no name, the scope is a new one: `default_name`, then `default_name_1`, and so on.

    >>> with mt.variable_scope("encoder"):
    ...     mt.get_variable("w", "d_model:4").name
    'encoder/w'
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
    """Reads a variable in its activation dtype, and makes the variable if its name is new.

    Args:
        name: Its name within the current `variable_scope`.
        shape: Its shape. Inside `repeat`, this is the shape of one layer.
        dtype: By default, the graph's `variable_dtype`.
        initializer: A function `(key, sizes, dtype)`, as in `jax.nn.initializers`. The default is
            normal, with a variance of one over the fan-in: the size of `input_dims`, or else of
            all dimensions but the last.
        trainable: If False, the optimizer leaves it alone, and `assign` may change it.
        input_dims: The adjacent dimensions that a kernel sums over, or `()` for a bias. Adafactor
            and weight decay go by them.

    >>> mt.get_variable("w", "d_model:4,d_ff:16")
    <Tensor w [d_model=4, d_ff=16] float32>
    """
    graph = current_graph()
    shape = Shape(shape)
    name, usual_dtype = graph.own_name(name), graph.variable_dtype
    if (guest := graph.guest) and not (trainable and guest.shares(name)):
        name, usual_dtype = guest.scope + name, guest.dtype
    stack = Shape([block.stack for block in graph.block.lineage if block.stack])
    if dtype is None:
        dtype = usual_dtype
    elif not isinstance(dtype, VariableDType):
        dtype = VariableDType(dtype)

    if name not in graph.variables:
        inputs = None if input_dims is None else shape.select(input_dims)
        initializer = initializer or jax.nn.initializers.normal(_fan_in(shape, inputs) ** -0.5)
        _add_variable(graph, Variable(name, stack, shape, dtype, initializer, trainable, inputs))

    variable = graph.variables[name]
    if variable.shape != stack + shape or variable.dtype != dtype:
        raise UserError(
            f"variable {name} was made as {variable.shape} {variable.dtype.master} "
            f"({variable.value.operation.source}) and is asked for as {stack + shape} "
            f"{dtype.master}; give one of them another name or scope"
        )
    stored = _layer_slice(variable.value, graph.block)
    read = Operation(kind="read", name=name, inputs=(stored,))
    return emit(read, [(shape, dtype.activation)])[0]


def variable_of(x: Tensor) -> Variable | None:
    """The variable that `x` holds, if `x` is any of the three tensors of a variable."""
    if x.operation.kind == "read":
        return x.operation.inputs[0].variable
    return x.variable


def _fan_in(shape: Shape, input_dims: Shape | None) -> int:
    """The number of inputs that each output of a kernel sums."""
    if input_dims is not None:
        return input_dims.size
    if len(shape) > 1:
        return Shape(shape.dims[:-1]).size
    return shape.size


def _add_variable(graph: Graph, variable: Variable) -> None:
    """Registers a new variable, and puts its stored value in the root block."""
    operation = Operation(kind="variable", name=variable.name)
    (variable.value,) = emit(operation, [(variable.shape, variable.dtype.slice)], graph.root)
    variable.value.variable = variable
    graph.variables[variable.name] = variable


def _layer_slice(stored: Tensor, block: Block) -> Tensor:
    """The part of a stacked variable that belongs to the current layer of each `repeat`."""
    for body in block.lineage:
        if body.stack is None:
            continue
        if stored not in body.slices:
            operation = Operation(kind="parameter", name=stored.name)
            (layer,) = emit(operation, [(stored.shape - body.stack, stored.dtype)], body)
            layer.variable = stored.variable
            body.slices[stored] = layer
        stored = body.slices[stored]
    return stored
