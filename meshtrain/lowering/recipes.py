"""Other ways to compile a step, which `--mode=tune` times against the defaults.

Each is published as fast on some model. None is a default, since none is known to be so on all.
The TPUs' are from MaxText's benchmarks/xla_flags_library.py and Google's tpu-recipes, less:

- continuation fusion, which libtpu refuses on all but the v5e;
- the switch for all of the scheduler's experimental features, and the removal of barriers, on which
  rematerialisation relies;
- the SparseCore's chip configuration, which is a flag of the process and not of a compilation.
"""

from typing import Any, NamedTuple

from meshtrain.lowering.compiler_options import SCOPED_VMEM, Option
from meshtrain.lowering.kernels.splash import Splash
from meshtrain.lowering.lowering import Lowering


class Recipe(NamedTuple):
    """Some compiler options, with any keyword arguments of `Lowering` that go with them."""

    name: str
    options: dict[str, Option | None]
    arguments: dict[str, Any] = {}  # noqa: RUF012


_CPU = [Recipe("a loop", {}, {"unroll": False}), Recipe("unrolled", {}, {"unroll": True})]
_GPU = [Recipe("cuBLAS for every product", {"xla_gpu_enable_triton_gemm": False})]
_SEVERAL_GPUS = [
    Recipe(
        "several collectives at once", {"xla_gpu_experimental_parallel_collective_overlap_limit": 8}
    ),
    Recipe(
        "MaxText's pipelined loop",
        {
            "xla_gpu_enable_pipelined_all_gather": True,
            "xla_gpu_enable_pipelined_reduce_scatter": True,
            "xla_gpu_enable_pipelined_all_reduce": True,
            "xla_gpu_enable_while_loop_double_buffering": True,
            "xla_gpu_all_reduce_combine_threshold_bytes": 2**27,
            "xla_gpu_enable_all_gather_combine_by_dim": False,
            "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
        },
        {"unroll": False},
    ),
]
_V6E = [
    Recipe(
        "overlapped all-gathers",
        {"xla_enable_async_all_gather": "true", "xla_tpu_overlap_compute_collective_tc": "true"},
    ),
    Recipe(
        "a layout for reduce-scatters",
        {
            "xla_tpu_use_minor_sharding_for_major_trivial_input": "true",
            "xla_tpu_relayout_group_size_threshold_for_reduce_scatter": "1",
            "xla_tpu_assign_all_reduce_scatter_layout": "true",
        },
    ),
    Recipe(
        "all-reduces on the SparseCore",
        {
            "xla_tpu_enable_async_collective_fusion_fuse_all_reduce": "false",
            "xla_tpu_enable_sparse_core_collective_offload_all_reduce": "true",
            "xla_tpu_enable_all_reduce_offload_tracing": "true",
            "xla_tpu_use_tc_device_shape_on_sc": "true",
            "xla_sc_enable_instruction_fusion": "false",
            "xla_sc_disjoint_spmem": "false",
            "xla_sc_disable_megacore_partitioning": "true",
        },
    ),
]
_V5P = [Recipe("splash blocks of 2,048", {}, {"attention": Splash(block=2048)})]
_TPU7X = [
    Recipe(
        "splash blocks of 2,048, fused",
        {SCOPED_VMEM: "61440"},
        {"attention": Splash(block=2048, fused_backward=True)},
    )
]
_TPU_OFFLOAD = Recipe(
    "the scheduler's options for offload",
    {
        "xla_tpu_enable_scheduler_memory_pressure_tracking": "true",
        "xla_tpu_host_transfer_overlap_limit": "24",
        "xla_lhs_prioritize_async_depth_over_stall": "ENABLED",
        "xla_tpu_enable_ag_backward_pipelining": "true",
        "xla_should_allow_loop_variant_parameter_in_chain": "ENABLED",
        "xla_should_add_loop_invariant_op_in_chain": "ENABLED",
        "xla_max_concurrent_host_send_recv": "100",
        "xla_tpu_scheduler_percent_shared_memory_limit": "100",
        "xla_latency_hiding_scheduler_rerun": "2",
    },
)
# By `jax.Device.device_kind`, which has two spellings for some chips.
_BY_TPU = {"TPU v6 lite": _V6E, "TPU v6e": _V6E, "TPU v5": _V5P, "TPU v5p": _V5P, "TPU7x": _TPU7X}


def recipes(lowering: Lowering, offloads: bool) -> list[Recipe]:
    """Those for a lowering's chip that could change its step, the most promising first."""
    mesh = lowering.mesh
    if mesh.platform == "tpu":
        found = [_TPU_OFFLOAD] * offloads + _BY_TPU.get(mesh.device_kind, [])
    elif mesh.platform == "gpu":
        found = _GPU + _SEVERAL_GPUS * (mesh.shape.size > 1)
    else:
        found = _CPU if any(op.subgraphs for op in lowering.graph.operations) else []
    has_splash = any(isinstance(x.kernel, Splash) for x in lowering.kernel_choices.values())
    return [recipe for recipe in found if has_splash or "attention" not in recipe.arguments]
