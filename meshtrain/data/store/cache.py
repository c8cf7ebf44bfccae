"""Where the stores that are made on first use lie. Each is named by a hash of its recipe."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import fsspec
from etils import epath

from meshtrain.data.store.recipe import digest
from meshtrain.data.store.storage import make_private_folder
from meshtrain.language.errors import UserError
from meshtrain.paths.buckets import is_bucket_error, is_in_bucket
from meshtrain.paths.names import absolute

CACHE_VARIABLE = "MESHTRAIN_STORES"


class FileStamp(NamedTuple):
    """What tells one state of a file from another, with none of it read."""

    path: str
    size: int
    version: str


def stamp_of(path: epath.Path) -> FileStamp:
    if is_in_bucket(path):
        bucket, name = fsspec.url_to_fs(str(path))
        info = bucket.info(name)
        return FileStamp(str(path), info["size"], str(info.get("generation") or bucket.ukey(name)))
    try:
        status = os.stat(path)
    except OSError as error:  # As for a link that leads nowhere.
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    # A copy may be given an old time of modification, but its ctime cannot be set.
    return FileStamp(str(path), status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")


def cache_folder(default: str | None = None) -> epath.Path:
    """The folder that the environment names, or else `default`, or else one in the user's cache."""
    users_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get(CACHE_VARIABLE) or default or f"{users_cache}/meshtrain/stores"
    return epath.Path(absolute(folder))


def entry(cache: epath.Path, recipe: Any) -> epath.Path:
    """The folder for what a recipe makes. On a disk it is private, so each user has their own."""
    return cache / digest(recipe if is_in_bucket(cache) else [recipe, os.getuid()])


def make_entry(folder: epath.Path) -> None:
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    make_private_folder(folder)


@contextlib.contextmanager
def writing_to_cache(folder: epath.Path) -> Iterator[None]:
    """Explains a failure to write to the cache."""
    try:
        yield
    except OSError as error:
        if is_bucket_error(error):
            raise
        raise UserError(
            f"cannot keep the tokens of TRAIN_FILE in {folder}: {error.strerror or error}. Make "
            f"room there, or set the environment variable {CACHE_VARIABLE} to another folder."
        ) from error
