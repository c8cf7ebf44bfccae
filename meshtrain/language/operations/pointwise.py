"""Elementwise operations. Operands are matched by dimension name and broadcast."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshtrain.language.tensor import Operand, Tensor, elementwise


def _unary(function: Callable[..., jax.Array]) -> Callable[[Operand], Tensor]:
    def operation(x: Operand) -> Tensor:
        return elementwise(function, x)

    return operation


def _binary(function: Callable[..., jax.Array]) -> Callable[[Operand, Operand], Tensor]:
    def operation(x1: Operand, x2: Operand) -> Tensor:
        """The operands are matched by dimension name."""
        return elementwise(function, x1, x2)

    return operation


add = _binary(jnp.add)
sub = _binary(jnp.subtract)
multiply = _binary(jnp.multiply)
divide = _binary(jnp.divide)
floordiv = _binary(jnp.floor_divide)
mod = _binary(jnp.mod)
pow = _binary(jnp.power)
maximum = _binary(jnp.maximum)
minimum = _binary(jnp.minimum)

equal = _binary(jnp.equal)
not_equal = _binary(jnp.not_equal)
less = _binary(jnp.less)
less_equal = _binary(jnp.less_equal)
greater = _binary(jnp.greater)
greater_equal = _binary(jnp.greater_equal)
logical_and = _binary(jnp.logical_and)
logical_or = _binary(jnp.logical_or)

logical_not = _unary(jnp.logical_not)
negative = _unary(jnp.negative)
abs = _unary(jnp.abs)
sign = _unary(jnp.sign)
floor = _unary(jnp.floor)
reciprocal = _unary(jnp.reciprocal)
exp = _unary(jnp.exp)
log = _unary(jnp.log)
sqrt = _unary(jnp.sqrt)
rsqrt = _unary(jax.lax.rsqrt)
square = _unary(jnp.square)
sin = _unary(jnp.sin)
cos = _unary(jnp.cos)
erf = _unary(jax.lax.erf)

tanh = _unary(jnp.tanh)
sigmoid = _unary(jax.nn.sigmoid)
relu = _unary(jax.nn.relu)
elu = _unary(jax.nn.elu)
softplus = _unary(jax.nn.softplus)
swish = _unary(jax.nn.silu)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Tensor:
    return elementwise(jnp.where, condition, if_true, if_false)


def clip_by_value(x: Tensor, clip_value_min: Operand, clip_value_max: Operand) -> Tensor:
    return elementwise(jnp.clip, x, clip_value_min, clip_value_max)


def gelu(x: Tensor, approximate: bool = True) -> Tensor:
    """By default the tanh approximation, as in Mesh TensorFlow and GPT-2. BERT's is exact."""
    return elementwise(lambda array: jax.nn.gelu(array, approximate), x, name="gelu")


def leaky_relu(x: Tensor, alpha: float = 0.2) -> Tensor:
    return elementwise(
        lambda array: jnp.where(array > 0, array, alpha * array), x, name="leaky_relu"
    )


def selu(x: Tensor) -> Tensor:
    """At 0 it has the slope of its right side, as in Mesh TensorFlow."""
    return where(x < 0, elementwise(jax.nn.selu, x), 1.0507009873554805 * x)


def squared_relu(x: Tensor) -> Tensor:
    return square(relu(x))


def stop_gradient(x: Tensor) -> Tensor:
    y = elementwise(jax.lax.stop_gradient, x)
    y.operation.has_gradient = False
    return y


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    if x.dtype == jnp.dtype(dtype):
        return x
    return elementwise(lambda array: array.astype(dtype), x, name="cast")
