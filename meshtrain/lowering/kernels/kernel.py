"""What an attention kernel must say of itself, and the call that it is asked about."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from meshtrain.language import Shape
from meshtrain.language.graph import Operation, Tensor
from meshtrain.language.operations.fused_attention import PlainAttention
from meshtrain.lowering.kernels.balancing import swap_second_halves, swapped_positions
from meshtrain.lowering.kernels.heavy import Footprint, Swap, Target
from meshtrain.lowering.kernels.table import Rung
from meshtrain.lowering.sharding.layout import Axes, Layout
from meshtrain.lowering.sharding.sharder import Sharder

# An attention's arrays, by the names in `PlainAttention.shapes`: "q", "k" and "v", and any of
# "sinks", "bias", "offset", "filled", "query_segments", "key_segments" and dropout's mask "kept".
Operands = dict[str, jax.Array]

# The `checkpoint_name` of a kernel's output and softmax statistics. A remat policy that keeps them
# spares the kernel a second forward pass.
ATTENTION_RESIDUALS = "attention_residuals"


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    """One attention operation, under a layout, on a platform.

    Args:
        is_balanced: Devices trade queries so that each has the same work. See `balanced`.
    """

    operation: Operation
    target: Target
    is_balanced: bool = False

    @property
    def layout(self) -> Layout:
        return self.target.layout

    @property
    def whole(self) -> PlainAttention:
        """The operation's shapes, masks and plain JAX function."""
        assert isinstance(self.operation.function, PlainAttention)
        return self.operation.function

    @property
    def reads_a_cache(self) -> bool:
        """Whether it is a decoding step's, in which only `filled` hides keys."""
        whole = self.whole
        return "filled" in whole.shapes and not (whole.causal or whole.window)

    @functools.cached_property
    def local(self) -> PlainAttention:
        """As `whole`, with the sizes that one device has."""
        dims = self.whole.shapes["q"] | self.whole.shapes["k"]
        return self.whole.resized(
            {name: size // self.layout.ways(self.axes.get(name, ())) for name, size in dims}
        )

    @functools.cached_property
    def axes(self) -> dict[str, Axes]:
        """The mesh axes that split each dimension. A device has all the keys for its queries."""
        whole = self.whole
        axes = self.layout.split(whole.shapes["q"] - whole.key_dim)
        if whole.grouped_heads and whole.grouped_heads[1].size > 1:
            # Query heads must lie with the key head that they share: split both, or neither.
            heads, key_heads = whole.grouped_heads
            if key_heads.size % self.layout.ways(axes[heads.name]) != 0:
                axes[heads.name] = ()
            axes[key_heads.name] = axes[heads.name]
        return axes

    @property
    def length_axes(self) -> Axes:
        """The mesh axes that split the queries, as context parallelism does."""
        return self.axes[self.whole.length.name]

    @property
    def logits_shape(self) -> Shape:
        """`[..., length, memory_length]`, over all devices."""
        return self.whole.shapes["q"] - self.whole.key_dim + self.whole.memory_length

    @property
    def inputs_and_output(self) -> tuple[Tensor, ...]:
        return (*self.operation.inputs, *self.operation.outputs)

    def flops_of(self, part: PlainAttention) -> float:
        """Those of the forward pass, for some of the queries."""
        return self.operation.flops * part.output_shape.size / self.whole.output_shape.size

    def balanced(self, chunk_multiple: int = 1) -> "AttentionCall":
        """The same call, with a causal mask evened out between devices if that helps.

        It is for a kernel that skips hidden keys: any other has the same work on every device
        already. Such a kernel lists `swaps` in its footprint. `balancing.py` shows the method.

        Args:
            chunk_multiple: What half of a device's queries must be a multiple of.
        """
        can_halve = self.local.length.size % (2 * chunk_multiple) == 0
        is_balanced = bool(self.length_axes) and self._is_lopsided and can_halve
        return dataclasses.replace(self, is_balanced=is_balanced)

    @property
    def _is_lopsided(self) -> bool:
        """Whether the work grows along the queries. With a window, it stops growing early."""
        whole = self.whole
        has_narrow_window = whole.window is not None and 2 * whole.window <= whole.length.size
        return whole.causal and not has_narrow_window

    @property
    def swaps(self) -> tuple[Swap, ...]:
        """What a `balanced` call exchanges in each pass, under a layout that splits its queries."""
        length = self.whole.length
        by_query = [x for x in self.inputs_and_output if length in x.shape]
        return tuple(Swap(x, length) for x in by_query if self._is_lopsided)

    @property
    def query_positions(self) -> np.ndarray:
        """`[devices, chunks, queries]`: the place in the sequence of each query on each device."""
        length, devices = self.whole.length.size, self.layout.ways(self.length_axes)
        if self.is_balanced:
            return swapped_positions(length, devices)
        return np.arange(length, dtype=np.int32).reshape(devices, 1, -1)

    @functools.cached_property
    def chunk(self) -> PlainAttention:
        """As `local`, for one run of consecutive queries. A balanced call has two on a device."""
        return self.local.resized({self.whole.length.name: self.query_positions.shape[-1]})

    def on_each_device(
        self, sharder: Sharder, attend: Callable[[Operands], jax.Array]
    ) -> Callable[..., Any]:
        """The whole operation's function, given one that attends over a device's own operands.

        `attend` is given one `chunk` of queries at a time, which is all of `local` unless the call
        is balanced. If the queries are split, the operand "offset" is the index of its first one.
        """
        length = self.whole.length

        def on_chunk(operands: Operands, index: int) -> jax.Array:
            chunk, size = dict(operands), self.chunk.length.size
            for name, shape in self.whole.shapes.items():
                if length in shape:
                    chunk[name] = jax.lax.slice_in_dim(
                        operands[name], index * size, (index + 1) * size, axis=shape.axis(length)
                    )
            first_queries = jnp.asarray(self.query_positions[:, index, 0])  # [devices]
            first_query = first_queries[jax.lax.axis_index(self.length_axes)]
            return attend(chunk | {"offset": operands.get("offset", 0) + first_query})

        def on_shard(*arrays: jax.Array) -> jax.Array:
            operands = dict(zip(self.whole.shapes, arrays, strict=True))
            if not self.length_axes:
                return attend(operands)
            outputs = [on_chunk(operands, index) for index in range(self.query_positions.shape[1])]
            return jnp.concatenate(outputs, self.whole.output_shape.axis(length))

        return self.shard_map(sharder, on_shard)

    def shard_map(
        self, sharder: Sharder, function: Callable[..., jax.Array], extra_specs: Sequence[Any] = ()
    ) -> Callable[..., Any]:
        """Maps `function(*operands, *extras)` over the devices. Each extra needs its specs.

        A device's queries are those at `query_positions`.
        """
        shapes, length = self.whole.shapes.values(), self.whole.length

        def swapped(array: jax.Array, shape: Shape) -> jax.Array:
            if not self.is_balanced or length not in shape:
                return array
            return swap_second_halves(array, shape.axis(length), self.length_axes)

        def on_shard(*arguments: Any) -> jax.Array:
            operands, extras = arguments[: len(shapes)], arguments[len(shapes) :]
            output = function(*map(swapped, operands, shapes), *extras)
            return swapped(output, self.whole.output_shape)

        def split(shape: Shape) -> dict[str, Axes]:
            return {name: self.axes.get(name, ()) for name in shape.names}

        inputs = [split(shape) for shape in shapes]
        output = split(self.whole.output_shape)
        return sharder.per_shard(on_shard, [*inputs, *extra_specs], [output], checked=False)


class Kernel(Rung, Protocol):
    """One way to compute attention. To add one, subclass this and list it in `attention.KERNELS`.

    Its `suits` and `obstacles` are given an `AttentionCall`.

    Attributes:
        length_multiple: Evaluation pads a device's sequence length to a multiple of this.
    """

    length_multiple: int = 1

    def lower(self, call: AttentionCall, sharder: Sharder) -> Callable[..., Any]:
        """A differentiable JAX function from the operation's whole inputs to its whole output."""

    def footprint(self, call: AttentionCall) -> Footprint:
        """What it keeps for the backward pass, and what else it holds in memory."""
