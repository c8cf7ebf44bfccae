"""Evens out a causal mask between the devices that split a sequence.

A late query sees more keys than an early one. With a kernel that skips hidden keys, the last device
would do nearly twice the mean work, and the others would wait for it. So each device cuts its
queries into two chunks, and swaps the second with its mirror device. Here chunk `c` sees `c + 1`
chunks of keys:

    device     its chunks   work      after the swap   work
    0          0 1          3         0 7              9
    1          2 3          7         2 5              9
    2          4 5          11        4 3              9
    3          6 7          15        6 1              9

The same swap brings the outputs home, so nothing outside attention sees another order.
"""

import jax
import jax.numpy as jnp
import numpy as np

from meshtrain.lowering.sharding.layout import Axes


def swap_second_halves(shard: jax.Array, axis: int, mesh_axes: Axes) -> jax.Array:
    """Inside `shard_map`, trades the second half of `shard` along `axis` for the mirror's."""
    # `ppermute` wants the mesh's order of axes. A device has the same mirror in any order.
    in_order = tuple(sorted(mesh_axes, key=jax.sharding.get_abstract_mesh().axis_names.index))
    devices = jax.lax.axis_size(mesh_axes)
    to_mirror = [(device, devices - 1 - device) for device in range(devices)]
    first, second = jnp.split(shard, 2, axis)
    return jnp.concatenate([first, jax.lax.ppermute(second, in_order, to_mirror)], axis)


def swapped_positions(length: int, devices: int) -> np.ndarray:
    """`[devices, 2, chunk]`: the place in the sequence of each query, after the swap."""
    positions = np.arange(length, dtype=np.int32).reshape(devices, 2, -1)
    return np.stack([positions[:, 0], positions[::-1, 1]], axis=1)
