"""Keeps JAX's persistent compilation cache from hanging a run on several GPU hosts.

XLA shares a GPU program's autotuning out among the processes, and each waits up to 24 hours for the
others' results. A process that finds the program in its cache does not compile it, and so sends
none. JAX writes the cache from process 0 alone. With a cache on each host's disk, the second run of
a command therefore hangs. TPUs and CPUs exchange nothing while they compile.
"""

import os

import jax
from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.training import hosts

_VARIABLE = "JAX_COMPILATION_CACHE_DIR"


def configure_compile_cache() -> None:
    """Turns the cache off on several GPU hosts, unless the user names a folder that they share.

    Every host must call this after it has joined the others, and before it compiles anything.
    """
    if jax.process_count() == 1 or jax.default_backend() != "gpu":
        return
    named = os.environ.get(_VARIABLE) if jax.config.values["jax_enable_compilation_cache"] else None
    hosts.agree("their compilation caches", {_VARIABLE: named or None})
    if not named:
        jax.config.update("jax_enable_compilation_cache", False)
        return
    folder = epath.Path(named)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        hosts.check_shared(folder)
    except (UserError, OSError) as error:
        raise UserError(
            f"{_VARIABLE}={named} is not one writable folder that every host sees, and GPU hosts "
            "whose caches differ hang as they compile. Name a shared folder, or unset it."
        ) from error
