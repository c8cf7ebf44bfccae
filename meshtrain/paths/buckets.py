"""Where a bucket, reached through epath and fsspec, is unlike a folder."""

import contextlib
import os
import pkgutil
import traceback
from collections.abc import Iterator

import fsspec

from meshtrain.language.errors import TrainingFailed

PACKAGES = {"gs": "gcsfs", "s3": "s3fs"}  # What each scheme needs.

_CLIENTS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}
_ADVICE = (
    "Check the bucket's name, and that this machine's account may read and write its objects. "
    "Outside the bucket's cloud, log in with `gcloud auth application-default login` or "
    "`aws configure`."
)


def is_in_bucket(path: str | os.PathLike[str]) -> bool:
    """Whether a path is a URL, such as `gs://bucket/run`, and not a local one."""
    return "://" in os.fspath(path)


def is_bucket_error(error: BaseException) -> bool:
    """Whether a client raised this. Their errors have no common base class."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__package__") in PACKAGES.values() for frame, _ in frames)


def use_our_clients() -> None:
    """Has fsspec reach buckets through those of `clients/`, for the rest of the process."""
    for protocol, module in _CLIENTS.items():
        name = f"meshtrain.paths.clients.{module}.Client"
        if protocol in fsspec.registry:  # It has loaded a class, which a name would not replace.
            fsspec.register_implementation(protocol, pkgutil.resolve_name(name), clobber=True)
        else:
            advice = f"a {protocol}:// path needs {module}fs; install it"
            fsspec.register_implementation(protocol, name, clobber=True, errtxt=advice)


@contextlib.contextmanager
def explained_bucket_errors() -> Iterator[None]:
    """Turns whatever a client raises into a message."""
    try:
        yield
    except Exception as error:
        if not is_bucket_error(error):
            raise
        raise TrainingFailed(
            f"a request to the bucket failed ({type(error).__name__}: {error}). {_ADVICE}"
        ) from error
