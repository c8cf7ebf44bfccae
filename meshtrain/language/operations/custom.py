"""An operation from any JAX function, for what the language lacks."""

from collections.abc import Callable, Iterable, Sequence

import jax

from meshtrain.language.graph import Tensor, apply
from meshtrain.language.shapes import DimensionLike, Shape, ShapeLike


def jax_operation(
    function: Callable[..., jax.Array],
    inputs: Sequence[Tensor],
    output_shape: ShapeLike,
    *,
    name: str | None = None,
    unsplittable: Iterable[DimensionLike] = (),
    flops: float | None = None,
) -> Tensor:
    """Applies a JAX function to tensors. JAX differentiates it, and XLA partitions it.

    Args:
        function: Gets a whole array for each input, with axes in the order of its shape.
        output_shape: Names the axes of the array that `function` returns.
        unsplittable: The dimensions that a layout must leave whole.
        flops: Its cost, for the planner. By default, the size of its largest input or output.

    >>> import jax.numpy as jnp
    >>> x = mt.constant([3, 1, 2], "items:3")
    >>> print(mt.evaluate(mt.jax_operation(jnp.sort, [x], x.shape, unsplittable=["items"])))
    [1 2 3]
    """
    name = name or getattr(function, "__name__", "function")
    shapes = [Shape(output_shape)]
    (output,) = apply(
        "custom", function, inputs, shapes, name=name, unsplittable=unsplittable, flops=flops
    )
    return output
