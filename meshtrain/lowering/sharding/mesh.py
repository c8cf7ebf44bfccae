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
    fixed_axes = Shape([(name, size) for name, size in pairs if name not in open_axes])
    open_size = max(1, device_count // fixed_axes.size)
    return Shape([(name, open_size if name in open_axes else size) for name, size in pairs])


def device_count_faults(shape: Shape, device_count: int) -> list[str]:
    """A message if the mesh does not have exactly this many devices, and otherwise none."""
    if shape.size == device_count:
        return []
    return [
        f"mesh {shape} needs {shape.size} devices, but there are {device_count}. Make the sizes in "
        f"MESH_SHAPE multiply to {device_count}; one may be -1 for the rest. A plan.gin suits only "
        f"the hardware that it names. On a CPU, --cpu_devices={shape.size} simulates devices (in "
        "Python, JAX's jax_num_cpu_devices)."
    ]


def is_stand_in(device: jax.Device) -> bool:
    """Whether the device can only be compiled for, and is not there to run anything."""
    return device.client.runtime_type == "compile_only_runtime"


def compute_capability(device: jax.Device) -> float:
    """An NVIDIA GPU's generation, such as 9.0 for an H100. It is 0 for any other device."""
    version = str(getattr(device, "compute_capability", ""))  # AMD's is a name, such as "gfx942".
    return float(version) if version[:1].isdigit() else 0


class Mesh:
    """A grid of devices with named axes. Layout rules say which dimensions each axis splits.

        mt.Mesh()                                 # One device.
        mt.Mesh("data:4,model:2")                 # The first 8 devices.
        mt.Mesh("data:-1,model:2")                # All devices.
        mt.Mesh("model:2", jax.devices()[2:4])    # These two.

    Where there are several TPU slices or GPU nodes, the first axes cross the slow links between
    them. So put the axis with the most traffic last.

    Args:
        shape: The name and size of each axis, as a string, a mapping or a list of pairs. One size
            may be -1, for the devices that the other axes leave.
        devices: Exactly the devices to use. By default, the first of `jax.devices()`.
    """

    def __init__(self, shape: Pairs = "", devices: Sequence[jax.Device] | None = None) -> None:
        available = list(jax.devices() if devices is None else devices)
        self.shape = parse_mesh_shape(shape, len(available))
        self.devices = available[: self.shape.size] if devices is None else available
        refuse(device_count_faults(self.shape, len(self.devices)))
        self.platform = self.devices[0].platform
        self.device_kind = self.devices[0].device_kind
        self.compute_capability = compute_capability(self.devices[0])
        self.is_stand_in = is_stand_in(self.devices[0])
        grid = _device_grid(self.devices, self.shape.sizes or (1,))
        # The constructor's axes are "auto", the only kind that takes sharding constraints.
        self.jax_mesh = jax.sharding.Mesh(grid, self.shape.names or ("device",))

    def __repr__(self) -> str:
        axes = ",".join(f"{name}:{size}" for name, size in self.shape)
        return f"Mesh({axes!r})"


def island_count(devices: Sequence[jax.Device]) -> int:
    """The number of TPU slices, or of GPU nodes, that the devices are in."""
    return len({getattr(device, "slice_index", 0) for device in devices})


def across_islands(sizes: Sequence[int], islands: int) -> list[int]:
    """For each axis of these sizes, the number of islands that it spans.

    An island is a group of devices with fast links: a TPU slice, or a node of GPUs. The first axes
    take as many islands as they can, so axes of sizes (2, 8, 4) on 8 islands span [2, 4, 1].
    """
    spans = []
    islands_left = islands
    for size in sizes:
        span = math.gcd(size, islands_left)
        spans.append(span)
        islands_left //= span
    return spans


def _device_grid(devices: Sequence[jax.Device], sizes: Sequence[int]) -> np.ndarray:
    """The devices as an array of these sizes, in which neighbours have fast links."""
    # Among simulated devices, a process stands for an island.
    by_process = devices[0].platform == "cpu"
    islands = len({x.process_index for x in devices}) if by_process else island_count(devices)
    if islands == 1:
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)

    spans = across_islands(sizes, islands)
    island_sizes = [size // span for size, span in zip(sizes, spans, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        island_sizes, spans, devices, process_is_granule=by_process, allow_split_physical_axes=True
    )
