"""A frozen kernel in 4 or 8 bits: a code for each weight, and a scale for each block of 64 inputs.

    kernel    [*stack, *inputs, *outputs]
    codes     the same; with 4 bits, two of the last input dimension share a byte
    scales    [*stack, _blocks, *outputs], the largest size in each block

NF4 (Dettmers et al., 2023) rounds to 16 quantiles of a normal distribution. Its blocks and its
values are those of bitsandbytes. Packing what has been unpacked gives the same codes again.
"""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from meshtrain.language.shapes import Dimension, Shape

PackedType = Literal["nf4", "int8"]
SCALES_SUFFIX = "_scales"  # After the kernel's name. The codes have that name itself.

_BLOCK = 64
_NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)


@dataclasses.dataclass(frozen=True)
class Packing:
    """How one kernel is packed. Its arrays may have any further axes in front."""

    dtype: PackedType
    inputs: Shape
    outputs: Shape

    @property
    def code_dtype(self) -> str:
        return "uint8" if self.dtype == "nf4" else "int8"

    def codes_shape(self, kernel: Shape) -> Shape:
        last = self.inputs[-1]
        return kernel.resize(last.name, last.size // 2) if self.dtype == "nf4" else kernel

    def scales_shape(self, kernel: Shape) -> Shape:
        blocks = Dimension("_blocks", self._blocks)
        return kernel - self.inputs - self.outputs + blocks + self.outputs

    def pack(self, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its codes and its scales."""
        axis, kernel = self._first_input, kernel.astype(jnp.float32)
        leading = kernel.shape[:axis]
        flat = jnp.abs(kernel).reshape(*leading, self.inputs.size, -1)
        flat = jnp.pad(flat, [(0, 0)] * len(leading) + [(0, -self.inputs.size % _BLOCK), (0, 0)])
        scales = flat.reshape(*leading, self._blocks, _BLOCK, *self.outputs.sizes)
        scales = scales.max(-len(self.outputs) - 1)
        unit = kernel * self._for_each_weight(1 / jnp.maximum(scales, 1e-37))
        if self.dtype == "int8":
            return jnp.round(127 * unit).astype(jnp.int8), scales
        codes: Any = sum((unit > x).astype(jnp.uint8) for x in (_NF4[1:] + _NF4[:-1]) / 2)
        last = codes.ndim - len(self.outputs) - 1
        pairs = codes.reshape(*codes.shape[:last], -1, 2, *self.outputs.sizes)
        high, low = jnp.unstack(pairs, axis=last + 1)
        return high << 4 | low, scales

    def unpack(self, codes: jax.Array, scales: jax.Array) -> jax.Array:
        """The kernel, in float32."""
        if self.dtype == "int8":
            return codes / np.float32(127) * self._for_each_weight(scales)
        scales, pair_axis = self._for_each_weight(scales), -len(self.outputs) - 1
        shifts = np.array([4, 0], np.uint8).reshape(2, *[1] * len(self.outputs))
        codes = (jnp.expand_dims(codes, pair_axis) >> shifts & 15).reshape(scales.shape)
        # A choice among constants fuses on every device, where a lookup may not.
        values = (jnp.full(codes.shape, value) for value in _NF4)
        return jax.lax.select_n(codes.astype(jnp.int32), *values) * scales

    def _for_each_weight(self, by_block: jax.Array) -> jax.Array:
        axis = by_block.ndim - len(self.outputs) - 1
        by_input = jax.lax.slice_in_dim(
            jnp.repeat(by_block, _BLOCK, axis), 0, self.inputs.size, 1, axis
        )
        return by_input.reshape(*by_block.shape[:axis], *self.inputs.sizes, *self.outputs.sizes)

    @property
    def _blocks(self) -> int:
        return math.ceil(self.inputs.size / _BLOCK)

    @property
    def _first_input(self) -> int:
        return -len(self.inputs) - len(self.outputs)
