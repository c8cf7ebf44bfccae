"""Divides each node's GPUs among the processes that see them.

Left alone, JAX gives a Slurm task the one GPU whose number is `SLURM_LOCALID`. That idles seven of
eight GPUs under one task a node, and names a GPU that is not there under `--gpus-per-task`. Here
the processes compare the UUIDs of their GPUs, and those that see the same ones share them evenly:

    the processes see        they take, each by its own numbers
    [a b c d]                [0 1 2 3]
    [a b c d], [a b c d]     [0 1], [2 3]
    [a b], [c d]             [0 1], [0 1]

Numbers would not do: under Slurm's cgroups, every task with a GPU of its own calls it 0.
"""

import ctypes
from collections.abc import Sequence

from meshtrain.language.errors import UserError

_UUID_BYTES = 16


def visible_gpus() -> list[str]:
    """The UUIDs of this process's GPUs, in CUDA's order. Empty if there is no working driver.

    This asks the driver itself, since JAX must be given its GPUs before it starts.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):  # 0 is success.
        return []
    gpus = []
    for number in range(count.value):
        uuid = ctypes.create_string_buffer(_UUID_BYTES)
        if driver.cuDeviceGet(ctypes.byref(device), number):
            return []
        if driver.cuDeviceGetUuid_v2(uuid, device):
            return []
        gpus.append(uuid.raw.hex())
    return gpus


def share_gpus(visible: Sequence[Sequence[str]]) -> list[list[int]]:
    """From the GPUs that each process sees, the numbers of those that each one takes."""
    groups: dict[frozenset[str], list[int]] = {}
    for process, gpus in enumerate(visible):
        groups.setdefault(frozenset(gpus), []).append(process)
    if sum(map(len, groups)) > len(frozenset().union(*groups)):
        raise UserError(
            "the processes of a node see some of the same GPUs, but not all. Let each see all of "
            "the node's GPUs or only its own, or give each its JAX_LOCAL_DEVICE_IDS."
        )

    shares: list[list[int]] = [[] for _ in visible]
    for processes in groups.values():
        gpus = visible[processes[0]]
        size, left_over = divmod(len(gpus), len(processes))
        if left_over:
            counts = [str(n) for n in range(1, len(gpus) + 1) if len(gpus) % n == 0]
            raise UserError(
                f"{len(processes)} processes on one node cannot share its {len(gpus)} visible "
                f"GPU(s) evenly. Numbers of processes that work, as Slurm's --ntasks-per-node: "
                f"{', '.join(counts)}. Or give each process its JAX_LOCAL_DEVICE_IDS."
            )
        for place, process in enumerate(processes):
            taken = gpus[place * size : (place + 1) * size]
            shares[process] = [visible[process].index(gpu) for gpu in taken]
    return shares
