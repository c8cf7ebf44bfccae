"""Normalisation. Statistics are taken in float32, whatever the activations' type."""

import jax

from meshtrain import language as mt
from meshtrain.language import Tensor
from meshtrain.language.shapes import DimensionLike, ShapeLike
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


def _unit_rms(x: Tensor, dim: DimensionLike, epsilon: float) -> Tensor:
    return x * mt.rsqrt(mt.reduce_mean(mt.square(x), dim) + epsilon)


def _scale(shape: ShapeLike) -> Tensor:
    return mt.get_variable("scale", shape, initializer=jax.nn.initializers.ones, input_dims=())
