"""Tells XLA's scheduler about how long a GPU kernel takes.

The scheduler prices a kernel that it cannot see into at next to nothing. It then finds no work to
hide an all-gather behind, and waits for the weights of every expert.
"""

import contextlib

from jax.experimental.xla_metadata import set_xla_metadata

# By the major compute capability, about what a fused kernel reaches in bfloat16. A rate that is too
# high is safe: collectives then start earlier than they need to.
_FLOPS_A_SECOND = {8: 2e14, 9: 6e14}
_ON_LATER_GPUS = 1.3e15


def takes(flops: float, compute_capability: float) -> contextlib.AbstractContextManager[None]:
    """Marks each operation that is traced inside as one of so many FLOPs."""
    rate = _FLOPS_A_SECOND.get(int(compute_capability), _ON_LATER_GPUS)
    return set_xla_metadata(latency_metadata=str(round(1e9 * flops / rate)))  # In nanoseconds.
