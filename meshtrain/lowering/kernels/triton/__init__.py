"""Our own attention for GPUs, in Pallas's Triton backend. It is imported only once it is chosen."""

import jax

from meshtrain.lowering.kernels.heavy import Target

_REMOVED_IN = (0, 12, 2)


def backend_obstacles(target: Target) -> list[str]:
    """What keeps any kernel in that backend from running. Off a GPU, Pallas interprets them."""
    if jax.__version_info__ >= _REMOVED_IN:
        return [f"JAX {jax.__version__}, which has no Triton backend"]
    if target.platform == "gpu" and not target.is_a100_or_later:
        return ["any GPU but NVIDIA's from the A100 on"]
    return []
