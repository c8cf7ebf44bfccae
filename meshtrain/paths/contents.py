"""Reads parts of files, and writes whole ones."""

import collections
import concurrent.futures
import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import fsspec
from etils import epath

from meshtrain.paths.buckets import is_in_bucket

OWNER_ONLY, _ANYONE = 0o700, 0o777
_COPIES_AT_ONCE = 16


class ByteRange(NamedTuple):
    path: str
    start: int
    stop: int


def read_ranges(ranges: Sequence[ByteRange]) -> list[bytes]:
    """The content of each range, as far as its file goes. A bucket is asked for all at once."""
    if not ranges:
        return []
    return _from_bucket(ranges) if is_in_bucket(ranges[0].path) else _from_disk(ranges)


def _from_bucket(ranges: Sequence[ByteRange]) -> list[bytes]:
    paths, starts, stops = map(list, zip(*ranges, strict=True))
    bucket, _ = fsspec.url_to_fs(paths[0])
    contents = bucket.cat_ranges(paths, starts, stops)
    for content in contents:
        if isinstance(content, Exception):
            raise content
    return list(contents)


def _from_disk(ranges: Sequence[ByteRange]) -> list[bytes]:
    """Opens each file once. Nothing is mapped, so the process's memory does not grow."""
    by_file = collections.defaultdict(list)
    for number, (path, start, stop) in enumerate(ranges):
        by_file[path].append((number, start, stop))
    contents = [b""] * len(ranges)
    for path, wanted in by_file.items():
        with open(path, "rb") as file:
            for number, start, stop in wanted:
                file.seek(start)
                contents[number] = file.read(stop - start)
    return contents


@contextlib.contextmanager
def whole_file(path: epath.Path) -> Iterator[IO[bytes]]:
    """A file to write, which appears whole or not at all, even if two processes write it.

    In a folder that only its owner can enter, it is as private.
    """
    if is_in_bucket(path):
        bucket, name = fsspec.url_to_fs(str(path))
        with bucket.open(name, "wb", autocommit=False) as file:
            yield file
        file.commit()
        return
    nearest = next(folder for folder in path.parents if folder.exists())
    mode = _ANYONE if os.stat(nearest).st_mode & ~OWNER_ONLY & _ANYONE else OWNER_ONLY
    os.makedirs(path.parent, mode, exist_ok=True)
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex}"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, mode & 0o666), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: epath.Path, content: bytes) -> None:
    with whole_file(path) as file:
        file.write(content)


def files_in(folder: epath.Path) -> list[str]:
    """The paths, from a folder, of the files at any depth below it."""
    system, root = fsspec.url_to_fs(str(folder))
    return [name.removeprefix(f"{root}/") for name in system.find(root) if not name.endswith("/")]


def copy_files(source: epath.Path, target: epath.Path, names: Sequence[str]) -> None:
    """Copies from one folder to another. Within a cloud, the bytes stay there."""
    (system, old), (other_system, new) = map(fsspec.url_to_fs, (str(source), str(target)))

    def copy(name: str) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if is_in_bucket(source) and system is other_system:
            system.cp_file(f"{old}/{name}", f"{new}/{name}")
            return
        with (source / name).open("rb") as read, (target / name).open("wb") as written:
            shutil.copyfileobj(read, written)

    with concurrent.futures.ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        list(pool.map(copy, names))
