"""Operations that hold a subgraph. Their arguments and results may be any pytrees of tensors.

The user's function is called once, on stand-ins for its arguments, and its operations become the
body. For `repeat` and `scan`, the tensors line up like this:

    operation.inputs    first state | stacked inputs | stacked variables | captures
    body.parameters     state       | one slice each | one layer each
    body.results        next state  | outputs and side outputs of one pass
    operation.outputs   last state  | the same, stacked along the loop's dimension

Captures are the outer tensors that the body uses. Side outputs are those of `add_loss`, `summary`
and `assign`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from meshtrain.language.errors import UserError, caller_line
from meshtrain.language.graph import Block, Operation, Tensor, Term, current_graph, emit
from meshtrain.language.operations.shaping import transpose, unstack
from meshtrain.language.shapes import Dimension, Shape

State = TypeVar("State")


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Subgraph(Operation):
    """An operation that runs a block.

    Its first inputs are for the body's parameters. The others are what the body captures.
    """

    body: Block
    carried: int = 0  # How many of those parameters are the state of a `Loop`.

    @property
    def subgraphs(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Loop(Subgraph):
    """A `repeat` or a `scan`, which runs its body once for each index of `dim`."""

    dim: Dimension


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class While(Subgraph):
    """A `while_loop`. The condition and the body both take the whole state as their parameters."""

    condition: Block

    @property
    def subgraphs(self) -> tuple[Block, ...]:
        return (self.condition, self.body)


class _SideOutputs(NamedTuple):
    """What a block has collected, as a pytree that can leave it among its results."""

    losses: dict[str, list[Term]]
    summaries: dict[str, list[Term]]
    assignments: dict[str, Tensor]


def repeat(block: Callable[..., Any], x: Any, dim: Dimension, inputs: Any = None) -> Any:
    """Applies `block` once for each index of `dim`, each time with variables of its own.

    This is a stack of layers. The variables are stacked along `dim`, and the block is compiled
    once, so compile time does not grow with depth.

    Args:
        block: With no `inputs`, `block(x)` returns the next `x`. With `inputs`, `block(x, slices)`
            returns `(x, outputs)`.
        x: A tensor or a pytree of them. Its shapes and dtypes must not change.
        inputs: A pytree of tensors that have `dim`. Give `()` to get outputs with no inputs.

    Returns:
        The last `x`. With `inputs`, the last `x` and the outputs, stacked along `dim`.

    >>> x = mt.ones("batch:8,d:4")
    >>> y = mt.repeat(lambda x: x * mt.get_variable("gain", "d:4"), x, mt.Dimension("layers", 3))
    >>> y.shape, y.graph.variables["gain"].shape
    ([batch=8, d=4], [layers=3, d=4])
    """
    return _loop("repeat", block, x, dim, inputs)


def scan(step: Callable[..., Any], state: Any, dim: Dimension, inputs: Any = None) -> Any:
    """Applies `step` once for each index of `dim`, with the same variables each time.

    This is a recurrent network. The arguments and results are those of `repeat`.

    >>> xs = mt.constant([1, 2, 3], "time:3")
    >>> def step(total, x):
    ...     return total + x, 10 * total
    >>> print(*mt.evaluate(mt.scan(step, mt.constant(0), xs.shape["time"], xs)))
    6 [ 0 10 30]
    """
    return _loop("scan", step, state, dim, inputs)


def map_chunks(
    function: Callable[..., Any], dim: Dimension, inputs: Sequence[Tensor], is_loss: bool
) -> Any:
    """`function(*slices)` for each index of `dim`, stacked. No pass saves its inner values.

    With `is_loss`, the outputs are only ever added to the loss, with the last input for weights.
    """
    kind = "loss_chunks" if is_loss else "chunks"
    return _loop(kind, lambda _, slices: ((), function(*slices)), (), dim, inputs)[1]


def _loop(kind: str, function: Callable[..., Any], state: Any, dim: Dimension, inputs: Any) -> Any:
    """Builds a `repeat`, a `scan` or the loop of `map_chunks`."""
    first_state, state_structure = jax.tree.flatten(state)
    graph = current_graph(*first_state)
    stacked_inputs = jax.tree.map(lambda x: transpose(x, [dim, *(x.shape - dim)]), inputs)

    # Build the body.
    with graph.subgraph(stack=dim if kind == "repeat" else None) as body:
        state_parameters = _add_parameters(body, state)
        if inputs is None:
            returned_state = function(state_parameters)
            outputs = None
        else:
            input_slices = _add_parameters(body, stacked_inputs, without=dim)
            returned_state, outputs = function(state_parameters, input_slices)
        next_state = _next_state(kind, state, returned_state)
        pass_outputs, output_structure = jax.tree.flatten((outputs, _side_outputs(body)))
    body.parameters += body.slices.values()
    body.results = [*next_state, *pass_outputs]

    # Add the loop to the block around it.
    stacked_variables = list(body.slices)
    carried = len(next_state)
    operation = Loop(
        kind=kind,
        inputs=(*first_state, *jax.tree.leaves(stacked_inputs), *stacked_variables, *body.captures),
        unsplittable=frozenset([dim.name] if kind != "repeat" else []),
        body=body,
        dim=dim,
        carried=carried,
    )
    stacked_types = [(Shape(dim) + x.shape, x.dtype) for x in pass_outputs]
    results = emit(operation, _types(next_state) + stacked_types)
    last_state = jax.tree.unflatten(state_structure, results[:carried])
    outputs, side_outputs = jax.tree.unflatten(output_structure, results[carried:])

    # A variable that all passes share keeps the last pass's assignment.
    for name, value in side_outputs.assignments.items():
        if dim not in graph.variables[name].stack:
            side_outputs.assignments[name] = unstack(value, dim)[-1]
    _add_side_outputs(graph.block, side_outputs)
    return last_state if inputs is None else (last_state, outputs)


def while_loop(
    cond_fn: Callable[..., Tensor], body_fn: Callable[..., Sequence[Any]], inputs: Sequence[Any]
) -> list[Any]:
    """Runs `while cond_fn(*state): state = body_fn(*state)` from `inputs`, and returns the state.

    It has no gradient, and its body cannot call `assign`, `summary` or `add_loss`.

    >>> (n,) = mt.while_loop(lambda n: n < 100, lambda n: [2 * n], [mt.constant(1)])
    >>> print(mt.evaluate(n))
    128
    """
    state = list(inputs)
    first_state, state_structure = jax.tree.flatten(state)
    graph = current_graph(*first_state)
    with graph.subgraph() as condition:
        condition.results = [cond_fn(*_add_parameters(condition, state))]
    if _types(condition.results) != [(Shape(), bool)]:
        raise UserError(f"a while_loop condition must be one bool, not {condition.results[0]}")
    with graph.subgraph() as body:
        returned_state = list(body_fn(*_add_parameters(body, state)))
        body.results = _next_state("while_loop", state, returned_state)
    if any(_side_outputs(condition)) or any(_side_outputs(body)):
        raise UserError(
            f"while_loop ({caller_line()}) cannot carry out assign, summary or add_loss; "
            "keep the value in the loop's state, or use scan"
        )
    operation = While(
        kind="while_loop",
        inputs=(*first_state, *condition.captures, *body.captures),
        body=body,
        condition=condition,
    )
    results = emit(operation, _types(first_state))
    return list(jax.tree.unflatten(state_structure, results))


def recompute_grad(fn: Callable[..., State], explicit_inputs: Sequence[Any]) -> State:
    """Returns `fn(*explicit_inputs)`, and saves none of its inner values for the backward pass.

    The backward pass computes them again, as under `jax.checkpoint`. That trades time for memory.
    """
    arguments = jax.tree.leaves(explicit_inputs)
    graph = current_graph(*arguments)
    with graph.subgraph() as body:
        outputs = fn(*_add_parameters(body, list(explicit_inputs)))
    body.results, structure = jax.tree.flatten((outputs, _side_outputs(body)))
    operation = Subgraph(kind="recompute", inputs=(*arguments, *body.captures), body=body)
    results = emit(operation, _types(body.results))
    outputs, side_outputs = jax.tree.unflatten(structure, results)
    _add_side_outputs(graph.block, side_outputs)
    return outputs


def _types(tensors: Sequence[Tensor]) -> list[tuple[Shape, Any]]:
    """The shape and dtype of each tensor, as `emit` takes them."""
    return [(x.shape, x.dtype) for x in tensors]


def _add_parameters(body: Block, arguments: State, without: Dimension | None = None) -> State:
    """Gives `body` a parameter like each tensor of `arguments`, less the dimension `without`."""

    def add_parameter(x: Tensor) -> Tensor:
        shape = x.shape if without is None else x.shape - without
        (parameter,) = emit(Operation(kind="parameter"), [(shape, x.dtype)], body)
        body.parameters.append(parameter)
        return parameter

    return jax.tree.map(add_parameter, arguments)


def _next_state(kind: str, state: Any, returned: Any) -> list[Tensor]:
    """Checks that a body returned a pytree like `state`, and lists its tensors.

    Their dimensions may come in any order, and are put in that of `state`.
    """

    def signature(tree: Any) -> Any:
        tensors, structure = jax.tree.flatten(tree)
        return structure, [(set(x.shape), x.dtype) for x in tensors]

    if signature(state) != signature(returned):
        raise UserError(
            f"the body of {kind} ({caller_line()}) must return the shapes and dtypes it is given: "
            f"it got {state} and returned {returned}"
        )
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(returned), strict=True)
    return [transpose(new, old.shape) for old, new in pairs]


def _side_outputs(body: Block) -> _SideOutputs:
    return _SideOutputs(body.losses, body.summaries, body.assignments)


def _add_side_outputs(block: Block, side_outputs: _SideOutputs) -> None:
    """Adds the side outputs of a subgraph to those of the block around it."""
    for name, terms in side_outputs.losses.items():
        block.losses.setdefault(name, []).extend(terms)
    for name, terms in side_outputs.summaries.items():
        block.summaries.setdefault(name, []).extend(terms)
    block.assignments.update(side_outputs.assignments)
