"""What XLA needs to know of a GPU to compile for it with none present.

The figures are those of the chips' descriptions in XLA (github.com/openxla/xla, in
xla/backends/gpu/target_config/specs), as JAX's CUDA plugin 0.12.1 embeds them. The plugin offers no
way to look one up by name. Fields that JAX 0.10 does not know are left out. The chips that it
lacks are written in the same way from their own figures.
"""

from typing import Any

_EVERY_GPU = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49_152,
    "registers_per_core_limit": 65_536,
    "registers_per_block_limit": 65_536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
    # XLA calls cuBLASLt in fp8 only if it is told of libraries that can.
    **dict.fromkeys(
        ["runtime_version", "driver_version", "compile_time_toolkit_version"], '"13.0.0"'
    ),
    "dnn_version": '"9.23.0"',
}
_AMPERE = {
    "cuda_compute_capability": "{ major: 8 }",
    "core_count": 108,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.41,
    "l2_cache_size": 41_943_040,
    "shared_memory_per_core": 167_936,
    "shared_memory_per_block_optin": 166_912,
}
_HOPPER = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "l2_cache_size": 52_428_800,
    "shared_memory_per_core": 233_472,
    "shared_memory_per_block_optin": 232_448,
}
_ADA = {
    "cuda_compute_capability": "{ major: 8 minor: 9 }",
    "fpus_per_core": 128,
    "clock_rate_ghz": 2.52,
    "threads_per_core_limit": 1536,
    "shared_memory_per_core": 102_400,
    "shared_memory_per_block_optin": 101_376,
}
GPUS: dict[str, dict[str, Any]] = {
    "a100": {
        **_AMPERE,
        "device_memory_size": 85_100_068_864,
        "memory_bandwidth": 2_039_040_000_000,
    },
    "a100_40gb": {
        **_AMPERE,
        "device_memory_size": 42_298_834_944,
        "memory_bandwidth": 1_555_200_000_000,
    },
    "b200": {
        **_HOPPER,
        "cuda_compute_capability": "{ major: 10 feature_extension: ACCELERATED_FEATURES }",
        "core_count": 148,
        "clock_rate_ghz": 1.965,
        "l2_cache_size": 132_644_864,
        "device_memory_size": 192_265_846_784,
        "memory_bandwidth": 8_000_000_000_000,
    },
    "h100": {
        **_HOPPER,
        "device_memory_size": 84_942_979_072,
        "memory_bandwidth": 3_352_320_000_000,
    },
    "h100_nvl": {
        **_HOPPER,
        "device_memory_size": 99_875_094_528,
        "memory_bandwidth": 3_938_000_000_000,
    },
    "h200": {
        **_HOPPER,
        "device_memory_size": 151_397_597_184,
        "memory_bandwidth": 4_800_000_000_000,
    },
    "l4": {
        **_ADA,
        "core_count": 58,
        "clock_rate_ghz": 2.04,
        "l2_cache_size": 50_331_648,
        "device_memory_size": 23_580_639_232,
        "memory_bandwidth": 300_048_000_000,
    },
    "l40s": {
        **_ADA,
        "core_count": 142,
        "l2_cache_size": 100_663_296,
        "device_memory_size": 47_665_709_056,
        "memory_bandwidth": 864_096_000_000,
    },
    "rtx4090": {
        **_ADA,
        "core_count": 128,
        "l2_cache_size": 75_497_472,
        "device_memory_size": 25_393_692_672,
        "memory_bandwidth": 1_008_096_000_000,
    },
    "rtx5090": {
        **_ADA,
        "cuda_compute_capability": "{ major: 12 feature_extension: ACCELERATED_FEATURES }",
        "core_count": 170,
        "clock_rate_ghz": 2.41,
        "l2_cache_size": 100_663_296,
        "device_memory_size": 33_668_988_928,
        "memory_bandwidth": 1_792_128_000_000,
    },
}


def target_config(gpu: str) -> str:
    """One of `GPUS` as XLA's `GpuTargetConfigProto`, in text form."""
    fields = " ".join(f"{key}: {value}" for key, value in (_EVERY_GPU | GPUS[gpu]).items())
    name = gpu.partition("_")[0].upper().replace("RTX", "GeForce RTX ")
    return (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
        f'device_description_str: "NVIDIA {name}"'  # Pallas knows a GPU by this name.
    )
