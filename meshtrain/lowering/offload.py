"""Offload: arrays that wait in the host's memory while the device has no use for them.

JAX calls that memory `pinned_host`. A device cannot compute on it, so a program says where an array
moves, with `to_device` and `to_host`, and XLA makes each move an asynchronous copy.

A CPU has the same memory kinds and runs the same program. Its two memories are one, so nothing is
saved there.
"""

import math
from typing import Any, Literal

import jax
from jax.sharding import NamedSharding

from meshtrain.language import Shape

Offloadable = Literal["activations", "optimizer"]

# What each value of `OFFLOAD` moves to the host.
OFFLOADS: dict[str, tuple[Offloadable, ...]] = {
    "none": (),
    "activations": ("activations",),
    "optimizer": ("optimizer",),
    "both": ("activations", "optimizer"),
}
HOST_MEMORY = "pinned_host"
NO_STATE_TO_OFFLOAD = (
    "OFFLOAD moves the optimizer state that has the shape of a weight matrix, and this optimizer "
    "has none. Set OFFLOAD to 'none' or 'activations'."
)


def may_wait_on_host(layer_shape: Shape) -> bool:
    """Whether an array of this shape, or a stack of them, is offloaded.

    A scalar or a vector is not. It is small, and in a stack it is only a part of a TPU's tile.
    """
    return len(layer_shape) >= 2


def on_host(sharding: NamedSharding) -> NamedSharding:
    """The same shards, each in the memory of its device's host."""
    # Stand-in GPUs list no memories, so their mesh would drop the kind. An abstract one keeps it.
    mesh = sharding.mesh if sharding.memory_kind else sharding.mesh.abstract_mesh
    return NamedSharding(mesh, sharding.spec, memory_kind=HOST_MEMORY)


def device_bytes(arrays: Any) -> int:
    """What one device holds of a pytree of arrays, or of their stand-ins."""
    return sum(shard_bytes(x) for x in jax.tree.leaves(arrays) if not is_on_host(x))


def shard_bytes(x: Any) -> int:
    return math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize


def is_on_host(array: Any) -> bool:
    """Whether an array, or a `ShapeDtypeStruct`, lies in host memory."""
    return bool(array.sharding.memory_kind == HOST_MEMORY)


def to_device(arrays: Any) -> Any:
    return jax.device_put(arrays, jax.memory.Space.Device)


def to_host(arrays: Any) -> Any:
    return jax.device_put(arrays, jax.memory.Space.Host)
