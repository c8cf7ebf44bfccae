"""Elementwise operations. Operands are matched by dimension name and broadcast."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshtrain.language.tensor import Operand, Tensor, elementwise


def _lifted(function: Callable[..., jax.Array]) -> Callable[..., Tensor]:
    def operation(*operands: Operand) -> Tensor:
        return elementwise(function, *operands)

    operation.__doc__ = f"JAX's `{function.__name__}`, with operands matched by dimension name."
    return operation


add = _lifted(jnp.add)
sub = _lifted(jnp.subtract)
multiply = _lifted(jnp.multiply)
divide = _lifted(jnp.divide)
floordiv = _lifted(jnp.floor_divide)
mod = _lifted(jnp.mod)
pow = _lifted(jnp.power)
maximum = _lifted(jnp.maximum)
minimum = _lifted(jnp.minimum)
clip_by_value = _lifted(jnp.clip)
where = _lifted(jnp.where)

equal = _lifted(jnp.equal)
not_equal = _lifted(jnp.not_equal)
less = _lifted(jnp.less)
less_equal = _lifted(jnp.less_equal)
greater = _lifted(jnp.greater)
greater_equal = _lifted(jnp.greater_equal)
logical_and = _lifted(jnp.logical_and)
logical_or = _lifted(jnp.logical_or)
logical_not = _lifted(jnp.logical_not)

negative = _lifted(jnp.negative)
abs = _lifted(jnp.abs)
sign = _lifted(jnp.sign)
floor = _lifted(jnp.floor)
reciprocal = _lifted(jnp.reciprocal)
exp = _lifted(jnp.exp)
log = _lifted(jnp.log)
sqrt = _lifted(jnp.sqrt)
rsqrt = _lifted(jax.lax.rsqrt)
square = _lifted(jnp.square)
sin = _lifted(jnp.sin)
cos = _lifted(jnp.cos)
erf = _lifted(jax.lax.erf)

tanh = _lifted(jnp.tanh)
sigmoid = _lifted(jax.nn.sigmoid)
relu = _lifted(jax.nn.relu)
elu = _lifted(jax.nn.elu)
softplus = _lifted(jax.nn.softplus)
swish = _lifted(jax.nn.silu)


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
