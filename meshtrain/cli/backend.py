"""Starts JAX's backend, and refuses to fall back to the CPU on a machine with an accelerator.

When a plugin is missing or fails, JAX logs that and goes on with the CPU. The run then looks sound,
and is far slower than the machine that is being paid for.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterator

import jax

from meshtrain.cli.accelerators import find_accelerator
from meshtrain.language.errors import UserError
from meshtrain.planning.hardware.compiler import has_cuda_plugin

_JAX_LOGGER = "jax._src.xla_bridge"  # What a plugin raises as it loads is told only here.
_JAX_ADVICE = re.compile(r" \([^()]*JAX_PLATFORMS=[^()]*\)$")  # Ours takes its place.
_NAMES = {"cuda": "an NVIDIA GPU", "tpu": "a TPU"}
_ADVICE = {
    "cuda": (
        "Check that nvidia-smi lists the GPU. Install meshtrain's cuda extra, or cuda12 if the "
        "driver is too old for CUDA 13, and keep other CUDA libraries out of LD_LIBRARY_PATH."
    ),
    "tpu": "Install meshtrain's tpu extra, and check that no other process holds the TPU.",
}
_CPU_ADVICE = "To run on the CPU, set JAX_PLATFORMS=cpu or give the command --cpu_devices=1."

logger = logging.getLogger(__name__)


def start_backend(needs_accelerator: bool = True) -> None:
    """Starts JAX's devices. Raises `UserError` unless they are those that the user would expect.

    Args:
        needs_accelerator: If False, a fall back to the CPU is told and not refused.
    """
    named = jax.config.values["jax_platforms"] or jax.config.values["jax_platform_name"]
    with _held_warnings() as warnings:
        if named:
            _start_named(named, warnings)
        elif (failure := _failure_to_start(None)) or jax.default_backend() == "cpu":
            _check_fallback(needs_accelerator, failure, warnings)


def _start_named(named: str, warnings: list[logging.LogRecord]) -> None:
    """Asks for each platform by name, since JAX skips cuda in silence where there is no GPU."""
    platforms = named.split(",")
    for platform in platforms:
        if (failure := _failure_to_start(platform)) is None:
            continue
        found = find_accelerator()
        if found and found.platform in platforms:
            cause = f"{_cause(found.platform, failure, warnings)}\n{_ADVICE[found.platform]}"
        elif "not in the list of known backends" in failure:
            cause = f"{failure}\nmeshtrain's platforms are cpu, cuda and tpu."
        else:
            cause = failure or f"it found no {platform} device on this machine."
        raise UserError(f"JAX cannot start JAX_PLATFORMS={named}: {cause}\n{_CPU_ADVICE}")


def _check_fallback(
    needs_accelerator: bool, failure: str | None, warnings: list[logging.LogRecord]
) -> None:
    """JAX was left to choose, and has no accelerator. That is sound if there is none to have."""
    found = find_accelerator()
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if found and not (hides_gpus and found.platform == "cuda"):
        cause = _cause(found.platform, failure or _failure_to_start(found.platform), warnings)
        problem = f"machine has {_NAMES[found.platform]} ({found.file}), which JAX cannot use"
        if needs_accelerator:
            raise UserError(f"this {problem}: {cause}\n{_ADVICE[found.platform]}\n{_CPU_ADVICE}")
        # JAX starts the CPU first, and keeps it even if a later platform raises.
        logger.warning("This %s, so it runs on the CPU: %s", problem, cause)
    elif failure and not hides_gpus:
        raise UserError(f"JAX cannot start its devices: {failure}\n{_CPU_ADVICE}")
    elif not hides_gpus:
        if not has_cuda_plugin():
            return  # Any warning is of hardware that is not known here, so it is passed on.
        logger.warning("This machine has no NVIDIA GPU, so JAX runs on the CPU.")
    warnings.clear()


def _cause(platform: str, failure: str | None, warnings: list[logging.LogRecord]) -> str:
    """Why an accelerator's platform did not start, as far as JAX knows."""
    if platform == "cuda":
        if raised := [str(record.exc_info[1]) for record in warnings if record.exc_info]:
            return f"its CUDA plugin failed: {'; '.join(raised)}"
        if not has_cuda_plugin():
            return "its CUDA plugin is not installed."
    return failure or f"it has no {platform} device."


def _failure_to_start(platform: str | None) -> str | None:
    """Why JAX has no devices of a platform: None if it has some, and "" if it gives no reason."""
    try:
        jax.devices(platform)
    except AssertionError:  # It has skipped every platform that it was given.
        return ""
    except RuntimeError as error:
        was_skipped = str(error).startswith("Unknown backend")
        return "" if was_skipped else _JAX_ADVICE.sub("", str(error))
    return None


@contextlib.contextmanager
def _held_warnings() -> Iterator[list[logging.LogRecord]]:
    """Holds back JAX's warnings about its plugins, which have tracebacks and wrong guesses.

    Those still in the list are logged at the end, unless an error has been raised in their place.
    """
    held: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            held.append(record)
        return record.levelno < logging.WARNING

    logging.getLogger(_JAX_LOGGER).addFilter(passes)
    try:
        yield held
    finally:
        logging.getLogger(_JAX_LOGGER).removeFilter(passes)
    for record in held:
        logging.getLogger(_JAX_LOGGER).handle(record)
