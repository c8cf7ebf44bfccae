"""Finds the first NaN of a function that runs without `jit`, in its forward or backward pass."""

import functools

import jax
import jax.numpy as jnp


def check(array: jax.Array, label: str) -> None:
    if jnp.issubdtype(array.dtype, jnp.floating) and _in_any_microbatch(jnp.isnan(array).any()):
        raise FloatingPointError(f"{label} is the first operation to make a NaN")


@jax.custom_batching.custom_vmap
def _in_any_microbatch(flag: jax.Array) -> jax.Array:
    """Under a pipeline's `vmap`, one flag for all the microbatches, so that Python can branch."""
    return flag


_in_any_microbatch.def_vmap(lambda _size, _is_batched, flags: (flags.any(), False))


@functools.partial(jax.custom_vjp, nondiff_argnums=[1])
def with_checked_gradient(array: jax.Array, label: str) -> jax.Array:
    return array


def _backward(label: str, _: None, gradient: jax.Array) -> tuple[jax.Array]:
    check(gradient, label)
    return (gradient,)


with_checked_gradient.defvjp(lambda array, _: (array, None), _backward)
