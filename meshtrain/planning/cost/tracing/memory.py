"""The buffers of a step: which ones hold each tensor, and which others XLA makes on the way.

XLA fuses an elementwise operation into its readers. So such a tensor is a view here: it has no
buffer, and keeps the buffers of its sources alive instead. `trace.py` says when each is needed.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from meshtrain.language import Dimension
from meshtrain.language.graph import Operation, Tensor, ancestors
from meshtrain.language.operations.control import Loop, Subgraph
from meshtrain.language.operations.experts.slots import EXPERTS, LaterRounds
from meshtrain.language.variables import variable_of
from meshtrain.lowering.kernels.heavy import InnerArray
from meshtrain.lowering.kernels.operands import TPU_LANES, whole_lanes
from meshtrain.lowering.segments import static_operations
from meshtrain.planning.cost.parts import Buffer, Extent, LoopNest, extent_of
from meshtrain.planning.cost.tracing.program import Program
from meshtrain.planning.cost.tracing.rules import cost_rule


def nest_of_body(subgraph: Subgraph, nest: LoopNest) -> LoopNest:
    """The loops around the body of a subgraph that is itself within `nest`."""
    if isinstance(subgraph, LaterRounds):
        # The experts' load is taken to be even. These then cost no time, but XLA reserves memory.
        always = subgraph.can_happen(ways=1)
        return nest._replace(passes=0, if_split=frozenset([] if always else [EXPERTS]))
    if not isinstance(subgraph, Loop):
        return nest
    stacks = nest.stacks
    if subgraph.body.stack is not None:  # It is a `repeat`.
        stacks |= {subgraph.dim.name}
    return LoopNest(nest.passes * subgraph.dim.size, stacks)


def tensor_like(operation: Operation, entries: int) -> Tensor:
    """An inner array is taken to be split as a tensor with as many entries is, or as the output."""
    tensors = (*operation.outputs, *operation.inputs)
    return next((x for x in tensors if x.shape.size == entries), tensors[0])


class Memory:
    """Makes the buffers of one trace, and knows which of them hold each tensor at present.

    Attributes:
        owner: The outermost operation that is being traced. New buffers are charged to it.
    """

    def __init__(self, program: Program) -> None:
        self.owner: Operation | None = None
        self._program = program
        self._workload = program.workload
        self._buffers: dict[Tensor, tuple[Buffer, ...]] = {}
        self._gradients: dict[Buffer, Buffer] = {}
        self._unfused_copies: dict[Tensor, Buffer] = {}
        self._padded_sizes: dict[Dimension, int] = {}
        for footprint in program.footprints.values():
            self._padded_sizes |= footprint.padded_sizes

    # Tensors and their gradients.

    def allocate(self, x: Tensor, nest: LoopNest, kind: str = "temporaries") -> Buffer:
        """Makes a buffer, which holds `x` from now on."""
        buffer = self._new(x, nest, kind)
        self._buffers[x] = (buffer,)
        return buffer

    def make_view(self, x: Tensor, sources: Iterable[Buffer]) -> None:
        """From now on, whatever reads `x` reads `sources`."""
        self._buffers[x] = tuple(sources)

    def buffers_of(self, tensors: Iterable[Tensor]) -> tuple[Buffer, ...]:
        """The buffers that must be in memory for these tensors to be read, each once."""
        return tuple(dict.fromkeys(buffer for x in tensors for buffer in self._buffers.get(x, ())))

    def gradient(self, buffer: Buffer) -> Buffer:
        """The buffer that holds the gradient of another."""
        if buffer not in self._gradients:
            kind = "gradients" if buffer.kind == "variables" else "temporaries"
            name = f"gradient of {buffer.name}"
            self._gradients[buffer] = dataclasses.replace(buffer, name=name, kind=kind)
        return self._gradients[buffer]

    def gradients_of(self, tensors: Iterable[Tensor]) -> list[Buffer]:
        """The gradients of the tensors that have one. A view's is that of its largest source."""
        gradients = []
        for x in tensors:
            sources = self.buffers_of([x])
            if x in self._workload.active and sources:
                gradients.append(self.gradient(max(sources, key=lambda buffer: buffer.entries)))
        return gradients

    # What operations hold besides their tensors.

    def saved_inside(self, operation: Operation, nest: LoopNest) -> list[Buffer]:
        """What an operation makes inside itself, and holds until its backward pass."""
        if isinstance(operation, Subgraph):
            return self._stacked_residuals(operation, nest)
        arrays = self._program.footprints[operation].saved
        saved = [self._of_inner_array(array, operation, nest) for array in arrays]

        for entries, size in self._program.residuals(operation).intermediates:
            similar = self._new(tensor_like(operation, entries), nest)
            saved.append(dataclasses.replace(similar, bytes=size))
        return saved

    def scratch(self, operation: Operation, nest: LoopNest) -> list[Buffer]:
        """What an operation holds only while it runs, forward or backward."""
        arrays = self._program.footprints[operation].scratch
        return [self._of_inner_array(array, operation, nest) for array in arrays]

    def _stacked_residuals(self, subgraph: Subgraph, nest: LoopNest) -> list[Buffer]:
        """What a loop saves of every pass for the backward pass, stacked along its dimension."""
        if not isinstance(subgraph, Loop) or not self._workload.is_differentiated(subgraph):
            return []
        body_nest = nest_of_body(subgraph, nest)
        of_one_pass = [self._new(x, body_nest) for x in self._program.saved_each_pass(subgraph)]
        for operation in self._program.saving_inside(subgraph):
            of_one_pass += self.saved_inside(operation, body_nest)
        has_policy = self._program.recomputes(subgraph)
        return [
            dataclasses.replace(
                buffer,
                offload="activations" if has_policy and len(buffer.extent.dims) > 1 else None,
                in_transit=1 / subgraph.dim.size,
                kind="activations",
                extent=Extent(buffer.extent.dims | {subgraph.dim.name}),
                bytes=buffer.bytes * subgraph.dim.size,
                when="each tick",
            )
            for buffer in of_one_pass
        ]

    # Copies that the compiler makes.

    def unfused_copy(self, x: Tensor, nest: LoopNest, halo_dims: Iterable[Dimension]) -> Buffer:
        """A real array for the view `x`, which is needed if its halos are sent to other devices."""
        if x not in self._unfused_copies:
            buffer = self._new(x, nest, "activations")
            buffer.if_split = frozenset(dim.name for dim in halo_dims)
            self._unfused_copies[x] = buffer
        return self._unfused_copies[x]

    def hoisted_weights(self, subgraph: Subgraph, nest: LoopNest) -> Iterator[Buffer]:
        """XLA casts a whole stack of weights before its loop. For a pipeline it gathers it too."""
        for stack in subgraph.body.slices:
            assert stack.variable
            dtype = stack.variable.dtype.activation
            cast = self._new(stack, nest)
            cast.bytes = stack.shape.size * dtype.itemsize
            if dtype != stack.dtype:
                yield cast
            yield dataclasses.replace(
                cast,
                extent=Extent(cast.extent.dims, stored=False),
                when="gathered",
                if_split=nest_of_body(subgraph, nest).stacks,
            )

    def frozen_slices(self, subgraph: Subgraph, nest: LoopNest) -> Iterator[Buffer]:
        """Unrolled, each layer of a frozen stack is copied to be gathered, and XLA keeps that."""
        for stack in subgraph.body.slices:
            assert stack.variable
            if stack.variable.is_frozen and stack.dtype == stack.variable.dtype.activation:
                yield dataclasses.replace(self._new(stack, nest), when="gathered")

    def padded_tables(self) -> Iterator[Buffer]:
        """Copies of the embedding tables, with their optimizer state, that a TPU must pad.

        A TPU looks up whole rows of a tile, so it copies a table whose rows have another size.
        """
        if self._program.platform != "tpu":
            return
        operations = self._program.order[self._workload.graph.root]
        independent_of_data = static_operations(operations)
        looked_up = [
            op.inputs[0]
            for op in operations
            if cost_rule(op).looks_up and op.inputs[0].operation in independent_of_data
        ]
        for operation in ancestors(looked_up):
            table = operation.outputs[0]
            if table.variable and len(table.shape) == 2 and table.shape[-1].size % TPU_LANES != 0:
                row_size = table.shape[-1].size
                unpadded_bytes = table.bytes + self._workload.slots.get(table.name, 0)
                padded = self._new(table, LoopNest())
                padded.bytes = unpadded_bytes * whole_lanes(row_size) / row_size
                yield padded

    def _new(self, x: Tensor, nest: LoopNest, kind: str = "temporaries") -> Buffer:
        """A buffer of the size of `x`. An activation is padded as the kernels want it."""
        if variable_of(x):
            padded_entries = x.shape.size
        else:
            padded_entries = math.prod(self._padded_sizes.get(dim, dim.size) for dim in x.shape)
        return Buffer(
            name=f"{x.name} {x.shape}",
            kind=kind,
            extent=extent_of(x),
            bytes=padded_entries * x.dtype.itemsize,
            entries=x.shape.size,
            stacks=nest.stacks,
            if_split=nest.if_split,
            owner=self.owner or x.operation,
        )

    def _of_inner_array(self, array: InnerArray, operation: Operation, nest: LoopNest) -> Buffer:
        return Buffer(
            name=f"{array.name} of {operation.name}",
            kind="temporaries",
            extent=Extent(frozenset(array.shape.names)),
            bytes=array.itemsize * array.shape.size,
            entries=array.shape.size,
            stacks=nest.stacks,
            owner=self.owner,
        )
