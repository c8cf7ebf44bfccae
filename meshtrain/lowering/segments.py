"""Runs a graph whose operations lie on several meshes, as a chain of compiled segments.

One `jit` can use only one mesh. So each operation gets a level: the most changes of mesh on any
path to it. The operations of one level and one mesh are a segment, and a segment is one `jit`.

    operation            mesh    level
    ids = x % 100        main    0       segment 1
    dense = tanh(x)      main    0       segment 1
    rows = table[ids]    table   1       segment 2
    y = dense + rows     main    2       segment 3

A segment reads only from lower levels, so the forward pass runs the segments in order of level.
`jax.device_put` carries each segment's inputs to its mesh. JAX starts a segment without waiting
for the one before, so independent segments overlap.

No `jax.grad` can span the chain, so the backward pass is written out here. Each segment returns its
own `jax.vjp` pull-back with its outputs. The pull-backs run in reverse order, and a tensor that
several segments read gets the sum of their cotangents.

An `mt.move` runs nothing. It only says how its input is to be sharded when it arrives.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Operation, Tensor, ancestors
from meshtrain.language.meshes import is_move
from meshtrain.language.operations.differentiation import Gradients
from meshtrain.lowering.interpreter import Values
from meshtrain.lowering.lowering import Lowering
from meshtrain.lowering.rules import lowering_rule

Cotangents = Iterable[tuple[Tensor, jax.Array]]  # Each array has the shape of its tensor.


class RandomInputs(NamedTuple):
    """All that random values depend on. Every segment is given them."""

    step: Any
    seed: Any
    rows: jax.Array | None  # [batch]: each row's index in the global batch.


def levels(
    inputs: Sequence[Sequence[int]], meshes: Sequence[Hashable], late: Sequence[bool]
) -> list[int]:
    """For each node, the most changes of mesh on a path to it. Nodes come after their inputs.

    Args:
        inputs: For each node, the numbers of the nodes that it reads.
        meshes: For each node, its mesh.
        late: For each node, whether it takes the highest level that its readers allow. A weight or
            a constant thus joins its first reader, and does not make a segment of its own.
    """

    def changes(source: int, reader: int) -> int:
        return 0 if meshes[source] == meshes[reader] else 1

    level = [0] * len(inputs)
    for node, sources in enumerate(inputs):
        for source in sources:
            level[node] = max(level[node], level[source] + changes(source, node))

    highest_allowed: dict[int, int] = {}  # For each node that has a reader.
    for node in reversed(range(len(inputs))):
        if late[node] and node in highest_allowed:
            level[node] = highest_allowed[node]
        for source in inputs[node]:
            limit = level[node] - changes(source, node)
            highest_allowed[source] = min(limit, highest_allowed.get(source, limit))
    return level


def static_operations(operations: Sequence[Operation]) -> set[Operation]:
    """The operations that depend only on variables and constants, and not on the batch."""
    static: set[Operation] = set()
    for operation in operations:
        is_input = lowering_rule(operation).is_input
        if not is_input and all(x.operation in static for x in operation.inputs):
            static.add(operation)
    return static


class Program:
    """Computes `outputs` from the `fed` tensors, and their gradients with respect to some of those.

    Args:
        part_of: Gives the lowering of the mesh that a tensor is on.
    """

    def __init__(
        self,
        part_of: Callable[[Tensor], Lowering],
        outputs: Sequence[Tensor],
        fed: Collection[Tensor],
        with_respect_to: Sequence[Tensor] = (),
        check_nans: bool = False,
    ) -> None:
        self._part_of = part_of
        self._outputs = outputs
        self._with_respect_to = with_respect_to

        operations = [op for op in ancestors(outputs, fed) if not is_move(op)]
        active = _active_tensors(operations, with_respect_to)
        groups = self._group_by_segment(operations, fed)
        group_inputs = [_inputs_from_outside(group, fed) for group in groups]

        # A segment returns only what another segment reads, or the program returns.
        needed = {_before_moves(y) for y in outputs}
        for inputs in group_inputs:
            needed.update(_before_moves(x) for x in inputs)
        needed.difference_update(fed)

        self._chain: list[_Segment | _GradientsCall] = []
        for group, inputs in zip(groups, group_inputs, strict=True):
            first = group[0]
            if isinstance(first, Gradients):
                self._chain.append(_GradientsCall(first, self._gradients_program(first, fed)))
            else:
                results = [y for operation in group for y in operation.outputs if y in needed]
                part = part_of(first.outputs[0])
                self._chain.append(_Segment(part, inputs, results, active, check_nans))

    def __call__(
        self, fed_values: Values, random_inputs: RandomInputs
    ) -> tuple[list[jax.Array], Callable[[Cotangents], list[jax.Array]]]:
        """Runs the forward pass. Returns the outputs, and the function that runs the backward pass.

        That function takes cotangents of some outputs, and may be called once.
        """
        values = dict(fed_values)
        pull_backs: dict[_Segment, Any] = {}
        random_inputs_on: dict[Lowering, RandomInputs] = {}  # Sent to each mesh once.
        for link in self._chain:
            if isinstance(link, _GradientsCall):
                gradients = self._run_gradients(link, values, random_inputs)
                values.update(zip(link.operation.outputs, gradients, strict=True))
                continue
            if link.part not in random_inputs_on:
                replicated = link.part.sharding_of_split({})
                random_inputs_on[link.part] = jax.device_put(random_inputs, replicated)
            arrays = [values[_before_moves(x)] for x in link.inputs]
            arrays = jax.device_put(arrays, link.input_shardings)
            results, pull_backs[link] = link.forward(arrays, random_inputs_on[link.part])
            values.update(zip(link.outputs, results, strict=True))

        def backward(cotangents: Cotangents) -> list[jax.Array]:
            return self._backward(pull_backs, cotangents)

        return self._fetch(self._outputs, values), backward

    def _backward(
        self, pull_backs: "dict[_Segment, Any]", output_cotangents: Cotangents
    ) -> list[jax.Array]:
        """The gradient of each tensor of `with_respect_to`."""
        # For each tensor, a cotangent from each of its readers so far, on the tensor's own mesh.
        received: dict[Tensor, list[jax.Array]] = collections.defaultdict(list)

        def send(cotangents: Cotangents) -> None:
            for x, cotangent in cotangents:
                source = _before_moves(x)
                received[source].append(jax.device_put(cotangent, self._sharding(source)))

        send(output_cotangents)
        while pull_backs:
            # The last segment comes first. Dropping its pull-back frees its saved activations.
            segment, pull_back = pull_backs.popitem()
            cotangents = [received.pop(y, []) for y in segment.active_outputs]
            if any(cotangents):
                input_cotangents = segment.backward(pull_back, cotangents)
                send(zip(segment.active_inputs, input_cotangents, strict=True))
        return [self._total(x, received[x]) for x in self._with_respect_to]

    def _total(self, x: Tensor, cotangents: Sequence[jax.Array]) -> jax.Array:
        if not cotangents:
            return jnp.zeros(x.shape.sizes, x.dtype, device=self._sharding(x))
        return sum(cotangents[1:], start=cotangents[0])

    def _group_by_segment(
        self, operations: Sequence[Operation], fed: Collection[Tensor]
    ) -> list[list[Operation]]:
        """The operations of each segment, with the segments in order of level."""
        number_of = {operation: number for number, operation in enumerate(operations)}
        inputs: list[list[int]] = []
        meshes: list[Hashable] = []
        for operation in operations:
            sources = [_before_moves(x) for x in operation.inputs]
            inputs.append([number_of[x.operation] for x in sources if x not in fed])
            # An `mt.gradients` counts as a mesh of its own, so that it is alone in its group.
            is_gradients = isinstance(operation, Gradients)
            meshes.append(operation if is_gradients else self._part_of(operation.outputs[0]))
        static = static_operations(ancestors(self._outputs))
        level = levels(inputs, meshes, late=[operation in static for operation in operations])

        groups: dict[tuple[int, Hashable], list[Operation]] = collections.defaultdict(list)
        for number in sorted(range(len(operations)), key=lambda number: level[number]):
            groups[level[number], meshes[number]].append(operations[number])
        return list(groups.values())

    def _gradients_program(self, gradients: Gradients, fed: Collection[Tensor]) -> "Program":
        """The program that computes the `ys` of an `mt.gradients` again, from its `xs`."""
        xs = set(gradients.xs)
        for x in xs:
            upstream = {source for operation in ancestors([x]) for source in operation.inputs}
            if is_move(x.operation) or xs & upstream:
                raise UserError(
                    f"over several meshes, gradients ({gradients.source}) takes only tensors that "
                    "are not moved and do not depend on each other"
                )
        return Program(self._part_of, gradients.ys, {*fed, *xs}, gradients.xs)

    def _run_gradients(
        self, call: "_GradientsCall", values: Values, random_inputs: RandomInputs
    ) -> list[jax.Array]:
        cotangents = self._fetch(call.operation.cotangents, values)
        _, backward = call.program(values, random_inputs)
        return backward(zip(call.operation.ys, cotangents, strict=True))

    def _fetch(self, tensors: Sequence[Tensor], values: Values) -> list[jax.Array]:
        """The value of each tensor, on its own mesh."""
        arrays = [values[_before_moves(x)] for x in tensors]
        return jax.device_put(arrays, [self._sharding(x) for x in tensors])

    def _sharding(self, x: Tensor) -> jax.NamedSharding:
        return self._part_of(x).sharding(x)


class _Segment:
    """Operations on one mesh, as a compiled `forward` and a compiled `backward`.

    Only the `active` tensors, which depend on what is being differentiated, have cotangents.
    """

    def __init__(
        self,
        part: Lowering,
        inputs: list[Tensor],
        outputs: list[Tensor],
        active: set[Tensor],
        check_nans: bool,
    ) -> None:
        self.part = part
        self.inputs = inputs
        self.outputs = outputs
        self.active_inputs = [x for x in inputs if _before_moves(x) in active]
        self.active_outputs = [y for y in outputs if y in active]
        self.input_shardings = [part.sharding(x) for x in inputs]

        def forward(arrays: list[jax.Array], random_inputs: RandomInputs) -> Any:
            """From an array for each input, to one for each output and the pull-back."""
            input_values = dict(zip(inputs, arrays, strict=True))

            def differentiable(active_arrays: list[jax.Array]) -> Any:
                values = input_values | dict(zip(self.active_inputs, active_arrays, strict=True))
                interpreter = part.interpreter(*random_inputs, check_nans=check_nans)
                results = interpreter.evaluate(outputs, values)
                return [values[y] for y in self.active_outputs], results

            active_arrays = [input_values[x] for x in self.active_inputs]
            _, pull_back, results = jax.vjp(differentiable, active_arrays, has_aux=True)
            return results, pull_back

        def backward(pull_back: Any, cotangents: list[list[jax.Array]]) -> list[jax.Array]:
            """From a list of cotangents for each active output, to one for each active input."""
            totals = [
                sum(from_readers, start=jnp.zeros(y.shape.sizes, y.dtype))
                for y, from_readers in zip(self.active_outputs, cotangents, strict=True)
            ]
            (input_cotangents,) = pull_back(totals)
            return input_cotangents

        output_shardings = [part.sharding(y) for y in outputs]
        cotangent_shardings = [part.sharding(x) for x in self.active_inputs]
        # XLA chooses the shardings of the activations that the pull-back holds.
        self.forward = part.jit(forward, out_shardings=(output_shardings, None))
        self.backward = part.jit(backward, out_shardings=cotangent_shardings)


@dataclasses.dataclass
class _GradientsCall:
    """An `mt.gradients` in the graph. Its region may span meshes, so it has its own program."""

    operation: Gradients
    program: Program


def _before_moves(x: Tensor) -> Tensor:
    """The tensor that holds the value of `x`: `x` itself, unless it is the result of a move."""
    while is_move(x.operation):
        x = x.operation.inputs[0]
    return x


def _active_tensors(
    operations: Sequence[Operation], with_respect_to: Sequence[Tensor]
) -> set[Tensor]:
    """The tensors of `with_respect_to`, and the floating-point tensors that depend on them."""
    active = set(with_respect_to)
    for operation in operations:
        if any(_before_moves(x) in active for x in operation.inputs):
            if isinstance(operation, Gradients):
                raise UserError(f"gradients ({operation.source}) over several meshes have none")
            active.update(y for y in operation.outputs if jnp.issubdtype(y.dtype, jnp.floating))
    return active


def _inputs_from_outside(group: Sequence[Operation], fed: Collection[Tensor]) -> list[Tensor]:
    """The tensors that these operations read and do not compute themselves, each once."""
    inputs = []
    for operation in group:
        for x in operation.inputs:
            source = _before_moves(x)
            if source in fed or source.operation not in group:
                inputs.append(x)
    return list(dict.fromkeys(inputs))
