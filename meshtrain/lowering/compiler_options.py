"""The XLA options that overlap communication with compute, and make room for kernels, by chip.

An option that suits one TPU generation may be refused on the next. So a TPU gets only what MaxText
(github.com/AI-Hypercomputer/maxtext) sets on that very chip, and an unknown TPU gets nothing.
"""

import os
from collections.abc import Mapping

from meshtrain.lowering.sharding.mesh import Mesh

Option = bool | int | str

SCOPED_VMEM = "xla_tpu_scoped_vmem_limit_kib"

_ASYNC_ALL_GATHER = {"xla_enable_async_all_gather": "true"}
_COMPUTE_OVERLAP = {"xla_tpu_overlap_compute_collective_tc": "true"}
_DATA_PARALLEL_OVERLAP = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
# libtpu 0.0.55 refuses these on v4, v5p and v6e.
_CONTINUATION_FUSION = {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
_NO_CONTINUATION_FUSION = {"xla_tpu_enable_async_collective_fusion": "false"}

# MaxText's configs/v4/22b.sh.
_V4 = _ASYNC_ALL_GATHER
# Its configs/v5e/llama2_7b.sh.
_V5E = _ASYNC_ALL_GATHER | _COMPUTE_OVERLAP | _CONTINUATION_FUSION | _DATA_PARALLEL_OVERLAP
# ASYNC_ALL_GATHER_OVERLAP in its benchmarks/xla_flags_library.py, and its configs/v5p/32b.sh.
_V5P = _ASYNC_ALL_GATHER | _COMPUTE_OVERLAP | _NO_CONTINUATION_FUSION | _DATA_PARALLEL_OVERLAP
# Its benchmarks/maxtext_trillium_model_configs.py. That sets an asynchronous all-gather only
# together with continuation fusion, so here it is left to the compiler.
_V6E = _DATA_PARALLEL_OVERLAP

# By `jax.Device.device_kind`, which has two spellings for some chips.
_TPU_OPTIONS: dict[str, Mapping[str, Option]] = {
    "TPU v4": _V4,
    "TPU v5 lite": _V5E,
    "TPU v5e": _V5E,
    "TPU v5": _V5P,
    "TPU v5p": _V5P,
    "TPU v6 lite": _V6E,
    "TPU v6e": _V6E,
}
# XLA merges small collectives into one of up to this size. Left to itself it merges those of whole
# layers, and then finds nothing to run beside them.
_GATHERED_BYTES = 2**27
_SCATTERED_BYTES = 2**26  # A merged sum also waits for the last of its gradients.


def _gpu_options(mesh: Mesh, has_float8: bool) -> dict[str, Option]:
    options: dict[str, Option] = {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_all_gather_combine_threshold_bytes": _GATHERED_BYTES,
        # This one counts what a device is left with.
        "xla_gpu_reduce_scatter_combine_threshold_bytes": _SCATTERED_BYTES // mesh.shape.size,
    }
    if has_float8:  # Or XLA makes Triton kernels of them, before cuBLASLt is offered any.
        options["xla_gpu_enable_triton_gemm"] = False
    if mesh.is_stand_in:
        # cuDNN builds its kernels on a device. Without one the calls stay, less their workspace.
        options["xla_gpu_experimental_disable_binary_libraries"] = True
    return options


def default_options(
    mesh: Mesh, scoped_vmem_kib: int = 0, has_float8: bool = False
) -> dict[str, Option]:
    """meshtrain's own options for the mesh's chip, less those that the environment sets.

    Args:
        scoped_vmem_kib: What the program's kernels ask for, or 0. A higher limit leaves XLA less
            vector memory to prefetch into, so it is raised only for them.
    """
    defaults = (
        _gpu_options(mesh, has_float8)
        if mesh.platform == "gpu"
        else _TPU_OPTIONS.get(mesh.device_kind, {})
    )
    if scoped_vmem_kib:
        defaults = {**defaults, SCOPED_VMEM: str(scoped_vmem_kib)}
    in_environment = _flags_in_environment()
    return {name: value for name, value in defaults.items() if name not in in_environment}


def scoped_vmem_limit(options: Mapping[str, Option]) -> int:
    """The limit in KiB when compiling with `options`, or 0 if it is the compiler's default."""
    limit = str({**_flags_in_environment(), **options}.get(SCOPED_VMEM))
    return int(limit) if limit.isdecimal() else 0  # XLA itself refuses what is not a number.


def _flags_in_environment() -> dict[str, str]:
    """The flags, each written `--name=value`, that XLA reads by itself."""
    flags = os.environ.get("XLA_FLAGS", "").split() + os.environ.get("LIBTPU_INIT_ARGS", "").split()
    parts = (flag.removeprefix("--").partition("=") for flag in flags)
    return {name: value for name, _, value in parts}
