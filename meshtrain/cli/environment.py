"""Settings of the whole process, made before JAX starts a backend or TensorFlow is imported."""

import ctypes
import gc
import importlib.util
import os
import pathlib
import platform
import sys

import jax

from meshtrain.cli.tensorflow_log import QuietTensorFlow
from meshtrain.paths.buckets import use_our_clients
from meshtrain.planning.hardware.chips import GPU_MEMORY_FRACTION

DEFAULT_VARIABLES = {
    "TF_ENABLE_ONEDNN_OPTS": "0",  # Or TensorFlow announces it, whatever its log level.
    "EPATH_USE_TF": "false",  # Buckets are reached through fsspec, with no TensorFlow.
    # Or TensorStore waits for ever on a connection that has gone silent.
    "TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS": "60",
    "TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_GC_THRESHOLD = 50_000  # At Python's own, importing and tracing spend much of their time in it.
_ACCELERATOR_PACKAGES = ("libtpu", "jax_plugins")
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8  # From glibc's malloc.h.


def prepare_process(cpu_devices: int | None) -> None:
    """Sets up the caches and the devices. With a count, it simulates that many CPUs."""
    gc.set_threshold(_GC_THRESHOLD)
    for name, value in DEFAULT_VARIABLES.items():
        os.environ.setdefault(name, value)
    if not any(isinstance(finder, QuietTensorFlow) for finder in sys.meta_path):
        sys.meta_path.insert(0, QuietTensorFlow())
    use_our_clients()
    _give_gpus_what_plans_assume()

    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
        jax.config.update("jax_compilation_cache_dir", str(cache / "meshtrain" / "jax"))
    if cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        if jax.config.values["jax_num_cpu_devices"] < cpu_devices:
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    if _runs_on_cpus():
        _add_spare_threads()
        keep_freed_memory()
        # Or a step's temporaries are allocated before those of the last step have been freed.
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def _give_gpus_what_plans_assume() -> None:
    """Left alone, JAX takes 75% of a GPU's memory, and XLA offloads at most 64 GB to the host."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both spellings at once.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(host_bytes // 2**30))


def _runs_on_cpus() -> bool:
    """Told without starting a backend, which would fix the settings that are still to be made."""
    has_accelerator = any(map(importlib.util.find_spec, _ACCELERATOR_PACKAGES))
    return jax.config.values["jax_platforms"] == "cpu" or not has_accelerator


def _add_spare_threads() -> None:
    """A collective holds one of XLA's threads for each device. With none spare, it deadlocks."""
    devices = jax.config.values["jax_num_cpu_devices"]
    if devices > 1:
        spare = max(devices, os.cpu_count() or 1)
        os.environ.setdefault("PJRT_NPROC", str(devices + spare))


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's buffers back to the kernel, which must then zero them.

    That takes up to a third of a step on a CPU. Any `MALLOC_` variable leaves glibc as it is.
    """
    is_tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned_by_user:
        # A scrap in a fast bin would keep a freed buffer from serving the next step's.
        options = {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_MXFAST: 0}
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
