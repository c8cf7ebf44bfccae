"""The cost model: estimates of a step's peak memory and time, under many layouts at once.

Tensors have named dimensions. A layout says which axes of the device mesh split which dimensions.
The input here is a `Trace`. It lists the parts of one training step (the forward pass, the backward
pass and the optimizer) at full size, with no layout in mind:

    buffers     arrays, each with its bytes and the events, about one a kernel, at which it is live
    work        kernels, each with its FLOPs and the bytes that it reads and writes
    exchanges   tensors that need a collective if the layout splits certain dimensions

Each part has an `Extent`, the set of its dimensions' names. A mesh axis divides whatever has a
dimension that it splits. So a device's *share* of a part is 1 / (the product of the sizes of those
axes). A part with a batch dimension is also divided by the number of microbatches. Then:

    peak memory   the most, over all events, of the live buffers' bytes x their shares
    a kernel      the slower of its share of the arithmetic and of the memory traffic, plus a launch
    a collective  a device's bytes x the network's seconds a byte, plus a latency
    the step      all kernels + all collectives - what overlaps, each counted as often as it runs

Take y = x @ w in float32, forward only, on one mesh axis of 4 devices. Each does 8e13 FLOP/s, reads
5e11 bytes/s from memory and sends 1e11 bytes/s through a switch. Launches and latency are free.

                                         whole     a device's part, if the axis splits
                                                   batch    inputs   outputs
    x [batch=1000, inputs=2000]           8 MB        2        2        8
    w [inputs=2000, outputs=4000]        32 MB       32        8        8
    y [batch=1000, outputs=4000]         16 MB        4       16        4
    peak memory, MB                                  38       26       20

    arithmetic, us                  16e9 FLOPs       50       50       50
    memory traffic (x, w and y), us                  76       52       40
    the kernel: the slower one, us                   76       52       50
    all-reduce of y, us                               -      240        -
    the step, us                                     76      292       50

The product sums over `inputs`. Splitting that leaves each device with a partial sum of all of y. To
add those up, an all-reduce sends 3/4 of the 16 MB twice: 2 x 12e6 / 1e11 s = 240 us.

A real chip reaches only a part of its rates, which `Chip` gives: for a product, for attention and
for memory traffic. A product is also padded to whole tiles of the matrix unit, after it is split.

How often a part runs follows from its `loops`. In a stack of 12 layers, with 4 microbatches, that
is 48 times, each on a quarter of the batch. So every microbatch reads the weights again, and
repeats their all-gathers and their gradients' sums. Only the optimizer runs once a step.

Parts with the same dimensions have the same share. So `Costs` adds the parts up once into matrices
with a row for each set of dimensions, and multiplies those by a [layout, set of dimensions] matrix
of shares. That is how a few matrix products rate a thousand layouts. `Splits` makes such matrices.
It holds each mesh axis's dimensions as a bit mask, and tests an extent against all layouts with one
`&`. Given n extents, it answers with [layout, n] arrays:

    axes      the mesh axes that split each          ways     the product of those axes' sizes
    shares    1 / ways, and / microbatches           stages   a stack's ways; 1 with no pipeline

Two kinds of layout add to this:

- *Storage rules* (FSDP) split a variable further while it is stored. It is all-gathered for use,
  and its gradient is reduce-scattered. Only an extent that is marked `stored` obeys them.
- Splitting the dimension of a stack of layers makes a *pipeline*. A device then runs 1 / stages of
  the layers, but microbatches + stages - 1 times (ticks), which counts the pipeline's bubble.

Offload moves some buffers to host memory. Each then crosses the link to the host twice. Activations
do so while other layers compute. The optimizer has nothing to compute meanwhile, and waits.

An *axis set*, below, is a set of mesh axes as the bits of an integer: `a & ~b` is "in a, not in b".
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshtrain.lowering.hlo import COLLECTIVES
from meshtrain.lowering.offload import OFFLOADS
from meshtrain.planning.cost.collectives import COLLECTIVES_FOR
from meshtrain.planning.cost.layout_arrays import (
    DimensionBits,
    Layouts,
    Splits,
    index_distinct,
    look_up,
    products_by_axis_set,
)
from meshtrain.planning.cost.parts import Buffer, Exchange, Extent, Names, Work
from meshtrain.planning.cost.tracing.trace import Trace
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.hardware.network import Links, links

_AT_THE_ENDS = 0.5  # The share of such transfers that can overlap, as compiled steps show.


class Times(NamedTuple):
    """Seconds in one step, and bytes for one device. Each array is [layout]."""

    compute: np.ndarray  # All kernels.
    memory_bound: np.ndarray  # The part of `compute` in kernels that wait for memory.
    collectives: dict[str, np.ndarray]  # By the collective's name, whether it overlaps or not.
    collective_bytes: dict[str, np.ndarray]
    offload: np.ndarray  # Copies to the host and back, whether they overlap or not.
    sampling: np.ndarray
    step: np.ndarray


class _BufferClass(NamedTuple):
    """All that decides a device's share of a buffer. Buffers of one class are added up."""

    extent: Extent
    stacks: Names  # The dimensions of the stacks of layers that it is made in.
    when: str  # "always" is one copy. "each tick", "accumulating", "gathered": see `_copies`.
    if_split: Names  # If there are any, it exists only under a layout that splits one of them.

    @classmethod
    def of(cls, buffer: Buffer) -> "_BufferClass":
        return cls(buffer.extent, buffer.stacks, buffer.when, buffer.if_split)


class Costs:
    """One trace on one kind of hardware, as matrices with which to rate layouts.

    Args:
        bits: The bit that stands for each dimension, in the masks of the layouts to be rated.
        batch_dims: The dimensions that microbatches divide.
        offload: What waits in host memory, as `OFFLOAD` names it.
        sampling: The costs of each program that samples for the step, and how often it runs.
    """

    def __init__(
        self,
        trace: Trace,
        bits: DimensionBits,
        batch_dims: Iterable[str],
        hardware: Hardware,
        offload: str,
        sampling: Sequence[tuple["Costs", float]] = (),
    ) -> None:
        self.trace, self._sampling = trace, sampling
        self._bits, self._batch_dims, self._hardware = bits, frozenset(batch_dims), hardware
        self._stack_dims = frozenset().union(*(kernel.loops.stacks for kernel in trace.work))

        # Memory. A buffer is live from event `start` up to, but not at, event `end`.
        self._classes = index_distinct(map(_BufferClass.of, trace.lives))
        live_bytes = np.zeros((len(self._classes), len(trace.events)))  # [class, event]
        offloaded = OFFLOADS[offload] if hardware.chip.has_host else ()
        self._host_bytes = {kind: np.zeros(len(self._classes)) for kind in offloaded}  # [class]
        self._device_bytes: dict[Buffer, float] = {}
        for buffer, (start, end) in trace.lives.items():
            row, size = self._classes[_BufferClass.of(buffer)], buffer.bytes
            if buffer.offload in offloaded:
                self._host_bytes[buffer.offload][row] += size
                size *= buffer.in_transit
            self._device_bytes[buffer] = size
            live_bytes[row, start:end] += size
        # Of events that are alike, one will do.
        self._live_bytes = np.stack(list({x.tobytes(): x for x in live_bytes.T}.values()), 1)
        self._latest: tuple[Layouts, np.ndarray] | None = None

        # Compute. A kernel's FLOPs have one extent, and each tensor that it touches has its own.
        self._kernel_counts = collections.Counter(trace.work)
        extents = []
        for kernel in self._kernel_counts:
            extents += [kernel.extent, *(extent for extent, _ in kernel.traffic)]
        self._extents = index_distinct(extents)
        self._sides = index_distinct(x for kernel in self._kernel_counts for x in kernel.sides)
        self._has_side = np.zeros((len(self._sides), len(self._kernel_counts)))  # [side, kernel]
        self._flops = np.zeros((len(self._extents), len(self._kernel_counts)))  # [extent, kernel]
        self._traffic_bytes = np.zeros_like(self._flops)  # [extent, kernel]
        for column, kernel in enumerate(self._kernel_counts):
            self._flops[self._extents[kernel.extent], column] = kernel.flops
            self._has_side[[self._sides[side] for side in kernel.sides], column] = 1
            for extent, size in kernel.traffic:
                self._traffic_bytes[self._extents[extent], column] += size

        # Communication. For each kind of exchange, how often each one stands in the trace.
        self._exchange_counts: dict[str, collections.Counter[Exchange]] = {
            kind: collections.Counter(x for x in trace.exchanges if x.kind == kind and x.bytes)
            for kind in COLLECTIVES_FOR
        }

    def peak_bytes(self, layouts: Layouts) -> np.ndarray:
        """[layout]: the most that one device holds at any event of the step."""
        fractions = self._fractions_held(self._splits(layouts))  # [layout, class]
        bytes_by_event = fractions @ self._live_bytes  # [layout, event]
        return bytes_by_event.max(1)

    def buffer_bytes(self, layout: Layouts) -> dict[Buffer, float]:
        """The bytes that one device holds of each buffer, under a single layout."""
        (fractions,) = self._fractions_held(self._splits(layout))  # [class]
        return {
            buffer: float(size * fractions[self._classes[_BufferClass.of(buffer)]])
            for buffer, size in self._device_bytes.items()
        }

    def host_bytes(self, layouts: Layouts) -> np.ndarray:
        """[layout]: what one device offloads, and its part of the copy that a save makes."""
        saved = sum(x.bytes for x in self.trace.lives if x.kind in ("variables", "slots"))
        copy = saved / self._hardware.count if self._hardware.chip.has_host else 0
        by_kind = self._offloaded_bytes(self._splits(layouts))
        return sum(by_kind.values(), np.full(len(layouts.sizes), copy))

    def times(self, layouts: Layouts) -> Times:
        """The step's time under each layout, and its parts."""
        splits = self._splits(layouts)
        kernels, memory_bound = self._kernel_seconds(splits)
        compute = kernels.sum(1)

        seconds_by_name = {name: np.zeros_like(compute) for name in COLLECTIVES}
        bytes_by_name = {name: np.zeros_like(compute) for name in COLLECTIVES}
        of_weights = np.zeros_like(kernels)  # [layout, outside or inside the stacks], in seconds.
        for name, exchanges, seconds, stalls, sizes in self._collective_costs(splits):
            seconds_by_name[name] += seconds.sum(1)
            bytes_by_name[name] += sizes.sum(1)
            # Gathering a weight, or summing its gradient, can go on while other layers compute.
            # A collective of activations cannot: the next kernel waits for it.
            of_weights += (
                (seconds - stalls) * [x.of_weights for x in exchanges] @ _by_place(exchanges)
            )

        # The embedding's and the head's stand at the ends of a pass, with little to hide behind.
        can_overlap = of_weights * [_AT_THE_ENDS if self._stack_dims else 1, 1]
        hidden = _overlap(can_overlap, kernels).sum(1) * self._hardware.chip.overlaps
        activations, optimizer = self._offload_seconds(splits)
        hidden += _overlap(activations, compute)  # The host has a link of its own.
        offload = activations + optimizer
        hidden *= 1 - self._hardware.chip.exposed_fraction
        at_once = layouts._replace(microbatches=np.ones_like(layouts.microbatches))
        sampling = sum((runs * x.times(at_once).step for x, runs in self._sampling), 0 * compute)
        step = compute + sum(seconds_by_name.values()) + offload + sampling - hidden
        return Times(compute, memory_bound, seconds_by_name, bytes_by_name, offload, sampling, step)

    def _splits(self, layouts: Layouts) -> Splits:
        return Splits(layouts, self._bits, self._batch_dims)

    def _offloaded_bytes(self, splits: Splits) -> dict[str, np.ndarray]:
        """For each kind of offload in use, one device's [layout] bytes in host memory."""
        return {kind: self._fractions_held(splits) @ x for kind, x in self._host_bytes.items()}

    def _offload_seconds(self, splits: Splits) -> tuple[np.ndarray, np.ndarray]:
        """[layout] twice: a step's copies of the activations, and of the optimizer state."""
        sizes = self._offloaded_bytes(splits)
        # A pipeline holds every microbatch's activations at once, so `sizes` counts them all.
        has_pipeline = splits.stages([self._stack_dims])[:, 0] > 1
        trips = np.where(has_pipeline, 1, splits.layouts.microbatches[:, 0])
        there_and_back = np.full(len(trips), 2 / self._hardware.chip.host_bandwidth)
        return (
            there_and_back * trips * sizes.get("activations", 0),
            there_and_back * sizes.get("optimizer", 0),
        )

    def _fractions_held(self, splits: Splits) -> np.ndarray:
        """[layout, class]: the bytes on one device, for each byte of a buffer at full size."""
        if self._latest and self._latest[0] is splits.layouts:  # A search asks three times.
            return self._latest[1]
        shares = splits.shares([x.extent for x in self._classes])
        is_unconditional = [not x.if_split for x in self._classes]
        condition_holds = splits.ways([Extent(x.if_split) for x in self._classes]) > 1
        fractions = np.where(condition_holds | is_unconditional, shares * self._copies(splits), 0)
        self._latest = splits.layouts, fractions
        return fractions

    def _copies(self, splits: Splits) -> np.ndarray:
        """[layout, class]: how many copies of its share of a buffer a device holds. Most have 1."""
        extents = [x.extent for x in self._classes]
        when = np.array([x.when for x in self._classes])  # [class]
        microbatches = splits.layouts.microbatches  # [layout, 1]
        has_pipeline = splits.stages([self._stack_dims]) > 1  # [layout, 1]
        stages = splits.stages([x.stacks for x in self._classes])
        is_outside_the_stages = stages == 1  # As the embedding and the loss are.

        # Without a pipeline the microbatches run in turn. With one, the parts of the model before
        # and after it run on all the microbatches at once.
        holds_all_microbatches = has_pipeline & is_outside_the_stages & splits.has_batch(extents)
        copies = np.where(holds_all_microbatches, microbatches, 1)

        copies = np.where((when == "unsplit") & splits.has_batch(extents), microbatches, copies)

        # What a stage saves for the backward pass, it saves at every tick.
        ticks = microbatches + stages - 1
        copies = np.where((when == "each tick") & (stages > 1), ticks, copies)

        # A running sum of gradients exists only if there are microbatches or ticks to sum over.
        accumulates = (microbatches > 1) | has_pipeline
        copies = np.where(when == "accumulating", np.where(accumulates, 1, 0), copies)

        # A weight has an all-gathered copy only if storage rules split it further than the layout.
        stored_ways = splits.ways([Extent(extent.dims, stored=True) for extent in extents])
        is_gathered = stored_ways > splits.ways([Extent(extent.dims) for extent in extents])
        return np.where(when == "gathered", np.where(is_gathered, 1, 0), copies)

    def _kernel_seconds(self, splits: Splits) -> tuple[np.ndarray, np.ndarray]:
        """The kernels' seconds `_by_place`, and the [layout] seconds that memory limits."""
        chip = self._hardware.chip
        shares = splits.shares(list(self._extents))  # [layout, extent]
        # From here on, [layout, kernel].
        rates = [chip.product_rate(x.attends, x.matmul_dtype) for x in self._kernel_counts]
        arithmetic = shares @ self._flops * self._padding(splits) / rates
        traffic = shares @ self._traffic_bytes / chip.memory_rate
        runs = splits.runs_per_step([kernel.loops for kernel in self._kernel_counts])
        runs = runs * list(self._kernel_counts.values())
        seconds = runs * (np.maximum(arithmetic, traffic) + chip.kernel_seconds)
        seconds *= self._hardware.slowdown
        memory_bound = np.where(traffic > arithmetic, seconds, 0).sum(1)
        return seconds @ _by_place(self._kernel_counts), memory_bound

    def _padding(self, splits: Splits) -> np.ndarray | float:
        """[layout, kernel]: how much whole tiles add to its arithmetic, as a factor."""
        tile = self._hardware.chip.tile
        if tile == 1 or not self._sides:
            return 1.0
        extents, sizes = zip(*self._sides, strict=True)
        tiles = splits.shares(extents) * sizes / tile  # [layout, side]
        return np.exp(np.log(np.ceil(tiles.round(6)) / tiles) @ self._has_side)

    def _collective_costs(
        self, splits: Splits
    ) -> Iterator[tuple[str, list[Exchange], np.ndarray, np.ndarray, np.ndarray]]:
        """Each collective's name, its exchanges, and their seconds, stalls and bytes by layout."""
        network = self._network(splits)
        for kind, counts in self._exchange_counts.items():
            exchanges = list(counts)
            if not exchanges:
                continue
            shard_bytes = splits.shares([x.extent for x in exchanges])
            shard_bytes = shard_bytes * [x.bytes for x in exchanges]
            runs = splits.runs_per_step([x.loops for x in exchanges]) * list(counts.values())
            for collective in COLLECTIVES_FOR[kind](exchanges, shard_bytes, runs, splits, network):
                transfer = collective.bytes * look_up(collective.seconds_per_byte, collective.axes)
                seconds = collective.runs * (transfer + look_up(network.latency, collective.axes))
                is_needed = splits.devices(collective.axes) > 1
                sizes = np.where(is_needed, collective.runs * collective.bytes, 0)
                stalls = collective.runs * look_up(network.stall, collective.axes)
                yield collective.name, exchanges, seconds, stalls, sizes

    def _network(self, splits: Splits) -> Links:
        """The network's seconds a byte and its latency, each as a [layout, axis set] table.

        Fast links join the chips of an island (a GPU node, or a TPU slice), and slow links join the
        islands. The mesh's first axes are those that cross islands. On 4 nodes of 8 GPUs, the
        axes of a mesh of sizes [2, 4, 4] span 2, 2 and 1 nodes.
        """
        islands_left = np.full(len(splits.layouts.sizes), self._hardware.islands)  # [layout]
        islands_by_axis = []
        for axis_sizes in splits.layouts.sizes.T:
            spanned = np.gcd(axis_sizes, islands_left)
            islands_by_axis.append(spanned)
            islands_left = islands_left // spanned
        islands = products_by_axis_set(np.stack(islands_by_axis, 1))
        return links(self._hardware, splits.group_sizes, islands)


def _by_place(parts: Iterable[Work | Exchange]) -> np.ndarray:
    """[part, 2]: whether each is outside the stacks of layers, and whether it is inside one."""
    return np.array([[not x.loops.stacks, bool(x.loops.stacks)] for x in parts], float).reshape(
        -1, 2
    )


def _overlap(transfer: np.ndarray, compute: np.ndarray) -> np.ndarray:
    """The seconds in which both go on. It is a soft minimum, since neither is spread evenly."""
    return transfer * compute / (np.hypot(transfer, compute) + 1e-30)
