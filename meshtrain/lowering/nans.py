"""Finds the first NaN of a function that runs without `jit`, in its forward or backward pass."""

import functools

import jax
import jax.numpy as jnp


def check(array: jax.Array, label: str) -> None:
    """Raises `FloatingPointError`, with the label, if the array holds a NaN."""
    if jnp.issubdtype(array.dtype, jnp.floating) and _in_any_microbatch(jnp.isnan(array).any()):
        raise FloatingPointError(f"{label} is the first operation to make a NaN")


@jax.custom_batching.custom_vmap
def _in_any_microbatch(flag: jax.Array) -> jax.Array:
    """Returns the flag. Under a pipeline's `vmap`, returns one flag for all the microbatches.

    Python cannot branch on a flag that is batched.
    """
    return flag


@_in_any_microbatch.def_vmap
def _any_under_vmap(
    _axis_size: int, _is_batched: list[bool], flags: jax.Array
) -> tuple[jax.Array, bool]:
    """From `[microbatches]` flags to one, and False to say that the result is not batched."""
    return flags.any(), False


@functools.partial(jax.custom_vjp, nondiff_argnums=[1])
def with_checked_gradient(array: jax.Array, label: str) -> jax.Array:
    """Returns the array unchanged, and applies `check` to its gradient in the backward pass."""
    return array


def _forward(array: jax.Array, _label: str) -> tuple[jax.Array, None]:
    return array, None


def _backward(label: str, _residuals: None, gradient: jax.Array) -> tuple[jax.Array]:
    check(gradient, label)
    return (gradient,)


with_checked_gradient.defvjp(_forward, _backward)
