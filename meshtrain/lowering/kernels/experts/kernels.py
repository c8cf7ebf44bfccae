"""The table of kernels for grouped products, with those that come from libraries."""

import dataclasses
import importlib.util
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp

from meshtrain.lowering.kernels.experts.kernel import GroupedCall, GroupedKernel, Products
from meshtrain.lowering.kernels.experts.tiles import TileLoop
from meshtrain.lowering.kernels.operands import whole_lanes
from meshtrain.lowering.kernels.table import Table
from meshtrain.lowering.kernels.triton import backend_obstacles

_OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


class Loop(GroupedKernel):
    """Plain JAX, for any device."""

    name = "loop"

    def products(self, call: GroupedCall) -> Products:
        return TileLoop()


class RaggedDot(GroupedKernel):
    """XLA's own. It is a kernel only on a TPU, and elsewhere multiplies each row by every group."""

    name = "ragged_dot"
    platform = "tpu"
    errors = "ragged.dot"

    def products(self, call: GroupedCall) -> Products:
        return self

    def multiply(
        self, x: jax.Array, weights: jax.Array, bounds: jax.Array, transposed: bool
    ) -> jax.Array:
        y = jax.lax.ragged_dot(x, weights.mT if transposed else weights, jnp.diff(bounds))
        return _zero_after_groups(y, bounds)

    def outer(self, x: jax.Array, y: jax.Array, bounds: jax.Array) -> jax.Array:
        return jax.lax.ragged_dot_general(x, y, jnp.diff(bounds), _OVER_ROWS)


@dataclasses.dataclass(frozen=True)
class Megablox(GroupedKernel):
    """JAX's Pallas kernels for TPUs, with MaxText's tiles. Other devices interpret them."""

    interpret: bool = False

    name = "megablox"
    platform = "tpu"
    errors = "gmm|megablox|mosaic|vmem"

    def obstacles(self, call: GroupedCall) -> list[str]:
        return ["float16"] if call.operation.outputs[0].dtype == jnp.float16 else []

    def products(self, call: GroupedCall) -> Products:
        return Megablox(interpret=call.target.platform != self.platform)

    def multiply(
        self, x: jax.Array, weights: jax.Array, bounds: jax.Array, transposed: bool
    ) -> jax.Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

        tiling = self._tiling(len(x), x.shape[1], weights.shape[1 if transposed else 2])
        options: dict[str, Any] = {"transpose_rhs": transposed, "interpret": self.interpret}
        y = gmm(_in_whole_tiles(x, tiling), weights, jnp.diff(bounds), x.dtype, tiling, **options)
        return _zero_after_groups(y[: len(x)], bounds)

    def outer(self, x: jax.Array, y: jax.Array, bounds: jax.Array) -> jax.Array:
        from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm

        tiling = self._tiling(len(x), x.shape[1], y.shape[1])
        x, y = _in_whole_tiles(x, tiling), _in_whole_tiles(y, tiling)
        return tgmm(x.T, y, jnp.diff(bounds), x.dtype, tiling, interpret=self.interpret)

    def _tiling(self, rows: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        height, depth, width = map(whole_lanes, (rows, inputs, outputs))
        return min(height, 512), min(depth, 1024), min(width, 1024)


class Tokamax(GroupedKernel):
    """tokamax's Triton kernels for GPUs. They do not need Pallas's Triton backend."""

    name = "tokamax"
    platform = "gpu"
    errors = "tokamax|triton|shared memory"

    def obstacles(self, call: GroupedCall) -> list[str]:
        if not all(map(importlib.util.find_spec, ("tokamax", "jax_triton"))):
            return ["an installation that lacks the tokamax extra"]
        if not call.target.is_a100_or_later:
            return ["any device but an NVIDIA GPU from the A100 on"]
        return []

    def products(self, call: GroupedCall) -> Products:
        return self

    def multiply(
        self, x: jax.Array, weights: jax.Array, bounds: jax.Array, transposed: bool
    ) -> jax.Array:
        import tokamax

        weights = weights.mT if transposed else weights
        y = tokamax.ragged_dot(x, weights, jnp.diff(bounds), implementation="triton")
        return _zero_after_groups(y, bounds)

    def outer(self, x: jax.Array, y: jax.Array, bounds: jax.Array) -> jax.Array:
        import tokamax

        sizes = jnp.diff(bounds)
        return tokamax.ragged_dot_general(x, y, sizes, _OVER_ROWS, implementation="triton")


class Triton(GroupedKernel):
    """Our own for GPUs. Unlike tokamax's, it reads weights in whatever order they lie."""

    name = "triton"
    platform = "gpu"
    errors = "triton|shared memory"

    def obstacles(self, call: GroupedCall) -> list[str]:
        return backend_obstacles(call.target)

    def takes_float8(self, call: GroupedCall) -> bool:
        is_bfloat16 = call.operation.outputs[0].dtype == jnp.bfloat16
        return is_bfloat16 and call.target.compute_capability >= 8.9

    def products(self, call: GroupedCall) -> Products:
        from meshtrain.lowering.kernels.experts.triton_tiles import TritonTiles

        return TritonTiles(
            order=call.weights_order,
            compute_capability=call.target.compute_capability,
            occupancy=call.occupancy,
            interpret=call.target.platform != self.platform,
        )


# From the most general to the most preferred: "auto" takes the last one that suits a call.
KERNELS: dict[str, GroupedKernel] = {
    kernel.name: kernel for kernel in (Loop(), RaggedDot(), Megablox(), Tokamax(), Triton())
}
EXPERT_KERNELS = Table("EXPERT_KERNEL", KERNELS)

if TYPE_CHECKING:
    ExpertKernelName = str
else:  # Settings are checked against this annotation, which mypy cannot compute.
    ExpertKernelName = Literal["auto", *KERNELS]


def _zero_after_groups(y: jax.Array, bounds: jax.Array) -> jax.Array:
    """A library's kernel leaves those rows unwritten."""
    return jnp.where(jnp.arange(len(y))[:, None] < bounds[-1], y, 0)


def _in_whole_tiles(x: jax.Array, tiling: tuple[int, ...]) -> jax.Array:
    return jnp.pad(x, [(0, -len(x) % tiling[0]), (0, 0)])
