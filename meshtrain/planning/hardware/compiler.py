"""The compiler's verdict on a step, for hardware that need not be here."""

import importlib.metadata
import importlib.util
import os
import re
import warnings
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from meshtrain.language.errors import UserError, check_choice
from meshtrain.planning.hardware import gpu_descriptions
from meshtrain.planning.hardware.chips import Hardware

# Without these, libtpu asks the cloud's metadata server what machine it is on.
_OFFLINE_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_LOG_DIR": "disabled",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "true",
}
_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def target_devices(hardware: Hardware) -> list[Any] | None:
    """Stand-ins for the chips, to compile for; or None if there is no compiler for them here."""
    chip = hardware.chip
    if chip.topology and chip.platform == "tpu" and importlib.util.find_spec("libtpu"):
        return _tpu_stand_ins(hardware)
    if chip.topology and chip.platform == "gpu" and _has_cuda_plugin():
        return _gpu_stand_ins(hardware)
    return None


def _has_cuda_plugin() -> bool:
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any(name.startswith("xla_cuda") for name in plugins.names)


def _gpu_stand_ins(hardware: Hardware) -> list[Any]:
    chip, gpu = hardware.chip, str(hardware.chip.topology)
    check_choice("GPU topology", gpu, gpu_descriptions.GPUS)
    (per_node,) = hardware.grid
    if per_node * hardware.islands != hardware.count:
        raise UserError(f"{hardware.name} is not whole nodes of {chip.island_size} GPUs")
    try:
        found = topologies.get_topology_desc(
            gpu,
            "cuda",
            target_config=gpu_descriptions.target_config(gpu, chip.name),
            topology=f"{hardware.islands}x1x{per_node}",  # NVLink domains, their hosts, GPUs.
        )
    except NotImplementedError as error:
        raise UserError(
            "JAX's CUDA plugin did not load. With no GPU, set JAX_PLATFORMS=cpu."
        ) from error
    return list(found.devices)


def _tpu_stand_ins(hardware: Hardware) -> list[Any]:
    chip = hardware.chip
    for name, value in _OFFLINE_TPU.items():
        os.environ.setdefault(name, value)
    options: dict[str, Any] = {"chip_config_name": "megacore"} if chip.cores > 1 else {}
    if hardware.count < 4:
        options["chips_per_host_bounds"] = (*hardware.grid, 1)[:3]
    name = f"{chip.topology}:{'x'.join(map(str, hardware.grid))}"
    try:
        found = topologies.get_topology_desc(name, "tpu", num_slices=hardware.islands, **options)
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"the TPU compiler knows no {hardware.name} ({name}): {error}") from error
    return list(found.devices)


class Verdict(NamedTuple):
    peak_bytes: int
    compiled: jax.stages.Compiled | None  # None if the compiler found that it does not fit.


def compile_step(lowered: jax.stages.Lowered) -> Verdict:
    try:
        with warnings.catch_warnings():  # What was compiled for stand-ins cannot be loaded again.
            warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
            compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        used = re.search(
            r"Used ([\d.]+)([BKMGT]) of|temporaries \(([\d.]+)([BKMGT])|size=(\d+)()", str(error)
        )
        if "RESOURCE_EXHAUSTED" not in str(error) or not used:
            raise
        number, unit = [*filter(None, used.groups()), "B"][:2]
        return Verdict(int(float(number) * _UNITS[unit]), None)
    memory = compiled.memory_analysis()
    assert memory
    if jax.tree.leaves(compiled.output_shardings)[0].mesh.devices.flat[0].platform == "tpu":
        return Verdict(memory.peak_memory_in_bytes, compiled)
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Verdict(memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs, compiled)
