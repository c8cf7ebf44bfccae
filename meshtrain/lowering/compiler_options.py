"""The XLA options that overlap communication with compute."""

import os
from collections.abc import Mapping

Option = bool | int | str

_DEFAULTS: dict[str, dict[str, Option]] = {
    "tpu": {
        "xla_enable_async_all_gather": "true",
        "xla_tpu_enable_async_collective_fusion": "true",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
        "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
        "xla_tpu_overlap_compute_collective_tc": "true",
        "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
        "xla_tpu_data_parallel_opt_different_sized_ops": "true",
    },
    "gpu": {"xla_gpu_enable_latency_hiding_scheduler": True},
}


def with_defaults(platform: str, own: Mapping[str, Option | None]) -> dict[str, Option]:
    """The defaults, less any that the environment sets, under the user's own. None drops one."""
    environment = os.environ.get("XLA_FLAGS", "") + " " + os.environ.get("LIBTPU_INIT_ARGS", "")
    named = {flag.partition("=")[0].removeprefix("--") for flag in environment.split()}
    defaults = {name: x for name, x in _DEFAULTS.get(platform, {}).items() if name not in named}
    return {name: value for name, value in {**defaults, **own}.items() if value is not None}
