"""Runs a call from Python as the command would, and then leaves the process as it found it."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from meshtrain.cli.environment import DEFAULT_VARIABLES
from meshtrain.cli.logs import ScreenHandler
from meshtrain.cli.settings.registry import with_an_empty_config
from meshtrain.cli.tensorflow_log import QuietTensorFlow
from meshtrain.paths.buckets import explained_bucket_errors, use_our_clients
from meshtrain.training.device_errors import explained_device_errors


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
    os.environ.update(DEFAULT_VARIABLES | variables)
    use_our_clients()
    sys.meta_path.insert(0, hook := QuietTensorFlow())
    try:
        yield
    finally:
        sys.meta_path.remove(hook)
        for name in os.environ.keys() - variables.keys():  # TensorFlow's import adds some too.
            del os.environ[name]
        sys.path[:] = path
