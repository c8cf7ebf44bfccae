"""Compiles a step to learn its peak memory, for hardware that need not be here."""

import importlib.metadata
import importlib.util
import os
import re
import warnings
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from meshtrain.language.errors import UserError, check_choice
from meshtrain.lowering.kernels.heavy import overflows_a_kernels_memory
from meshtrain.planning.hardware import gpu_descriptions
from meshtrain.planning.hardware.machines import Hardware

# Without these, libtpu asks the cloud's metadata server what machine it is on.
_OFFLINE_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_LOG_DIR": "disabled",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
}
# The ways in which XLA's out-of-memory errors say how much was needed.
_BYTES_IN_ERROR = re.compile(
    r"Used ([\d.]+[BKMGT]) of"
    r"|temporaries \(([\d.]+[BKMGT])"
    r"|size=(\d+)"
)
_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def target_devices(hardware: Hardware) -> list[Any] | None:
    """Stand-ins for the chips, to compile for; or None if there is no compiler for them here."""
    chip = hardware.chip
    if chip.topology and chip.platform == "tpu" and importlib.util.find_spec("libtpu"):
        return _tpu_stand_ins(hardware)
    if chip.topology and chip.platform == "gpu" and has_cuda_plugin():
        return _gpu_stand_ins(hardware)
    return None


def has_cuda_plugin() -> bool:
    """Whether the cuda extra is installed, with or without a GPU."""
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any(name.startswith("xla_cuda") for name in plugins.names)


def _gpu_stand_ins(hardware: Hardware) -> list[Any]:
    """Devices that XLA's GPU compiler takes as a target, made from a description of the chip."""
    chip, gpu = hardware.chip, str(hardware.chip.topology)
    check_choice("GPU topology", gpu, gpu_descriptions.GPUS)
    (per_node,) = hardware.grid
    if per_node * hardware.islands != hardware.count:
        raise UserError(f"{hardware.name} is not whole nodes of {chip.island_size} GPUs")
    try:
        topology = topologies.get_topology_desc(
            gpu,
            "cuda",
            target_config=gpu_descriptions.target_config(gpu),
            topology=f"{hardware.islands}x1x{per_node}",  # NVLink domains, their hosts, GPUs.
        )
    except NotImplementedError as error:
        raise UserError(
            "JAX's CUDA plugin did not load. With no GPU, set JAX_PLATFORMS=cpu."
        ) from error
    return list(topology.devices)


def _tpu_stand_ins(hardware: Hardware) -> list[Any]:
    """Devices that libtpu takes as a target, made from a topology's name such as `v5e:4x8`."""
    chip = hardware.chip
    for name, value in _OFFLINE_TPU.items():
        os.environ.setdefault(name, value)
    options: dict[str, Any] = {}
    if chip.cores > 1:  # A chip's cores act as one device.
        options["chip_config_name"] = "megacore"
    if hardware.chips < 4:  # Less than a whole host. Its bounds always have three entries.
        options["chips_per_host_bounds"] = (*hardware.grid, 1)[:3]
    name = f"{chip.topology}:{'x'.join(map(str, hardware.grid))}"
    try:
        topology = topologies.get_topology_desc(name, "tpu", num_slices=hardware.islands, **options)
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"the TPU compiler knows no {hardware.name} ({name}): {error}") from error
    return list(topology.devices)


class Verdict(NamedTuple):
    """What the compiler says of a step."""

    peak_bytes: int  # On one device.
    compiled: jax.stages.Compiled | None  # None if the compiler found that it does not fit.


def compile_step(lowered: jax.stages.Lowered) -> Verdict:
    """Compiles a step. If the compiler finds it too large, that is a verdict and not an error."""
    try:
        with warnings.catch_warnings():  # What was compiled for stand-ins cannot be loaded again.
            warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
            compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        needed = _bytes_needed(str(error))
        if needed is None:
            raise
        return Verdict(needed, None)
    return Verdict(_peak_bytes(compiled), compiled)


def _bytes_needed(message: str) -> int | None:
    """The size that an out-of-memory error names, such as `17.5G`. None for any other error."""
    match = _BYTES_IN_ERROR.search(message)
    if "RESOURCE_EXHAUSTED" not in message or not match or overflows_a_kernels_memory(message):
        return None
    amount = next(group for group in match.groups() if group)
    if amount.isdecimal():
        return int(amount)
    return int(float(amount[:-1]) * _UNITS[amount[-1]])


def _peak_bytes(compiled: jax.stages.Compiled) -> int:
    """The TPU compiler's own peak. Elsewhere, the sum of arguments, temporaries and outputs."""
    memory = compiled.memory_analysis()
    assert memory
    mesh = jax.tree.leaves(compiled.output_shardings)[0].mesh
    if mesh.devices.flat[0].platform == "tpu":
        return memory.peak_memory_in_bytes
    # An aliased output reuses the buffer of a donated argument.
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_outputs
