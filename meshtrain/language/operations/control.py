"""Operations that hold a subgraph. Their arguments and results may be any pytrees of tensors."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Block, Operation, caller_line, current_graph
from meshtrain.language.operations.shaping import transpose, unstack
from meshtrain.language.shapes import Dimension, Shape
from meshtrain.language.tensor import Tensor, emit

State = TypeVar("State")


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Subgraph(Operation):
    """Its first inputs are the body's parameters. The others are what the body captures."""

    body: Block
    carried: int = 0  # How many of those parameters are the state of a `Loop`.

    @property
    def subgraphs(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class Loop(Subgraph):
    """The first `carried` parameters and results are the state. The rest are stacked on `dim`."""

    dim: Dimension


@dataclasses.dataclass(eq=False, kw_only=True, repr=False)
class While(Subgraph):
    condition: Block

    @property
    def subgraphs(self) -> tuple[Block, ...]:
        return (self.condition, self.body)


def repeat(block: Callable[..., Any], x: Any, dim: Dimension, inputs: Any = None) -> Any:
    """Applies `block` once for each index of `dim`, each time with variables of its own.

    The variables are stacked along `dim`, and the block is compiled once. With no `inputs`,
    `block(x)` returns the next `x`. With `inputs` (tensors that have `dim`, or just `()`),
    `block(x, slices)` returns `(x, outputs)`, and `repeat` returns the last `x` and the outputs
    stacked along `dim`.
    """
    return _loop("repeat", block, x, dim, inputs)


def scan(step: Callable[..., Any], state: Any, dim: Dimension, inputs: Any = None) -> Any:
    """As `repeat`, but all steps share their variables, as in a recurrent network."""
    return _loop("scan", step, state, dim, inputs)


def _loop(kind: str, function: Callable[..., Any], state: Any, dim: Dimension, inputs: Any) -> Any:
    initial = jax.tree.leaves(state)
    graph = current_graph(*initial)
    stacked = jax.tree.map(lambda x: transpose(x, [dim, *(x.shape - dim)]), inputs)
    with graph.subgraph(stack=dim if kind == "repeat" else None) as body:
        parameters = _parameters(body, state)
        if inputs is None:
            next_state, outputs = function(parameters), None
        else:
            next_state, outputs = function(parameters, _parameters(body, stacked, without=dim))
        carried = _next_state(kind, state, next_state)
        per_pass, structure = jax.tree.flatten((outputs, _side_outputs(body)))
    body.parameters += body.slices.values()
    body.results = [*carried, *per_pass]
    operation = Loop(
        kind=kind,
        inputs=(*initial, *jax.tree.leaves(stacked), *body.slices, *body.captures),
        unsplittable=frozenset([dim.name] if kind == "scan" else []),
        body=body,
        dim=dim,
        carried=len(carried),
    )
    results = emit(
        operation, [*_types(carried), *((Shape(dim) + x.shape, x.dtype) for x in per_pass)]
    )
    state = jax.tree.unflatten(jax.tree.structure(state), results[: len(carried)])
    outputs, (losses, summaries, assignments) = jax.tree.unflatten(
        structure, results[len(carried) :]
    )
    for name, value in assignments.items():
        if dim not in graph.variables[name].stack:
            assignments[name] = unstack(value, dim)[-1]
    _carry_out(graph.block, losses, summaries, assignments)
    return state if inputs is None else (state, outputs)


def while_loop(
    cond_fn: Callable[..., Tensor], body_fn: Callable[..., Sequence[Any]], inputs: Sequence[Any]
) -> list[Any]:
    """`while cond_fn(*state): state = body_fn(*state)`. It has no gradient."""
    state = list(inputs)
    initial = jax.tree.leaves(state)
    graph = current_graph(*initial)
    with graph.subgraph() as condition:
        condition.results = [cond_fn(*_parameters(condition, state))]
    if _types(condition.results) != [(Shape(), bool)]:
        raise UserError(f"a while_loop condition must be one bool, not {condition.results[0]}")
    with graph.subgraph() as body:
        body.results = _next_state("while_loop", state, list(body_fn(*_parameters(body, state))))
    if any((*_side_outputs(condition), *_side_outputs(body))):
        raise UserError(
            f"while_loop ({caller_line()}) cannot carry out assign, summary or add_loss; "
            "keep the value in the loop's state, or use scan"
        )
    operation = While(
        kind="while_loop",
        inputs=(*initial, *condition.captures, *body.captures),
        body=body,
        condition=condition,
    )
    return list(jax.tree.unflatten(jax.tree.structure(state), emit(operation, _types(initial))))


def recompute_grad(fn: Callable[..., State], explicit_inputs: Sequence[Any]) -> State:
    """`fn(*explicit_inputs)`, whose inner values the backward pass computes again."""
    arguments = jax.tree.leaves(explicit_inputs)
    graph = current_graph(*arguments)
    with graph.subgraph() as body:
        outputs = fn(*_parameters(body, list(explicit_inputs)))
    body.results, structure = jax.tree.flatten((outputs, _side_outputs(body)))
    operation = Subgraph(kind="recompute", inputs=(*arguments, *body.captures), body=body)
    outputs, side_outputs = jax.tree.unflatten(structure, emit(operation, _types(body.results)))
    _carry_out(graph.block, *side_outputs)
    return outputs


def _types(tensors: Sequence[Tensor]) -> list[tuple[Shape, Any]]:
    return [(x.shape, x.dtype) for x in tensors]


def _parameters(body: Block, arguments: State, without: Dimension | None = None) -> State:
    def parameter(x: Tensor) -> Tensor:
        shape = x.shape - without if without else x.shape
        body.parameters += emit(Operation(kind="parameter"), [(shape, x.dtype)], body)
        return body.parameters[-1]

    return jax.tree.map(parameter, arguments)


def _next_state(kind: str, state: Any, next_state: Any) -> list[Tensor]:
    """The tensors of `next_state`, which must be like those of `state`, in the same axis order."""

    def types(tree: Any) -> Any:
        return jax.tree.structure(tree), [(set(x.shape), x.dtype) for x in jax.tree.leaves(tree)]

    if types(state) != types(next_state):
        raise UserError(
            f"the body of {kind} ({caller_line()}) must return the shapes and dtypes it is given: "
            f"it got {state} and returned {next_state}"
        )
    return jax.tree.leaves(jax.tree.map(lambda x, y: transpose(y, x.shape), state, next_state))


def _side_outputs(body: Block) -> tuple[dict[str, Any], ...]:
    return body.losses, body.summaries, body.assignments


def _carry_out(
    outer: Block, losses: dict[str, Any], summaries: dict[str, Any], assignments: dict[str, Tensor]
) -> None:
    for collection, additions in ((outer.losses, losses), (outer.summaries, summaries)):
        for name, terms in additions.items():
            collection.setdefault(name, []).extend(terms)
    outer.assignments.update(assignments)
