"""Measures devices of a kind that has no published figures, such as simulated CPUs."""

import functools
import math
import os
import re
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from meshtrain.lowering import Mesh
from meshtrain.lowering.sharding.mesh import compute_capability
from meshtrain.planning.hardware.chips import Chip

_Program = Callable[[jax.Array], jax.Array]

_TRIES = 7  # Each program is timed this often, and the fastest run counts.
_CHAIN_LENGTH = 32  # What is too quick to time alone is done this many times in a row.


def measure(devices: Sequence[Any]) -> Chip:
    """The rates of one device while all are at work, from a second or two of small programs."""
    count, on_cpu = len(devices), devices[0].platform == "cpu"
    seconds = functools.partial(_seconds_on_every_device, devices)
    matrix_side, vector_length = (512, 2**21) if on_cpu else (4096, 2**26)
    vector_bytes = 4 * vector_length

    def square(x: jax.Array) -> jax.Array:
        return x @ x

    def all_reduce(x: jax.Array) -> jax.Array:
        return jax.lax.psum(x, "all")

    matrix_dtype = "float32" if on_cpu else "bfloat16"
    flops = 2 * matrix_side**3 / seconds(square, (matrix_side, matrix_side), matrix_dtype)
    # Adding 1 reads the vector and writes it.
    memory_bandwidth = 2 * vector_bytes / seconds(lambda x: x + 1, (vector_length,))
    # An all-reduce sends all but a device's own part of the vector, twice.
    sent_bytes = 2 * vector_bytes * max(count - 1, 1) / count
    link_bandwidth = sent_bytes / seconds(all_reduce, (vector_length,))
    # On tiny arrays, all that is left of the time is latency.
    hops = max(1, math.log2(count))
    hop_seconds = seconds(_chained(all_reduce), (8,)) / _CHAIN_LENGTH / hops
    kernel_seconds = seconds(_chained(square), (8, 8)) / _CHAIN_LENGTH

    return Chip(
        name=devices[0].device_kind,
        device_kind=re.escape(devices[0].device_kind),
        platform=devices[0].platform,
        flops=flops,
        memory_bytes=_memory_bytes(devices),
        memory_bandwidth=memory_bandwidth,
        link_bandwidth=link_bandwidth,
        island_size=count,
        hop_seconds=hop_seconds,
        kernel_seconds=kernel_seconds,
        efficiency=1.0,  # `flops` is already what a product reaches.
        attention_efficiency=1.0 if on_cpu else Chip.attention_efficiency,
        overlaps=not on_cpu,
        compute_capability=compute_capability(devices[0]),
    )


def dispatch_seconds(devices: Sequence[Any]) -> float:
    """What the host takes to start one small program, or one transfer."""
    increment = jax.jit(lambda x: x + 1)

    def alternate_between_two_devices() -> jax.Array:
        x = jnp.zeros(8)
        for index in range(_CHAIN_LENGTH):
            x = increment(jax.device_put(x, devices[index % 2]))
        return x

    dispatches = 2 * _CHAIN_LENGTH  # A transfer and a program each time.
    return _least_seconds(alternate_between_two_devices) / dispatches


def _memory_bytes(devices: Sequence[Any]) -> float:
    """A device's own limit if it reports one, and else its share of the hosts' memory."""
    local = devices[jax.process_index() * len(devices) // jax.process_count()]
    if local.process_index == jax.process_index() and (stats := local.memory_stats()):
        return stats["bytes_limit"]
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return host_bytes * jax.process_count() / len(devices)


def _seconds_on_every_device(
    devices: Sequence[Any], program: _Program, shape: tuple[int, ...], dtype: str = "float32"
) -> float:
    """The time in which all devices run `program` at once, each on its own array of `shape`."""
    mesh, spec = Mesh({"all": len(devices)}, devices).jax_mesh, PartitionSpec("all")
    run = jax.jit(jax.shard_map(program, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
    make_ones = functools.partial(jnp.ones, (len(devices) * shape[0], *shape[1:]), dtype)
    ones = jax.jit(make_ones, out_shardings=jax.NamedSharding(mesh, spec))()
    return _least_seconds(lambda: run(ones))


def _chained(program: _Program) -> _Program:
    """`program`, applied to its own result again and again."""

    def chain(x: jax.Array) -> jax.Array:
        for _ in range(_CHAIN_LENGTH):
            x = program(x)
        return x

    return chain


def _least_seconds(run: Callable[[], jax.Array]) -> float:
    return min(timeit.repeat(lambda: run().block_until_ready(), number=1, repeat=_TRIES))
