"""A grid of devices with named axes."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils

from meshtrain.language.errors import UserError, refuse
from meshtrain.language.shapes import Pairs, Shape, parse_pairs


def parse_mesh_shape(shape: Pairs, device_count: int) -> Shape:
    """Reads `"batch:-1,model:2"`, where -1 takes the devices that the other axes leave."""
    pairs = parse_pairs(shape, "batch:4,model:2")
    open_axes = [name for name, size in pairs if str(size) == "-1"]
    if len(open_axes) > 1:
        raise UserError(f"mesh {shape!r} has more than one size of -1")
    fixed = Shape([pair for pair in pairs if pair[0] not in open_axes])
    rest = max(1, device_count // fixed.size)
    return Shape([(name, rest if name in open_axes else size) for name, size in pairs])


def device_count_faults(shape: Shape, device_count: int) -> list[str]:
    if shape.size == device_count:
        return []
    return [
        f"mesh {shape} needs {shape.size} devices, but there are {device_count}. Make its sizes "
        f"multiply to {device_count} (one may be -1 for the rest), or simulate devices with "
        f"--cpu_devices={shape.size} (in Python, JAX's jax_num_cpu_devices)."
    ]


class Mesh:
    """`Mesh("batch:4,model:2")`, over all the given devices or else the first that JAX has."""

    def __init__(self, shape: Pairs = "", devices: Sequence[jax.Device] | None = None) -> None:
        available = list(jax.devices() if devices is None else devices)
        self.shape = parse_mesh_shape(shape, len(available))
        self.devices = available[: self.shape.size] if devices is None else available
        refuse(device_count_faults(self.shape, len(self.devices)))
        self.platform = self.devices[0].platform
        # A stand-in is a device that can be compiled for, and is not there to run anything.
        self.is_stand_in = self.devices[0].client.runtime_type == "compile_only_runtime"
        grid = _arranged(self.devices, self.shape.sizes or (1,))
        # The constructor's axes are "auto", the only kind that takes sharding constraints.
        self.jax_mesh = jax.sharding.Mesh(grid, self.shape.names or ("device",))

    def __repr__(self) -> str:
        return f"Mesh({','.join(f'{name}:{size}' for name, size in self.shape)!r})"


def across_islands(sizes: Sequence[int], islands: int) -> list[int]:
    """How far each axis reaches over the slow links between islands: the outermost axes first."""
    reach = []
    for size in sizes:
        reach.append(math.gcd(size, islands))
        islands //= reach[-1]
    return reach


def _arranged(devices: Sequence[jax.Device], sizes: Sequence[int]) -> np.ndarray:
    """An island is a TPU slice, a node of GPUs, or a process of simulated devices."""
    by_process = devices[0].platform == "cpu"
    islands = {d.process_index if by_process else getattr(d, "slice_index", 0) for d in devices}
    if len(islands) == 1:
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    reach = across_islands(sizes, len(islands))
    within = [size // n for size, n in zip(sizes, reach, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, reach, devices, process_is_granule=by_process, allow_split_physical_axes=True
    )
