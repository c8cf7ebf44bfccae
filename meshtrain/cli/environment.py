"""Settings of the whole process, made before JAX starts a backend or TensorFlow is imported."""

import ctypes
import gc
import importlib.util
import logging
import os
import pathlib
import platform
import sys

import jax

_DEFAULTS = {
    "TF_ENABLE_ONEDNN_OPTS": "0",  # Or TensorFlow announces it, whatever its log level.
    "EPATH_USE_TF": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_GC_THRESHOLD = 50_000  # At Python's own, importing and tracing spend much of their time in it.
_ACCELERATORS = ("libtpu", "jax_plugins")
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


class _ScreenHandler(logging.Handler):
    """Looks standard error up for each line, since the progress bar swaps it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "on_screen", True):
            print(record.getMessage(), file=sys.stderr, flush=True)


def prepare_process(cpu_devices: int | None) -> None:
    gc.set_threshold(_GC_THRESHOLD)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Importing JAX has already set this to 1, so only 0 can be the user's own choice.
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        for library in ("absl", "tensorflow"):
            logging.getLogger(library).addFilter(_is_error)
    logger = logging.getLogger("meshtrain")
    logger.handlers, logger.propagate = [_ScreenHandler()], False
    logger.setLevel(logging.INFO)
    sys.unraisablehook = _unless_late_io
    logging.getLogger("asyncio").addFilter(_is_not_late_io)
    logging.raiseExceptions = False  # A full disk is reported once, by whatever it stops.

    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
        jax.config.update("jax_compilation_cache_dir", str(cache / "meshtrain" / "jax"))
    if cpu_devices and jax.config.values["jax_num_cpu_devices"] < cpu_devices:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if cpu_devices:
        jax.config.update("jax_platforms", "cpu")
    if (simulated := jax.config.values["jax_num_cpu_devices"]) > 1:
        # A collective holds one of XLA's threads for each device. With none spare, it deadlocks.
        os.environ.setdefault("PJRT_NPROC", str(simulated + max(simulated, os.cpu_count() or 1)))
    on_cpu = jax.config.values["jax_platforms"] == "cpu"
    if on_cpu or not any(map(importlib.util.find_spec, _ACCELERATORS)):
        keep_freed_memory()


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's buffers back to the kernel, which must then zero them.

    That takes up to a third of a step on a CPU. Any `MALLOC_` variable leaves glibc as it is.
    """
    if platform.libc_ver()[0] == "glibc" and not any(n.startswith("MALLOC_") for n in os.environ):
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)


def _is_error(record: logging.LogRecord) -> bool:
    # What Orbax logs with a traceback, it raises too, and that is then reported once.
    return record.levelno >= logging.ERROR and not record.exc_info


def _is_not_late_io(record: logging.LogRecord) -> bool:
    """asyncio logs each of a checkpoint's other writes that failed beside the reported one."""
    return "orbax" not in record.getMessage()


def _unless_late_io(unraisable: "sys.UnraisableHookArgs") -> None:
    """After a checkpoint's failure is reported, each of its other reads or writes complains too."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
