"""`FROZEN_DTYPE`: frozen kernels are held in 4 or 8 bits, and unpacked a layer at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from meshtrain import language as mt
from meshtrain.language import Tensor
from meshtrain.language.graph import Variable, apply, current_graph
from meshtrain.language.packing import SCALES_SUFFIX, PackedType, Packing
from meshtrain.language.variables import variable_of
from meshtrain.layers.transforms import MakeKernel, Projection, Transform


@dataclasses.dataclass(frozen=True)
class PackedKernels(Transform):
    """The codes and the scales are variables, so FSDP gathers them and a run saves them packed.

    Args:
        packs: Whether the kernel of this name is packed, and so frozen.
    """

    dtype: PackedType
    packs: Callable[[str], bool]

    def kernel(self, inner: MakeKernel, projection: Projection) -> Tensor:
        inputs, outputs = projection.reduced_dims, projection.new_dims
        is_a_head = "classes" in outputs
        if is_a_head or not inputs or inputs[-1].size % 2 or not self.packs(projection.name):
            return inner(projection)

        packing, shape = (
            Packing(self.dtype, inputs, outputs),
            projection.expert_dims + inputs + outputs,
        )
        initializer = projection.initializer or jax.nn.initializers.normal(inputs.size**-0.5)

        # These only look like weights. A run makes the variable `unpacked`, and packs that.
        def part(index: int) -> Callable[..., jax.Array]:
            return lambda key, _, dtype: packing.pack(initializer(key, shape.sizes, dtype))[index]

        codes = mt.get_variable("kernel", packing.codes_shape(shape), packing.code_dtype, part(0))
        scales = mt.get_variable(
            "kernel" + SCALES_SUFFIX, packing.scales_shape(shape), "float32", part(1)
        )
        stored: Any = variable_of(codes), variable_of(scales)
        dtype = dataclasses.replace(
            projection.dtype or current_graph().variable_dtype, slice="float32"
        )
        stored[0].packing = packing
        stored[0].unpacked = Variable(
            stored[0].name, stored[0].stack, shape, dtype, initializer, False, inputs
        )
        for variable in *stored, stored[0].unpacked:
            variable.freeze()

        def unpack(*arrays: jax.Array) -> jax.Array:
            return packing.unpack(*arrays).astype(dtype.activation)

        return apply("unpack", unpack, [codes, scales], [shape])[0]
