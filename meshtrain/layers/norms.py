"""Normalisation. Statistics are taken in float32, whatever the activations' type."""

import jax

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, VariableDType
from meshtrain.language.graph import Initializer
from meshtrain.language.shapes import DimensionLike, Dimensions, ShapeLike
from meshtrain.layers.linear import bias


def layer_norm(
    x: Tensor, dim: Dimensions, epsilon: float = 1e-6, name: str | None = None
) -> Tensor:
    """Gives `x` a mean of 0 and a variance of 1 over `dim`, then a learned `scale` and `bias`.

    The statistics are taken in float32, and the output has the dtype of `x`.
    """
    with mt.variable_scope(name, "layer_norm"):
        x32 = mt.cast(x, "float32")
        normed = unit_rms(x32 - mt.reduce_mean(x32, dim), dim, epsilon)
        return mt.cast(normed * _scale(x.shape.select(dim)) + bias(x.shape.select(dim)), x.dtype)


def rms_norm(
    x: Tensor,
    dim: Dimensions,
    epsilon: float = 1e-6,
    name: str | None = None,
    zero_centered: bool = False,
) -> Tensor:
    """Divides `x` by its root mean square over `dim`, then applies a learned `scale`.

    The statistics are taken in float32, and the output has the dtype of `x`.

    Args:
        zero_centered: The variable starts at 0, and 1 is added to it, as in Gemma.
    """
    with mt.variable_scope(name, "rms_norm"):
        normed = unit_rms(mt.cast(x, "float32"), dim, epsilon)
        if zero_centered:
            scale = 1 + mt.cast(_scale(x.shape.select(dim), jax.nn.initializers.zeros), "float32")
        else:
            scale = _scale(x.shape.select(dim))
        return mt.cast(normed * scale, x.dtype)


def batch_norm(
    x: Tensor,
    is_training: bool,
    momentum: float = 0.9,
    epsilon: float = 1e-9,
    dims_idx_start: int = 0,
    dims_idx_end: int = -1,
    init_zero: bool = False,
    name: str | None = None,
) -> Tensor:
    """Batch normalisation, by default over all dimensions but the last, on all devices together.

    Args:
        is_training: If True, it uses the batch's statistics and assigns the moving ones. If False,
            it uses the moving ones.
        momentum: The share of the moving statistics that each step keeps.
        dims_idx_start: With `dims_idx_end`, the slice of the dimensions to normalise over.
        init_zero: The learned scale starts at 0, and not 1.
    """
    reduced = x.shape.dims[dims_idx_start:dims_idx_end]
    shape = x.shape - reduced
    x32 = mt.cast(x, "float32")
    zeros, ones = jax.nn.initializers.zeros, jax.nn.initializers.ones
    float32 = VariableDType("float32")
    with mt.variable_scope(name, "batch_norm"):
        moving_mean = mt.get_variable("moving_mean", shape, float32, zeros, trainable=False)
        moving_variance = mt.get_variable("moving_variance", shape, float32, ones, trainable=False)
        if is_training:
            mean = mt.reduce_mean(x32, reduced)
            variance = mt.reduce_mean(mt.square(x32 - mean), reduced)
            mt.assign(moving_mean, momentum * moving_mean + (1 - momentum) * mean)
            mt.assign(moving_variance, momentum * moving_variance + (1 - momentum) * variance)
        else:
            mean, variance = moving_mean, moving_variance
        gain = mt.rsqrt(variance + epsilon) * _scale(shape, zeros if init_zero else ones)
        return mt.cast((x32 - mean) * gain + bias(shape), x.dtype)


def corr(x: Tensor, dim: DimensionLike, epsilon: float = 1e-20) -> Tensor:
    """The Pearson correlation of each pair of indices of `dim`, over all the other dimensions.

    >>> mt.layers.corr(mt.ones("batch:8,units:3"), "units").shape
    [units_1=3, units_2=3]
    """
    name, size = x.shape[dim]
    x = mt.cast(x, "float32")
    others = x.shape - name
    centred = x - mt.reduce_mean(x, others)
    norm = mt.sqrt(mt.reduce_sum(mt.square(centred), others))
    unit = centred / (norm + epsilon)
    pair = [Dimension(f"{name}_1", size), Dimension(f"{name}_2", size)]
    return mt.einsum([mt.rename_dimension(unit, name, new) for new in pair], pair)


def unit_rms(x: Tensor, dim: Dimensions, epsilon: float) -> Tensor:
    """`x` divided by its root mean square over `dim`."""
    return x * mt.rsqrt(mt.reduce_mean(mt.square(x), dim) + epsilon)


def _scale(shape: ShapeLike, initializer: Initializer = jax.nn.initializers.ones) -> Tensor:
    """A variable named `scale`."""
    return mt.get_variable("scale", shape, initializer=initializer, input_dims=())
