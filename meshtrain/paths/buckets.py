"""Where a Google Cloud Storage bucket, reached through epath and gcsfs, is unlike a folder."""

import contextlib
import os
import traceback
from collections.abc import Iterator

import fsspec.config

from meshtrain.language.errors import TrainingFailed

_ADVICE = (
    "Check the bucket's name, and that this machine's account may read and write its objects. "
    "Outside Google Cloud, log in with `gcloud auth application-default login`."
)


def is_in_bucket(path: str | os.PathLike[str]) -> bool:
    """Whether a path is a URL, such as `gs://bucket/run`, and not a local one."""
    return "://" in os.fspath(path)


def is_bucket_error(error: BaseException) -> bool:
    """Whether gcsfs raised this. Its errors share no base class, and many are not `OSError`s."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__package__") == "gcsfs" for frame, _ in frames)


def disable_listing_cache() -> None:
    """Makes gcsfs list a folder afresh each time. It must be called before a bucket is touched.

    Other hosts and TensorStore write behind its back, so a cached listing hides their files.
    """
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


@contextlib.contextmanager
def explained_bucket_errors() -> Iterator[None]:
    """Turns whatever gcsfs raises into a message."""
    try:
        yield
    except Exception as error:
        if not is_bucket_error(error):
            raise
        raise TrainingFailed(
            f"a request to the bucket failed ({type(error).__name__}: {error}). {_ADVICE}"
        ) from error
