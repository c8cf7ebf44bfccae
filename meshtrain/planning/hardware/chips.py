"""What is known of each kind of chip: its rates, its memory and its links."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, Literal

import gin
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from meshtrain.planning.hardware.gpu_descriptions import GPUS

# What the command lets JAX take. The rest is for the CUDA context, NCCL and cuDNN.
GPU_MEMORY_FRACTION = 0.9
_GIB = 2**30


@gin.register
@dataclasses.dataclass(frozen=True)
class Chip:
    """One device, as the planner sees it. Describe one to plan for hardware that is not built in.

    Pass it as `hardware=` to `mt.layout` and the like, or list it in gin's `Experiment.chips`.

    Example:
        >>> a10 = mt.Chip(
        ...     name="a10",
        ...     device_kind="NVIDIA A10",
        ...     flops=1.25e14,
        ...     memory_bytes=24e9,
        ...     memory_bandwidth=6e11,
        ...     link_bandwidth=1.6e10,
        ... )
        >>> with mt.Graph() as graph:
        ...     x = mt.placeholder("x", "batch:65536,io:256")
        ...     loss = mt.reduce_mean(mt.layers.dense(x, "hidden:256"))
        >>> print(mt.layout(graph, "all:8", [loss], hardware=a10))
        batch:all

    Args:
        name: As in `HARDWARE = '<name>-<count>'`.
        device_kind: A regular expression for JAX's `device.device_kind`.
        flops: The peak FLOPs a second, in bfloat16.
        memory_bytes: The device's memory. A plan may use 90% of a GPU's.
        memory_bandwidth: Bytes a second between the chip and its memory.
        link_bandwidth: Bytes a second over one fast link, one way.
        network: A torus of 2 or 3 dimensions, or a switch between all the chips of an island.
        island_size: The most chips that the fast links join: a TPU slice, or a node of GPUs.
        island_bandwidth: Each chip's share of the slow link between islands, in bytes a second.
        cores: What a TPU's name counts for each chip. It is 2 if `v5p-128` means 64 chips.
        topology: What to compile for with no such chip at hand: libtpu's name for a TPU, or
            the name of a built-in GPU.
        platform: JAX's name for it, which decides the kernels and the default activation type.
        efficiency: The share of `flops` that a large matrix product reaches.
        hop_seconds: The latency of one link.
        kernel_seconds: What it costs to launch a kernel.
        overlaps: Whether weights can move between devices while the devices compute.
        host_memory_bytes: Each chip's share of its host's memory, for offload.
        host_bandwidth: Bytes a second between the chip and its host, one way.
        tile: The side of its matrix unit. A product is padded to whole tiles.
        attention_efficiency: The share of `flops` that fused attention reaches. The rest goes on
            the softmax, on masked logits and on computing logits again.
        memory_efficiency: The share of `memory_bandwidth` that kernels reach, with the copies
            that the compiler adds.
        island_seconds: How long a chip stands still for each collective between islands. A TPU's
            go through its host.
        link_efficiency: The share of both links' bandwidth that collectives reach.
        exposed_fraction: Of the transfers that could overlap with compute, the share that does not.
        devices_per_chip: It is 2 for a TPU7x, each of whose cores is a device with half the chip.
        compute_capability: An NVIDIA GPU's generation, which decides its kernels: 9.0 for an H100.
        float8_flops: The peak FLOPs a second in fp8, if that is above `flops`.
        int8_flops: The same in int8.
        eight_bit_efficiency: The share of `efficiency` that a product in 8 bits reaches.
    """

    name: str
    device_kind: str
    flops: PositiveFloat
    memory_bytes: PositiveFloat
    memory_bandwidth: PositiveFloat
    link_bandwidth: PositiveFloat
    network: Literal["2d", "3d", "switch"] = "switch"
    island_size: PositiveInt = 8
    island_bandwidth: PositiveFloat = 5e10
    cores: PositiveInt = 1
    topology: str | None = None
    platform: Literal["cpu", "gpu", "tpu"] = "gpu"
    efficiency: PositiveFloat = 0.7
    hop_seconds: NonNegativeFloat = 3e-6
    kernel_seconds: NonNegativeFloat = 3e-6
    overlaps: bool = True
    host_memory_bytes: PositiveFloat = 64e9
    host_bandwidth: PositiveFloat = 1.6e10
    tile: PositiveInt = 1
    attention_efficiency: PositiveFloat = 0.5
    memory_efficiency: PositiveFloat = 1.0
    exposed_fraction: NonNegativeFloat = 0.1
    devices_per_chip: PositiveInt = 1
    compute_capability: NonNegativeFloat = 8.0
    float8_flops: PositiveFloat | None = None
    int8_flops: PositiveFloat | None = None
    link_efficiency: PositiveFloat = 1.0
    island_seconds: NonNegativeFloat = 0.0
    eight_bit_efficiency: PositiveFloat = 1.0

    def flops_in(self, matmul_dtype: str | None) -> float:
        """Its peak for products in 'float8' or 'int8', or with None in 16 bits."""
        return (matmul_dtype and getattr(self, f"{matmul_dtype}_flops")) or self.flops

    def product_rate(self, attends: bool, matmul_dtype: str | None = None) -> float:
        """The FLOPs a second that a large product reaches, or that attention does."""
        if attends:
            return self.flops * self.attention_efficiency
        peak = max(self.flops, self.flops_in(matmul_dtype) * self.eight_bit_efficiency)
        return peak * self.efficiency

    @property
    def memory_rate(self) -> float:
        """The bytes a second that a kernel reads and writes."""
        return self.memory_bandwidth * self.memory_efficiency

    @property
    def has_host(self) -> bool:
        """Whether its memory is apart from the host's, so that offload frees some."""
        return self.platform != "cpu"


def _memory(gpu: str) -> float:
    return GPUS[gpu]["device_memory_size"]


# The rates are their makers', or from "How to Scale Your Model" (Austin et al., 2025). A TPU's
# memory is the limit that its compiler enforces. A host's memory is that of Google Cloud's machine
# with that chip, and its link is PCIe's. The latencies are assumptions.
# `benchmarks/published_runs.py` fits the efficiencies. A GPU's memory efficiency is an assumption,
# and its exposed fraction is what compiled steps show.
_tpu = functools.partial(
    Chip,
    platform="tpu",
    hop_seconds=1e-6,
    kernel_seconds=1e-6,
    tile=128,
    efficiency=0.81,
    attention_efficiency=0.49,
    memory_efficiency=0.44,
    exposed_fraction=0.29,
    island_seconds=1.4e-3,
)
_gpu = functools.partial(
    Chip,
    tile=64,
    efficiency=0.64,
    attention_efficiency=0.54,
    eight_bit_efficiency=0.95,
    link_efficiency=0.64,
    memory_efficiency=0.85,
    exposed_fraction=0.1,
)
# Before Hopper, XLA's scheduler knows no link's rate. It hides any collective behind a few kernels.
_EXPOSED_BEFORE_HOPPER = 0.6
# These are joined by PCIe alone. A GeForce's rates are for sums in float32.
_card = functools.partial(
    _gpu,
    link_bandwidth=1.6e10,
    island_bandwidth=1.25e9,
    host_bandwidth=3.2e10,
    compute_capability=8.9,
    exposed_fraction=_EXPOSED_BEFORE_HOPPER,
)
_A100 = _gpu(
    name="a100",
    device_kind="NVIDIA A100-SXM4-80GB",
    flops=3.12e14,
    int8_flops=6.24e14,
    memory_bytes=_memory("a100"),
    memory_bandwidth=2.0e12,
    link_bandwidth=3.0e11,
    island_bandwidth=2.5e10,
    topology="a100",
    host_memory_bytes=170e9,
    exposed_fraction=_EXPOSED_BEFORE_HOPPER,
    host_bandwidth=3.2e10,
)
_H100 = _gpu(
    name="h100",
    device_kind="NVIDIA H100 80GB HBM3",
    flops=9.9e14,
    float8_flops=1.979e15,
    int8_flops=1.979e15,
    memory_bytes=_memory("h100"),
    memory_bandwidth=3.35e12,
    link_bandwidth=4.5e11,
    topology="h100",
    host_memory_bytes=234e9,
    host_bandwidth=6.4e10,
    compute_capability=9.0,
)
_A100_40GB = dataclasses.replace(
    _A100,
    name="a100_40gb",
    device_kind="NVIDIA A100-SXM4-40GB",
    memory_bytes=_memory("a100_40gb"),
    memory_bandwidth=1.555e12,
    topology="a100_40gb",
    host_memory_bytes=85e9,
)
_H200 = dataclasses.replace(
    _H100,
    name="h200",
    device_kind="NVIDIA H200",
    memory_bytes=_memory("h200"),
    memory_bandwidth=4.8e12,
    topology="h200",
    host_memory_bytes=369e9,
)


def _by_pcie(module: Chip, name: str, device_kind: str, **changes: Any) -> Chip:
    """The card with a module's GPU. A bridge joins only a few cards, so a group goes by PCIe."""
    links: dict[str, Any] = {
        "link_bandwidth": module.host_bandwidth / 2,
        "island_bandwidth": 1.25e10,
    }
    return dataclasses.replace(module, name=name, device_kind=device_kind, **links | changes)


def _rates(flops: float) -> dict[str, float]:
    return {"flops": flops, "float8_flops": 2 * flops, "int8_flops": 2 * flops}


CHIPS = (
    _tpu(
        name="v4",
        device_kind="TPU v4",
        flops=2.75e14,
        memory_bytes=30.75 * _GIB,
        memory_bandwidth=1.2e12,
        link_bandwidth=4.5e10,
        network="3d",
        island_size=4096,
        island_bandwidth=6.25e9,
        cores=2,
        topology="v4",
        host_memory_bytes=100e9,
    ),
    _tpu(
        name="v5e",
        device_kind="TPU v5 lite",
        flops=1.97e14,
        int8_flops=3.93e14,
        memory_bytes=15.75 * _GIB,
        memory_bandwidth=8.1e11,
        link_bandwidth=4.5e10,
        network="2d",
        island_size=256,
        island_bandwidth=3.125e9,
        topology="v5e",
        host_memory_bytes=48e9,
    ),
    _tpu(
        name="v5p",
        device_kind="TPU v5p?",
        flops=4.59e14,
        int8_flops=9.18e14,
        memory_bytes=95.74 * _GIB,
        memory_bandwidth=2.8e12,
        link_bandwidth=9e10,
        network="3d",
        island_size=6144,
        island_bandwidth=6.25e9,
        cores=2,
        topology="v5",
        host_memory_bytes=112e9,
    ),
    _tpu(
        name="v6e",
        device_kind="TPU v6 lite",
        flops=9.2e14,
        int8_flops=1.836e15,
        memory_bytes=31.25 * _GIB,
        memory_bandwidth=1.6e12,
        link_bandwidth=9e10,
        network="2d",
        island_size=256,
        island_bandwidth=1.25e10,
        topology="v6e",
        host_memory_bytes=180e9,
        host_bandwidth=3.2e10,
        tile=256,
        efficiency=0.69,
    ),
    _tpu(  # One core, which has half of each of the chip's figures but its links.
        name="tpu7x",
        device_kind="TPU7x",
        flops=2.307e15 / 2,
        float8_flops=4.614e15 / 2,
        memory_bytes=94 * _GIB,  # Of 96. The compiler's own limit has not been read.
        memory_bandwidth=7.38e12 / 2,
        link_bandwidth=1e11,
        network="3d",
        island_size=2 * 9216,
        island_bandwidth=1.25e10 / 2,
        topology="tpu7x",
        host_memory_bytes=120e9,
        host_bandwidth=3.2e10,
        tile=256,
        efficiency=0.72,
        devices_per_chip=2,
    ),
    _A100,
    _A100_40GB,
    _H100,
    _H200,
    dataclasses.replace(
        _H100,
        name="b200",
        device_kind="NVIDIA B200",
        flops=2.25e15,
        float8_flops=4.5e15,
        int8_flops=4.5e15,
        memory_bytes=_memory("b200"),
        memory_bandwidth=8e12,
        link_bandwidth=9e11,
        topology="b200",
        host_memory_bytes=496e9,
        compute_capability=10.0,
        efficiency=0.51,
    ),
    _by_pcie(_A100, "a100_pcie", "NVIDIA A100 80GB PCIe", memory_bandwidth=1.935e12),
    _by_pcie(_A100_40GB, "a100_40gb_pcie", "NVIDIA A100-PCIE-40GB"),
    _by_pcie(_H100, "h100_pcie", "NVIDIA H100 PCIe", memory_bandwidth=2e12, **_rates(7.56e14)),
    _by_pcie(
        _H100,
        "h100_nvl",
        "NVIDIA H100 NVL",
        memory_bytes=_memory("h100_nvl"),
        memory_bandwidth=3.9e12,
        topology="h100_nvl",
        **_rates(8.35e14),
    ),
    _by_pcie(_H200, "h200_nvl", "NVIDIA H200 NVL", **_rates(8.35e14)),
    _card(
        name="l4",
        device_kind="NVIDIA L4",
        flops=1.21e14,
        float8_flops=2.42e14,
        int8_flops=2.42e14,
        memory_bytes=_memory("l4"),
        memory_bandwidth=3e11,
        topology="l4",
        host_memory_bytes=48e9,
    ),
    _card(
        name="l40s",
        device_kind="NVIDIA L40S",
        flops=3.62e14,
        float8_flops=7.33e14,
        int8_flops=7.33e14,
        memory_bytes=_memory("l40s"),
        memory_bandwidth=8.64e11,
        topology="l40s",
    ),
    _card(
        name="rtx4090",
        device_kind="NVIDIA GeForce RTX 4090",
        flops=1.652e14,
        float8_flops=3.303e14,
        int8_flops=6.606e14,
        memory_bytes=_memory("rtx4090"),
        memory_bandwidth=1.008e12,
        topology="rtx4090",
    ),
    _card(
        name="rtx5090",
        device_kind="NVIDIA GeForce RTX 5090",
        flops=2.095e14,
        float8_flops=4.19e14,
        int8_flops=8.38e14,
        memory_bytes=_memory("rtx5090"),
        memory_bandwidth=1.792e12,
        topology="rtx5090",
        link_bandwidth=3.2e10,
        host_bandwidth=6.4e10,
        compute_capability=12.0,
    ),
)


def chip_of(device: Any, user_chips: Sequence[Chip] = ()) -> Chip | None:
    """The description of a JAX device, or None if there is none. The user's are tried first."""
    for chip in (*user_chips, *CHIPS):
        if re.fullmatch(chip.device_kind, device.device_kind):
            return chip
    return None


def chip_named(name: str, user_chips: Sequence[Chip] = ()) -> Chip | None:
    """The chip of a name such as "h100", in any case, or None if there is none."""
    known = {chip.name.lower(): chip for chip in (*CHIPS, *user_chips)}
    return known.get(name.strip().lower().replace("v5litepod", "v5e"))
