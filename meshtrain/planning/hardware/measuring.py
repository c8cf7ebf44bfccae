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
from meshtrain.planning.hardware.chips import Chip

Step = Callable[[jax.Array], jax.Array]

_TRIES = 7
_CHAIN = 32


def measure(devices: Sequence[Any]) -> Chip:
    """The rates of one device while all are at work, from a second or two of small programs."""
    count, on_cpu = len(devices), devices[0].platform == "cpu"
    mesh, spec = Mesh({"all": count}, devices).jax_mesh, PartitionSpec("all")
    side, entries = (512, 2**21) if on_cpu else (4096, 2**26)

    def seconds(function: Step, *sizes: int, dtype: str = "float32") -> float:
        each = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        ones = functools.partial(jnp.ones, (count * sizes[0], *sizes[1:]), dtype)
        run, x = jax.jit(each), jax.jit(ones, out_shardings=jax.NamedSharding(mesh, spec))()
        return _least_seconds(lambda: run(x))

    def chained(step: Step) -> Step:
        return lambda x: functools.reduce(lambda y, _: step(y), range(_CHAIN), x)

    summed = functools.partial(jax.lax.psum, axis_name="all")
    product = seconds(lambda x: x @ x, side, side, dtype="float32" if on_cpu else "bfloat16")
    local = devices[jax.process_index() * len(devices) // jax.process_count()]
    stats = local.memory_stats() if local.process_index == jax.process_index() else None
    host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Chip(
        name=devices[0].device_kind,
        device_kind=re.escape(devices[0].device_kind),
        platform=devices[0].platform,
        flops=2 * side**3 / product,
        memory_bytes=stats["bytes_limit"] if stats else host_memory * jax.process_count() / count,
        memory_bandwidth=8 * entries / seconds(lambda x: x + 1, entries),
        link_bandwidth=8 * entries * max(count - 1, 1) / count / seconds(summed, entries),
        island_size=count,
        hop_seconds=seconds(chained(summed), 8) / _CHAIN / max(1, math.log2(count)),
        kernel_seconds=seconds(chained(lambda x: x @ x), 8, 8) / _CHAIN,
        efficiency=1.0,
        overlaps=not on_cpu,
    )


def dispatch_seconds(devices: Sequence[Any]) -> float:
    """What the host takes to start one small program, or one transfer."""
    step = jax.jit(lambda x: x + 1)

    def to_and_fro() -> jax.Array:
        x = jnp.zeros(8)
        for index in range(_CHAIN):
            x = step(jax.device_put(x, devices[index % 2]))
        return x

    return _least_seconds(to_and_fro) / _CHAIN / 2


def _least_seconds(run: Callable[[], jax.Array]) -> float:
    return min(timeit.repeat(lambda: run().block_until_ready(), number=1, repeat=_TRIES))
