"""Matrix products on a CPU, with a backward pass that suits XLA's kernels there.

For `y = x @ w`, the weights' gradient sums over the rows of the batch:

    x: [rows, inputs]      dy: [rows, outputs]      dw = x.T @ dy

XLA's fast kernel wants the summed axis last in its left operand, so `x` or `dy` has to be
transposed. Left to itself, XLA transposes `dy`, even if that is the gradient of the logits, and
then often takes a kernel that is half as fast. Here the narrower of the two is transposed:

    x is narrower      dw   = x.T @ dy
    dy is narrower     dw.T = dy.T @ x
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from meshtrain.language.arrays import align, contract
from meshtrain.language.graph import Operation
from meshtrain.language.shapes import Shape

_FEWEST_FLOPS = 5e7  # A smaller product takes a fraction of a millisecond either way.

Pair = tuple[jax.Array, jax.Array]


def is_large_matrix_product(contraction: Operation) -> bool:
    """Whether it is a `[rows, inputs] @ [inputs, outputs]` of floats, and worth the trouble."""
    if len(contraction.inputs) != 2 or contraction.flops < _FEWEST_FLOPS:
        return False
    (x, w), (y,) = contraction.inputs, contraction.outputs
    is_matrix_product = set(y.shape) == set(x.shape) ^ set(w.shape)
    return is_matrix_product and all(jnp.issubdtype(z.dtype, jnp.floating) for z in (x, w, y))


def matrix_product(contraction: Operation) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """The contraction's function, with the backward pass above. It has no forward-mode rule."""
    x_shape, w_shape = (x.shape for x in contraction.inputs)
    y_shape, dtype = contraction.outputs[0].shape, contraction.outputs[0].dtype
    rows = x_shape - w_shape

    def product(x: jax.Array, w: jax.Array) -> jax.Array:
        return contract([x, w], [x_shape, w_shape], y_shape, dtype)

    def forward(x: jax.Array, w: jax.Array) -> tuple[jax.Array, Pair]:
        return product(x, w), (x, w)

    def backward(saved: Pair, dy: jax.Array) -> Pair:
        x, w = saved
        dx = contract([dy, w], [y_shape, w_shape], x_shape, dtype)
        if x.size <= dy.size:
            dw = sum_over_rows(x, x_shape, dy, y_shape)
        else:
            dw = sum_over_rows(dy, y_shape, x, x_shape)
        return dx.astype(x.dtype), dw.astype(w.dtype)

    def sum_over_rows(
        narrow: jax.Array, narrow_shape: Shape, wide: jax.Array, wide_shape: Shape
    ) -> jax.Array:
        # Without the barriers, XLA would fold both transposes back into the product.
        transposed_shape = (narrow_shape - rows) + rows
        transposed = optimization_barrier(align(narrow, narrow_shape, transposed_shape))
        dw_shape = (narrow_shape - rows) + (wide_shape - rows)
        dw = contract([transposed, wide], [transposed_shape, wide_shape], dw_shape, dtype)
        return align(optimization_barrier(dw), dw_shape, w_shape)

    function = jax.custom_vjp(product)
    function.defvjp(forward, backward)
    return function
