"""Layers that multiply by a table of weights."""

from collections.abc import Callable

import jax

from meshtrain import language as mt
from meshtrain.language import Dimension, Shape, Tensor, VariableDType
from meshtrain.language.graph import Initializer, current_graph
from meshtrain.language.operations.indexing import look_up
from meshtrain.language.shapes import Dimensions, ShapeLike
from meshtrain.layers.transforms import Projection, matrix_of, project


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
    """A fully connected layer, `activation(x . kernel + bias)`.

    Args:
        new_dims: The dimensions that the output gains, at its end.
        reduced_dims: The dimensions of `x` that are summed over. By default, its last.
        expert_dims: Dimensions of `x` of which each index has weights of its own.
        name: The scope of the variables `kernel` and `bias`.

    >>> y = mt.layers.dense(mt.ones("batch:8,d_model:12"), "heads:3,d_kv:4", name="query")
    >>> y.shape, y.graph.variables["query/kernel"].shape
    ([batch=8, heads=3, d_kv=4], [d_model=12, heads=3, d_kv=4])
    """
    new = Shape(new_dims)
    experts = x.shape.select(expert_dims)
    reduced = x.shape.select(x.shape[-1] if reduced_dims is None else reduced_dims)
    # A kernel cannot have one name twice, so from d_model to d_model it is [_d_model, d_model].
    clashing = [dim for dim in reduced if dim.name in new]
    x = mt.anonymize(x, clashing)
    reduced = x.shape.select([f"_{dim.name}" if dim in clashing else dim for dim in reduced])

    with mt.variable_scope(name, "dense"):
        full_name = current_graph(x).own_name("kernel")
        y = project(
            Projection(full_name, experts, reduced, new, variable_dtype, kernel_initializer), x
        )
        if use_bias:
            y += bias(experts + new, variable_dtype)
        return activation(y) if activation else y


def dense_matrix(name: str, reduced_dims: ShapeLike, new_dims: ShapeLike) -> Tensor:
    """The kernel of the `dense` layer of this name, with any adapter added to it."""
    with mt.variable_scope(name):
        full_name = current_graph().own_name("kernel")
        shapes = Shape(), Shape(reduced_dims), Shape(new_dims)
        return matrix_of(Projection(full_name, *shapes, dtype=None, initializer=None))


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
    """A feed-forward layer: from the last dimension of `x` to `hidden_channels`, a ReLU, and back.

    It has no biases. `dropout` is the rate at which hidden units are dropped in training.
    """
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
    """Looks up `indices` in a variable `[vocab_dim, output_dim]`, named `name`.

    By default each row of the table starts with a norm of about 1.

    >>> vocab, d_model = mt.Shape("vocab:100,d_model:4")
    >>> mt.layers.embedding(mt.zeros("batch:8,length:16", "int32"), vocab, d_model).shape
    [batch=8, length=16, d_model=4]
    """
    initializer = initializer or jax.nn.initializers.normal(output_dim.size**-0.5)
    table = mt.get_variable(name, [vocab_dim, output_dim], variable_dtype, initializer)
    return look_up(table, indices, vocab_dim)
