"""`MATMUL_DTYPE`: a training step's large products in 8 bits."""

import dataclasses
from typing import ClassVar

from meshtrain.language import Graph, Tensor, UserError
from meshtrain.language.graph import apply
from meshtrain.language.operations.eight_bits import EightBitProduct, MatmulType
from meshtrain.layers.transforms import Multiply, Projection, Transform

_SMALLEST_SIDE = 16  # A gate or a classifier has fewer outputs, and would gain nothing.


@dataclasses.dataclass(frozen=True)
class EightBitProducts(Transform):
    """It must be the first transform, since it takes the place of the plain product."""

    is_of_the_step: ClassVar[bool] = True

    dtype: MatmulType

    def product(self, inner: Multiply, projection: Projection, x: Tensor, kernel: Tensor) -> Tensor:
        reduced, new = projection.reduced_dims, projection.new_dims
        if min(reduced.size, new.size) < _SMALLEST_SIDE:
            return inner(projection, x, kernel)
        shape = x.shape - reduced + new
        function = EightBitProduct(self.dtype, x.shape, kernel.shape, shape)
        flops = 2 * (x.shape | kernel.shape).size
        (y,) = apply("contraction", function, [x, kernel], [shape], name="einsum", flops=flops)
        y.operation.matmul_dtype = self.dtype
        return y

    def check(self, graph: Graph) -> None:
        if graph.variable_dtype.activation == "float16":
            raise UserError("MATMUL_DTYPE's scales need more range than ACTIVATION_DTYPE = float16")
        if not any(operation.matmul_dtype for operation in graph.operations):
            raise UserError(
                f"MATMUL_DTYPE is for dense layers of at least {_SMALLEST_SIDE} inputs and "
                "outputs, and the model has none"
            )
