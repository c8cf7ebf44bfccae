"""Keeps what was measured on a machine in its compilation cache, for later plans."""

import json
import logging
from typing import Any

import jax
from etils import epath

from meshtrain.paths import write_bytes

logger = logging.getLogger(__name__)


def read_measurements(name: str) -> Any:
    """What was kept under this name, or None."""
    path = _path(name)
    try:
        return json.loads(path.read_bytes()) if path and path.exists() else None
    except ValueError as error:
        logger.warning("%s is damaged, and is not used: %s", path, error)
        return None


def keep_measurements(name: str, figures: Any) -> epath.Path | None:
    """Returns the file, or None if there is no cache that can be written."""
    if not (path := _path(name)):
        return None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, json.dumps(figures).encode())
    except OSError as error:
        logger.warning("The measurements cannot be kept for later plans: %s", error)
        return None
    return path


def _path(name: str) -> epath.Path | None:
    cache = jax.config.values["jax_compilation_cache_dir"]
    return epath.Path(cache) / f"meshtrain-{name}.json" if cache else None
