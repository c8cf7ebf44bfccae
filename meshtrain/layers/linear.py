"""Layers that multiply by a table of weights."""

from collections.abc import Callable

import jax

from meshtrain import language as mt
from meshtrain.language import Dimension, Shape, Tensor, VariableDType
from meshtrain.language.shapes import Dimensions, ShapeLike
from meshtrain.language.variables import Initializer


def dense(
    x: Tensor,
    new_dims: ShapeLike,
    reduced_dims: Dimensions | None = None,
    expert_dims: Dimensions = (),
    use_bias: bool = True,
    activation: Callable[[Tensor], Tensor] | None = None,
    variable_dtype: VariableDType | None = None,
    kernel_initializer: Initializer | None = None,
    name: str | None = None,
) -> Tensor:
    """Sums over `reduced_dims` (by default the last) and appends `new_dims`.

    Each index of `expert_dims` has weights of its own.
    """
    new, experts = Shape(new_dims), x.shape.select(expert_dims)
    reduced = x.shape.select(x.shape[-1] if reduced_dims is None else reduced_dims)
    # A kernel cannot have one name twice, as it would from d_model to d_model.
    x = mt.anonymize(x, [dim for dim in reduced if dim.name in new])
    reduced = x.shape.select([f"_{name}" if name in new else name for name in reduced.names])
    with mt.variable_scope(name, "dense"):
        shape = experts + reduced + new
        kernel = mt.get_variable(
            "kernel", shape, variable_dtype, kernel_initializer, input_dims=reduced
        )
        y = mt.einsum([mt.cast(x, kernel.dtype), kernel], x.shape - reduced + new)
        if use_bias:
            y += bias(experts + new, variable_dtype)
        return activation(y) if activation else y


def bias(shape: ShapeLike, variable_dtype: VariableDType | None = None) -> Tensor:
    """A variable named `bias` that starts at zero."""
    return mt.get_variable("bias", shape, variable_dtype, jax.nn.initializers.zeros, input_dims=())


def dense_relu_dense(
    x: Tensor,
    hidden_channels: Dimension,
    is_training: bool = False,
    dropout: float = 0.0,
    name: str | None = None,
) -> Tensor:
    """One hidden layer with no biases, from the last dimension of `x` and back to it."""
    with mt.variable_scope(name, "dense_relu_dense"):
        hidden = dense(x, hidden_channels, use_bias=False, activation=mt.relu, name="wi")
        hidden = mt.dropout(hidden, is_training, rate=dropout)
        return dense(hidden, x.shape[-1], use_bias=False, name="wo")


def embedding(
    indices: Tensor,
    vocab_dim: Dimension,
    output_dim: Dimension,
    variable_dtype: VariableDType | None = None,
    name: str = "embedding",
    initializer: Initializer | None = None,
) -> Tensor:
    """Rows of a table, which by default have a length of about 1."""
    initializer = initializer or jax.nn.initializers.normal(output_dim.size**-0.5)
    table = mt.get_variable(name, [vocab_dim, output_dim], variable_dtype, initializer)
    # The gradient adds up every use of a row, which a 16-bit sum cannot do.
    return mt.cast(mt.gather(mt.cast(table, "float32"), indices, vocab_dim), table.dtype)
