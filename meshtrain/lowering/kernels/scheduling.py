"""Marks a GPU kernel with its work, for XLA's scheduler and for the planner.

The scheduler prices a kernel that it cannot see into at next to nothing. It then finds no work to
hide an all-gather behind, and waits for the weights of every expert.
"""

import contextlib

from jax.experimental.xla_metadata import set_xla_metadata

# By the major compute capability, about what a fused kernel reaches in bfloat16. A rate that is too
# high is safe: collectives then start earlier than they need to.
_FLOPS_A_SECOND = {8: 2e14, 9: 6e14}
_ON_LATER_GPUS = 1.3e15

# Fused attention's backward pass has five products, since it makes the logits again, to two.
ATTENTION_BACKWARD = 2.5


def takes(
    flops: float, compute_capability: float, attends: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Marks each operation that is traced inside as attention, or a product, of so many FLOPs.

    They are FLOPs in 16 bits, so a product in 8 counts half.
    """
    rate = _FLOPS_A_SECOND.get(int(compute_capability), _ON_LATER_GPUS)
    work = {"attention_flops" if attends else "product_flops": str(round(flops))}
    return set_xla_metadata(latency_metadata=str(round(1e9 * flops / rate)), **work)  # Nanoseconds.
