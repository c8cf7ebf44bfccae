"""Walks a training step, forward and then backward, as XLA would run it.

XLA fuses an elementwise operation into its readers, so one with a single large source is a view
here: it has no buffer, and keeps its sources' buffers alive instead. A loop's body is walked once.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from meshtrain.language.errors import check_choice
from meshtrain.language.graph import Operation, ancestors
from meshtrain.language.operations.control import Loop, Subgraph
from meshtrain.language.operations.convolution import Convolution
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.language.shapes import Shape
from meshtrain.language.tensor import Tensor
from meshtrain.language.variables import variable_of
from meshtrain.lowering.kernels.accelerator_kernels import TPU_LANES
from meshtrain.lowering.kernels.attention import KernelName, choose
from meshtrain.lowering.kernels.blockwise import BLOCK_SIZE
from meshtrain.lowering.remat import REMAT_POLICIES, kept_tensors
from meshtrain.lowering.segments import static_operations
from meshtrain.lowering.sharding.layout import Layout, LayoutRules
from meshtrain.planning.cost.exchanges import (
    as_it_is_read,
    backward_exchanges,
    extent_of,
    forward_exchanges,
    span_of,
)
from meshtrain.planning.cost.flops import PRODUCTS
from meshtrain.planning.cost.parts import Buffer, Event, Exchange, Extent, Place, Work
from meshtrain.planning.cost.residuals import Residuals
from meshtrain.planning.cost.schedules import SCHEDULES, ScheduleName
from meshtrain.planning.cost.workload import Workload

_FUSED = ("constant", "elementwise", "random", "reshape")
_UNSPLIT = Layout(Shape(), LayoutRules(), LayoutRules())
_SMALL = 1 / 4  # A source with this share of the entries, or fewer, is only broadcast.


class Trace:
    """The events, work and exchanges of one step under one rematerialisation policy."""

    def __init__(
        self,
        workload: Workload,
        remat: str,
        schedule: ScheduleName,
        platform: str,
        attention: KernelName,
    ) -> None:
        check_choice("remat policy", remat, REMAT_POLICIES)
        check_choice("schedule", schedule, SCHEDULES)
        self.events: list[Event] = []
        self.work: list[Work] = []
        # For each piece of work, its outermost operation, and 0 forward, 1 backward or 2 to update.
        self.work_owners: list[tuple[Operation, int]] = []
        self.exchanges: list[Exchange] = []
        self._owner: tuple[Any, int] = None, 0
        self._load, self._remat = workload, remat
        self._platform, self._attention = platform, attention
        self._order = {b: SCHEDULES[schedule](ops) for b, ops in workload.operations.items()}
        self._sources: dict[Tensor, tuple[Buffer, ...]] = {}
        self._kernels: set[Operation] = set()  # Those that are not fused into their readers.
        self._unfused: dict[Tensor, Buffer] = {}
        self._gradients: dict[Buffer, Buffer] = {}
        self._inner: dict[Operation, list[Buffer]] = {}  # What it holds until its backward pass.

        graph = workload.graph
        # Splash attention wants each head's entries side by side, in whole rows of a tile.
        self._padding = {
            op.function.key_dim: _whole_lanes(op.function.key_dim.size)
            for op in graph.operations
            if isinstance(op.function, PlainAttention) and self._kernel(op) == "splash"
        }
        resident = [
            self._own(variable.value, Place(), "variables") for variable in graph.all_variables
        ]
        resident += [self._own(x, Place(), "activations") for x in graph.placeholders.values()]
        trained = {name: self._sources[graph.variables[name].value][0] for name in workload.slots}
        for name, buffer in trained.items():
            slots = dataclasses.replace(buffer, kind="slots", bytes=workload.slots[name])
            sums = dataclasses.replace(buffer, kind="gradients", when="accumulating")
            resident += [slots, sums]
            traffic = ((buffer.extent, 4 * buffer.bytes + 2 * slots.bytes),)
            self.work.append(Work(Place(once=True), buffer.extent, 0, traffic))
            self.work_owners.append((buffer.owner, 2))
        self._event("start", resident)
        for operation in self._order[graph.root]:
            self._owner = operation, 0
            self._forward([operation], Place())
        for operation in reversed(self._order[graph.root]):
            self._owner = operation, 1
            self._backward([operation], Place())
        gradients = map(self._gradient, trained.values())
        self._event(
            "update",
            [*resident, *gradients, *self._buffers(workload.outputs), *self._padded_tables()],
        )

    @functools.cached_property
    def lives(self) -> dict[Buffer, tuple[int, int]]:
        """For each buffer, the first event that needs it and the one after the last."""
        lives: dict[Buffer, tuple[int, int]] = {}
        for index, event in enumerate(self.events):
            for buffer in event.buffers:
                lives[buffer] = lives.get(buffer, (index,))[0], index + 1
        return lives

    def _forward(self, operations: Sequence[Operation], place: Place) -> None:
        for operation in operations:
            if isinstance(operation, Subgraph):
                self._forward_subgraph(operation, place)
            elif operation.kind not in ("parameter", "placeholder", "variable"):
                self._forward_operation(operation, place)

    def _forward_operation(self, operation: Operation, place: Place) -> None:
        read, y = self._buffers(operation.inputs), operation.outputs[0]
        if operation.kind == "read":
            self._own(y, place).when = "gathered"
        elif operation.kind in _FUSED and sum(b.entries > _SMALL * y.shape.size for b in read) <= 1:
            self._sources |= dict.fromkeys(operation.outputs, read)
        else:
            for x in operation.outputs:
                self._own(x, place)
            self._kernels.add(operation)
            self._add_work(operation, place, operation.flops, passes_over_memory=1)
        self._inner[operation] = (
            [] if operation.kind in _FUSED else self._made_inside(operation, place)
        )
        self._inner[operation] += self._unfused_input(operation, place)
        scratch = self._attention_buffers(operation, place, kept=False)
        self._event(
            operation.name,
            [*read, *self._buffers(operation.outputs), *self._inner[operation], *scratch],
        )
        self.exchanges += forward_exchanges(operation, place, self._load.readers[y])

    def _backward(
        self, operations: Sequence[Operation], place: Place, from_stacks: bool = False
    ) -> None:
        """With `from_stacks`, what the gradients read is in the loop's own stacked buffers."""
        for operation in reversed(operations):
            if self._load.active.isdisjoint(operation.outputs):
                continue
            if isinstance(operation, Subgraph):
                self._backward_subgraph(operation, place)
                continue
            if not operation.inputs:
                continue
            y = operation.outputs[0]
            used = self._gradients_of([*operation.inputs, *operation.outputs])
            if not from_stacks:
                used += self._buffers(self._residuals(operation).tensors)
                used += self._inner[operation]
            used += self._attention_buffers(operation, place, kept=False)
            self._event(f"gradient of {operation.name}", used)
            if operation in self._kernels:
                self._add_work(operation, place, operation.backward_flops, passes_over_memory=2)
            readers = [
                op for op in self._load.readers[y] if not self._load.active.isdisjoint(op.outputs)
            ]
            self.exchanges += backward_exchanges(operation, place, readers, self._platform != "cpu")

    def _forward_subgraph(self, operation: Subgraph, place: Place) -> None:
        body, inside = operation.body, _inside(operation, place)
        used = [y for y in operation.outputs if self._load.readers[y] or y in self._load.outputs]
        self._sources |= dict.fromkeys(operation.outputs, ())
        self._inner[operation] = [
            *self._stacks(operation, inside),
            *self._hoisted(operation, place),
        ]
        held = [*self._buffers(operation.inputs), *self._inner[operation]]
        held += [self._own(y, place) for y in used]
        self._enter(operation, inside)
        self._event(operation.name, held)
        self._forward(self._order[body], inside)
        self._event(f"end of {operation.name}", [*held, *self._buffers(body.results)])
        self._hand_on(operation, inside)

    def _backward_subgraph(self, operation: Subgraph, place: Place) -> None:
        body, inside, kept = operation.body, _inside(operation, place), self._kept(operation)
        carried = operation.carried
        held = [*self._inner[operation], *self._buffers(operation.inputs[carried:])]
        held += self._gradients_of([*operation.inputs, *operation.outputs[carried:]])
        self._event(
            f"gradient of {operation.name}", [*held, *self._gradients_of(operation.outputs)]
        )
        if kept is not None:
            self._enter(operation, inside)
            again = set(self._recomputed(operation, kept))
            for step in self._order[body]:
                if step not in again and step.kind != "parameter":
                    self._inner[step] = []
                    self._sources |= {x: (self._new(x, inside),) for x in step.outputs}
            self._forward([step for step in self._order[body] if step in again], inside)
        self._backward(self._order[body], inside, from_stacks=kept is None)
        self._event(f"end of the gradient of {operation.name}", held)
        self._hand_on(operation, inside)

    def _enter(self, operation: Subgraph, inside: Place) -> None:
        """A loop's state has buffers of its own. Other parameters are views of what is outside."""
        carried = operation.carried
        for index, (x, outer) in enumerate(
            zip(operation.body.parameters, operation.inputs, strict=False)
        ):
            self._sources[x] = (
                (self._new(x, inside),) if index < carried else self._buffers([outer])
            )

    def _hand_on(self, operation: Subgraph, inside: Place) -> None:
        """In a pipeline, the state goes to the next stage at each tick."""
        if isinstance(operation, Loop) and operation.kind == "repeat":
            stages = Extent(frozenset([operation.dim.name]))
            at_ticks = inside._replace(passes=inside.passes / operation.dim.size)
            for x in operation.inputs[: operation.carried]:
                self.exchanges.append(Exchange("permute", at_ticks, extent_of(x), stages, x.bytes))

    def _kept(self, operation: Subgraph) -> frozenset[Tensor] | None:
        return kept_tensors(operation, self._remat) if isinstance(operation, Loop) else frozenset()

    def _wanted(self, operation: Subgraph) -> list[Tensor]:
        """The tensors of the body that its backward pass reads."""
        wanted: list[Tensor] = []
        for step in self._order[operation.body]:
            is_nested = isinstance(step, Subgraph) and not self._load.active.isdisjoint(
                step.outputs
            )
            wanted += step.inputs if is_nested else self._residuals(step).tensors
        return wanted

    def _recomputed(self, operation: Subgraph, kept: frozenset[Tensor]) -> list[Operation]:
        steps = self._order[operation.body]
        # These keep values from inside themselves, and so must run again whoever reads them.
        opaque = [x for s in steps if s.kind in ("attention", "repeat", "scan") for x in s.outputs]
        return ancestors([*self._wanted(operation), *opaque], {*kept, *operation.body.captures})

    def _stacks(self, operation: Subgraph, inside: Place) -> list[Buffer]:
        """What a loop keeps of every pass, for the backward pass."""
        if not isinstance(operation, Loop) or self._load.active.isdisjoint(operation.outputs):
            return []
        body, kept, extra = operation.body, self._kept(operation), []
        saved = set(self._wanted(operation))
        if kept is None:
            extra = [b for step in self._order[body] for b in self._made_inside(step, inside)]
        else:
            saved |= {x for step in self._recomputed(operation, kept) for x in step.inputs}
            saved &= {*kept, *body.parameters[: operation.carried]}
        saved -= {*body.captures, *body.parameters[operation.carried :]}
        varying = set(body.parameters)
        for step in body.operations:  # JAX moves what is the same in every pass out of the loop.
            if step.kind == "random" or not varying.isdisjoint(step.inputs):
                varying.update(step.outputs)
        ordered = (x for step in body.operations for x in step.outputs if x in saved & varying)
        held = dict.fromkeys(as_it_is_read(x, self._load.readers[x]) for x in ordered)
        return [
            dataclasses.replace(
                buffer,
                kind="activations",
                extent=Extent(buffer.extent.dims | {operation.dim.name}),
                bytes=buffer.bytes * operation.dim.size,
                when="each tick",
            )
            for buffer in [*(self._new(x, inside) for x in held), *extra]
        ]

    def _padded_tables(self) -> Iterator[Buffer]:
        """A TPU gathers whole rows of a tile. A table with other rows is copied, with its slots."""
        operations = self._order[self._load.graph.root] if self._platform == "tpu" else []
        static = static_operations(operations)
        tables = [
            op.inputs[0]
            for op in operations
            if op.kind == "gather" and op.inputs[0].operation in static
        ]
        for table in (op.outputs[0] for op in ancestors(tables) if op.kind == "variable"):
            if len(table.shape) == 2 and (row := table.shape[-1].size) % TPU_LANES:
                size = (table.bytes + self._load.slots.get(table.name, 0)) * _whole_lanes(row) / row
                yield dataclasses.replace(self._new(table, Place()), bytes=size)

    def _hoisted(self, operation: Subgraph, place: Place) -> Iterator[Buffer]:
        """XLA casts a whole stack of weights before its loop. For a pipeline it gathers it too."""
        for x in operation.body.slices:
            assert x.variable
            dtype = x.variable.dtype.activation
            cast = dataclasses.replace(self._new(x, place), bytes=x.shape.size * dtype.itemsize)
            yield from [cast] * (dtype != x.dtype)
            whole, stack = Extent(cast.extent.dims), _inside(operation, place).stacks
            yield dataclasses.replace(cast, extent=whole, when="gathered", if_split=stack)

    def _unfused_input(self, operation: Operation, place: Place) -> list[Buffer]:
        """A convolution that exchanges borders cannot compute its input as it reads it."""
        if not isinstance(operation.function, Convolution):
            return []
        x, rank = operation.inputs[0], len(operation.function.windows)
        if x.operation in self._kernels:
            return []
        space = frozenset(x.shape.names[-rank - 1 : -1])
        buffer = dataclasses.replace(self._new(x, place, "activations"), if_split=space)
        return [self._unfused.setdefault(x, buffer)]

    def _made_inside(self, operation: Operation, place: Place) -> list[Buffer]:
        if operation.kind == "attention":
            return self._attention_buffers(operation, place, kept=True)
        if isinstance(operation, Subgraph):
            return self._stacks(operation, _inside(operation, place))
        own = (*operation.outputs, *operation.inputs)
        return [
            dataclasses.replace(
                self._new(next((x for x in own if x.shape.size == n), own[0]), place), bytes=size
            )
            for n, size in self._residuals(operation).inner
        ]

    def _residuals(self, operation: Operation) -> Residuals:
        if operation.kind == "attention" and not self._load.active.isdisjoint(operation.outputs):
            return Residuals((*operation.inputs, *operation.outputs))
        return self._load.residuals(operation)

    def _attention_buffers(self, operation: Operation, place: Place, kept: bool) -> list[Buffer]:
        """The logits: all of them for the plain form, which keeps them, and else a block's."""
        if not isinstance(plain := operation.function, PlainAttention):
            return []
        shape = plain.shapes["q"] - plain.key_dim + plain.memory_length
        kernel = self._kernel(operation)
        if kernel == "blockwise" and not kept:
            shape = shape.resize(plain.length, min(plain.length.size, 2 * BLOCK_SIZE))
        elif kernel != "plain":
            return []
        itemsize = 4 if kept else operation.outputs[0].dtype.itemsize
        extent, size = Extent(frozenset(shape.names)), itemsize * shape.size
        return [
            Buffer(
                f"logits of {operation.name}",
                "temporaries",
                extent,
                size,
                shape.size,
                place.stacks,
                owner=self._owner[0],
            )
        ]

    def _add_work(
        self, operation: Operation, place: Place, flops: float, passes_over_memory: int
    ) -> None:
        tensors = [*(x for x in operation.inputs if self._buffers([x])), *operation.outputs]
        if operation.kind == "gather":  # It reads only the rows that it returns.
            tensors = [*operation.outputs, *operation.outputs]
        traffic = [(extent_of(x), float(x.bytes)) for x in tensors]
        traffic += [
            (b.extent, 2 * b.bytes) for b in self._attention_buffers(operation, place, True)
        ]
        scaled = tuple((extent, passes_over_memory * size) for extent, size in traffic)
        self.work.append(
            Work(place, span_of(operation), flops * (operation.kind in PRODUCTS), scaled)
        )
        self.work_owners.append(self._owner)

    def _kernel(self, operation: Operation) -> str:
        return choose(operation, _UNSPLIT, self._platform, self._attention).name

    def _new(self, x: Tensor, place: Place, kind: str = "temporaries") -> Buffer:
        padded = (
            x.shape.sizes if variable_of(x) else (self._padding.get(d, d.size) for d in x.shape)
        )
        size, owner = math.prod(padded) * x.dtype.itemsize, self._owner[0] or x.operation
        return Buffer(
            f"{x.name} {x.shape}", kind, extent_of(x), size, x.shape.size, place.stacks, owner=owner
        )

    def _own(self, x: Tensor, place: Place, kind: str = "temporaries") -> Buffer:
        is_outermost = place == Place() and kind == "temporaries" and x.operation.kind != "read"
        self._sources[x] = (self._new(x, place, "activations" if is_outermost else kind),)
        return self._sources[x][0]

    def _buffers(self, tensors: Iterable[Tensor]) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(b for x in tensors for b in self._sources.get(x, ())))

    def _gradient(self, buffer: Buffer) -> Buffer:
        kind = "gradients" if buffer.kind == "variables" else "temporaries"
        new = dataclasses.replace(buffer, name=f"gradient of {buffer.name}", kind=kind)
        return self._gradients.setdefault(buffer, new)

    def _gradients_of(self, tensors: Iterable[Tensor]) -> list[Buffer]:
        """A view's gradient is that of its largest source."""
        sources = (self._buffers([x]) for x in tensors if x in self._load.active)
        return [self._gradient(max(each, key=lambda b: b.entries)) for each in sources if each]

    def _event(self, name: str, buffers: Iterable[Buffer]) -> None:
        self.events.append(Event(name, tuple(buffers)))


def _inside(operation: Subgraph, place: Place) -> Place:
    if not isinstance(operation, Loop):
        return place
    stacks = place.stacks | ({operation.dim.name} if operation.kind == "repeat" else set())
    return Place(place.passes * operation.dim.size, stacks)


def _whole_lanes(size: int) -> int:
    return -(-size // TPU_LANES) * TPU_LANES
