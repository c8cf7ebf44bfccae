"""Cuts a graph whose operations lie on several meshes into segments, one `jit` for each."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from meshtrain.language.errors import UserError
from meshtrain.language.graph import Operation, ancestors
from meshtrain.language.operations.differentiation import Gradients
from meshtrain.language.operations.meshes import is_move
from meshtrain.language.tensor import Tensor
from meshtrain.lowering.interpreter import Values
from meshtrain.lowering.lowering import Lowering

# The step, the seed and the rows, on which random values depend.
Moment = tuple[Any, Any, Any]


def levels(
    inputs: Sequence[Sequence[int]], meshes: Sequence[Hashable], late: Sequence[bool]
) -> list[int]:
    """For nodes in order, the most changes of mesh on a path to each.

    The nodes of one level and one mesh can run as one program. A `late` node, such as a weight or a
    constant, joins its first reader instead of making a program of its own.
    """
    level = [0] * len(inputs)
    for node, sources in enumerate(inputs):
        for source in sources:
            level[node] = max(level[node], level[source] + (meshes[source] != meshes[node]))
    latest: dict[int, int] = {}
    for node in reversed(range(len(inputs))):
        if late[node]:
            level[node] = latest.get(node, level[node])
        for source in inputs[node]:
            bound = level[node] - (meshes[source] != meshes[node])
            latest[source] = min(bound, latest.get(source, bound))
    return level


def static_operations(operations: Sequence[Operation]) -> set[Operation]:
    """Those that read only variables and constants."""
    static: set[Operation] = set()
    for operation in operations:
        if operation.kind != "placeholder" and all(x.operation in static for x in operation.inputs):
            static.add(operation)
    return static


def _origin(x: Tensor) -> Tensor:
    """A move is no operation here. It only says how its input is to arrive."""
    return _origin(x.operation.inputs[0]) if is_move(x.operation) else x


class _Segment:
    def __init__(
        self,
        part: Lowering,
        inputs: list[Tensor],
        outputs: list[Tensor],
        varying: set[Tensor],
        check_nans: bool,
    ) -> None:
        self.part, self.inputs, self.outputs = part, inputs, outputs
        self.varied_inputs = [x for x in inputs if _origin(x) in varying]
        self.varied_outputs = [y for y in outputs if y in varying]
        self.input_shardings = [part.sharding(x) for x in inputs]

        def forward(arrays: list[jax.Array], moment: Moment) -> Any:
            given = dict(zip(inputs, arrays, strict=True))

            def of_varied(varied: list[jax.Array]) -> Any:
                values = given | dict(zip(self.varied_inputs, varied, strict=True))
                results = part.interpreter(*moment, check_nans=check_nans).evaluate(outputs, values)
                return [values[y] for y in self.varied_outputs], results

            _, pull_back, results = jax.vjp(
                of_varied, [given[x] for x in self.varied_inputs], has_aux=True
            )
            return results, pull_back

        def backward(pull_back: Any, shares: list[list[jax.Array]]) -> list[jax.Array]:
            zeros = (jnp.zeros(y.shape.sizes, y.dtype) for y in self.varied_outputs)
            return pull_back(list(map(sum, shares, zeros)))[0]

        self.forward = part.jit(forward, out_shardings=([part.sharding(y) for y in outputs], None))
        self.backward = part.jit(
            backward, out_shardings=[part.sharding(x) for x in self.varied_inputs]
        )


@dataclasses.dataclass
class _Differentiation:
    """An `mt.gradients` whose region may lie on several meshes."""

    operation: Gradients
    program: "Program"


class Program:
    """Computes `outputs` from `given`, and their gradients with respect to some of those.

    JAX starts each segment without waiting for the one before, so independent ones overlap.
    """

    def __init__(
        self,
        holder: Callable[[Tensor], Lowering],
        outputs: Sequence[Tensor],
        given: Collection[Tensor],
        with_respect_to: Sequence[Tensor] = (),
        check_nans: bool = False,
    ) -> None:
        self._holder, self._outputs, self._sources = holder, outputs, with_respect_to
        operations = [op for op in ancestors(outputs, given) if not is_move(op)]
        varying = set(with_respect_to)
        for operation in operations:
            if not varying.isdisjoint(map(_origin, operation.inputs)):
                if isinstance(operation, Gradients):
                    raise UserError(f"gradients ({operation.source}) over several meshes have none")
                varying.update(
                    y for y in operation.outputs if jnp.issubdtype(y.dtype, jnp.floating)
                )

        number = {operation: index for index, operation in enumerate(operations)}
        parts = [op if isinstance(op, Gradients) else holder(op.outputs[0]) for op in operations]
        makers = [
            [_origin(x).operation for x in op.inputs if _origin(x) not in given]
            for op in operations
        ]
        static = static_operations(ancestors(outputs))
        level = levels(
            [[number[op] for op in each] for each in makers],
            parts,
            [op in static for op in operations],
        )
        groups: dict[tuple[int, Any], list[Operation]] = collections.defaultdict(list)
        for index in sorted(range(len(operations)), key=level.__getitem__):
            groups[level[index], parts[index]].append(operations[index])

        reads = {
            key: list(
                dict.fromkeys(
                    x
                    for op in group
                    for x in op.inputs
                    if _origin(x).operation not in group or _origin(x) in given
                )
            )
            for key, group in groups.items()
        }
        wanted = {_origin(x) for each in (outputs, *reads.values()) for x in each} - set(given)
        self._steps: list[_Segment | _Differentiation] = []
        for (depth, part), group in groups.items():
            if isinstance(part, Gradients):
                self._steps.append(_Differentiation(part, self._differentiating(part, given)))
            else:
                made = [y for operation in group for y in operation.outputs if y in wanted]
                self._steps.append(_Segment(part, reads[depth, part], made, varying, check_nans))

    def __call__(
        self, values: Values, moment: Moment
    ) -> tuple[list[jax.Array], Callable[..., Any]]:
        """The outputs, and the function from cotangents of some of them to the gradients."""
        values, pull_backs = dict(values), {}
        moments: dict[Lowering, Moment] = {}
        for step in self._steps:
            if isinstance(step, _Differentiation):
                gradients = step.operation
                cotangents = self._fetch(gradients.cotangents, values)
                results = step.program(values, moment)[1](
                    zip(gradients.ys, cotangents, strict=True)
                )
                values |= zip(gradients.outputs, results, strict=True)
                continue
            if step.part not in moments:
                moments[step.part] = jax.device_put(moment, step.part.sharding_of_split({}))
            arrays = jax.device_put([values[_origin(x)] for x in step.inputs], step.input_shardings)
            results, pull_backs[step] = step.forward(arrays, moments[step.part])
            values |= zip(step.outputs, results, strict=True)
        return self._fetch(self._outputs, values), lambda seeds: self._backward(pull_backs, seeds)

    def _backward(self, pull_backs: dict[_Segment, Any], seeds: Any) -> list[jax.Array]:
        shares: dict[Tensor, list[jax.Array]] = collections.defaultdict(list)

        def send(pairs: Any) -> None:
            for x, share in pairs:
                shares[_origin(x)].append(jax.device_put(share, self._sharding(_origin(x))))

        send(seeds)
        while pull_backs:
            segment, pull_back = pull_backs.popitem()
            if any(received := [shares.pop(y, []) for y in segment.varied_outputs]):
                send(zip(segment.varied_inputs, segment.backward(pull_back, received), strict=True))
        return [
            sum(shares[x][1:], shares[x][0])
            if shares[x]
            else jnp.zeros(x.shape.sizes, x.dtype, device=self._sharding(x))
            for x in self._sources
        ]

    def _differentiating(self, gradients: Gradients, given: Collection[Tensor]) -> "Program":
        xs = set(gradients.xs)
        if any(
            is_move(x.operation) or xs & {y for op in ancestors([x]) for y in op.inputs} for x in xs
        ):
            raise UserError(
                f"over several meshes, gradients ({gradients.source}) takes only tensors that "
                "are not moved and do not depend on each other"
            )
        return Program(self._holder, gradients.ys, {*given, *xs}, gradients.xs)

    def _fetch(self, tensors: Sequence[Tensor], values: Values) -> list[jax.Array]:
        return jax.device_put(
            [values[_origin(x)] for x in tensors], list(map(self._sharding, tensors))
        )

    def _sharding(self, x: Tensor) -> jax.NamedSharding:
        return self._holder(x).sharding(x)
