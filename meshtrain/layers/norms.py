"""Normalisation. Statistics are taken in float32, whatever the activations' type."""

import jax

from meshtrain import language as mt
from meshtrain.language import Dimension, Tensor, VariableDType
from meshtrain.language.shapes import DimensionLike, ShapeLike
from meshtrain.language.variables import Initializer
from meshtrain.layers.linear import bias


def layer_norm(
    x: Tensor, dim: DimensionLike, epsilon: float = 1e-6, name: str | None = None
) -> Tensor:
    with mt.variable_scope(name, "layer_norm"):
        wide = mt.cast(x, "float32")
        normed = _unit_rms(wide - mt.reduce_mean(wide, dim), dim, epsilon)
        return mt.cast(normed * _scale(x.shape[dim]) + bias(x.shape[dim]), x.dtype)


def rms_norm(
    x: Tensor, dim: DimensionLike, epsilon: float = 1e-6, name: str | None = None
) -> Tensor:
    with mt.variable_scope(name, "rms_norm"):
        normed = _unit_rms(mt.cast(x, "float32"), dim, epsilon)
        return mt.cast(normed * _scale(x.shape[dim]), x.dtype)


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
    """Normalises over `x.shape[dims_idx_start:dims_idx_end]`, whatever devices those lie on.

    Training also moves the running statistics, which are used at other times.
    """
    reduced = x.shape.dims[dims_idx_start:dims_idx_end]
    shape, wide = x.shape - reduced, mt.cast(x, "float32")
    zeros, ones = jax.nn.initializers.zeros, jax.nn.initializers.ones
    with mt.variable_scope(name, "batch_norm"):
        mean, variance = (
            mt.get_variable(statistic, shape, VariableDType(), first, trainable=False)
            for statistic, first in (("moving_mean", zeros), ("moving_variance", ones))
        )
        if is_training:
            batch_mean = mt.reduce_mean(wide, reduced)
            batch_variance = mt.reduce_mean(mt.square(wide - batch_mean), reduced)
            for moving, new in ((mean, batch_mean), (variance, batch_variance)):
                mt.assign(moving, momentum * moving + (1 - momentum) * new)
            mean, variance = batch_mean, batch_variance
        gain = mt.rsqrt(variance + epsilon) * _scale(shape, zeros if init_zero else ones)
        return mt.cast((wide - mean) * gain + bias(shape), x.dtype)


def corr(x: Tensor, dim: DimensionLike, epsilon: float = 1e-20) -> Tensor:
    """The correlation of each pair of entries of `dim`, as `[<dim>_1, <dim>_2]`."""
    name, size = x.shape[dim]
    x, others = mt.cast(x, "float32"), x.shape - name
    centred = x - mt.reduce_mean(x, others)
    unit = centred / (mt.sqrt(mt.reduce_sum(mt.square(centred), others)) + epsilon)
    pair = [Dimension(f"{name}_{index}", size) for index in (1, 2)]
    return mt.einsum([mt.rename_dimension(unit, name, new) for new in pair], pair)


def _unit_rms(x: Tensor, dim: DimensionLike, epsilon: float) -> Tensor:
    return x * mt.rsqrt(mt.reduce_mean(mt.square(x), dim) + epsilon)


def _scale(shape: ShapeLike, initializer: Initializer = jax.nn.initializers.ones) -> Tensor:
    return mt.get_variable("scale", shape, initializer=initializer, input_dims=())
