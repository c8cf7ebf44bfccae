"""Runs a call from Python as the command would, and then leaves the process as it found it."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import fsspec.config
import numpy as np

from meshtrain.cli.environment import DEFAULT_VARIABLES
from meshtrain.cli.logs import ScreenHandler
from meshtrain.cli.settings.registry import with_an_empty_config
from meshtrain.cli.tensorflow_log import QuietTensorFlow
from meshtrain.paths.buckets import disable_listing_cache, explained_bucket_errors
from meshtrain.training.device_errors import explained_device_errors


def as_flags(
    gin_files: Sequence[str], model_dir: str | None, macros: Mapping[str, Any], **others: Any
) -> argparse.Namespace:
    """What the command's parser would give. That is not used, since absl's flags are global."""
    flags: dict[str, Any] = {"mode": "train", "gin_file": list(gin_files), "model_dir": model_dir}
    flags |= {name: [] for name in ("gin_bindings", "gin_search_paths", "module_import")}
    flags |= dict.fromkeys(("tfds_data_dir", "start_over", "input_file"))
    overrides = [(name, _as_text(_plain(value))) for name, value in macros.items()]
    return argparse.Namespace(**flags | others, overrides=overrides)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else repr(value)


def _plain(value: Any) -> Any:
    """The value with paths and NumPy's numbers as what gin can read."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


@contextlib.contextmanager
def as_the_command() -> Iterator[None]:
    """Gives meshtrain its own gin config, log and variables, for the length of one call."""
    with (
        with_an_empty_config(),
        _own_log(),
        _own_environment(),
        explained_bucket_errors(),
        explained_device_errors(),
    ):
        yield


@contextlib.contextmanager
def _own_log() -> Iterator[None]:
    """Shows the progress on standard error, unless the caller has set up meshtrain's logger."""
    logger = logging.getLogger("meshtrain")
    if logger.handlers or logger.level:
        yield
        return
    propagates = logger.propagate
    logger.handlers, logger.propagate = [ScreenHandler()], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = [], propagates
        logger.setLevel(logging.NOTSET)


@contextlib.contextmanager
def _own_environment() -> Iterator[None]:
    variables, path = dict(os.environ), list(sys.path)
    bucket_options = fsspec.config.conf.get("gcs")
    os.environ.update(DEFAULT_VARIABLES | variables)
    fsspec.config.conf["gcs"] = dict(bucket_options or {})
    disable_listing_cache()
    sys.meta_path.insert(0, hook := QuietTensorFlow())
    try:
        yield
    finally:
        sys.meta_path.remove(hook)
        for name in os.environ.keys() - variables.keys():  # TensorFlow's import adds some too.
            del os.environ[name]
        sys.path[:] = path
        del fsspec.config.conf["gcs"]
        if bucket_options is not None:
            fsspec.config.conf["gcs"] = bucket_options
