"""The files of a store, on a disk or in a bucket: written whole, and read in pieces.

Training reads a few kilobytes here and there, of files that no host could read whole. So each such
file has a `.crc` with the CRC-32 of every 4 KiB, and a read verifies the blocks that it touches.
"""

import collections
import contextlib
import json
import os
import stat
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import fsspec
from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.paths.buckets import is_in_bucket

_BLOCK_BYTES = 4096
_CRC_BYTES = 4
_OWNER_ONLY, _ANYONE = 0o700, 0o777


class ByteRange(NamedTuple):
    path: str
    start: int
    stop: int
    key: int = 0  # What its file's CRCs start from, so that another store's file does not pass.


def read_ranges(ranges: Sequence[ByteRange], verify: bool = True) -> list[bytes]:
    """The content of each range. A bucket is asked for all of them at once."""
    blocks = [(x.start // _BLOCK_BYTES, -(-x.stop // _BLOCK_BYTES)) for x in ranges]

    def of_blocks(suffix: str, size: int) -> list[ByteRange]:
        return [
            ByteRange(x.path + suffix, first * size, last * size)
            for x, (first, last) in zip(ranges, blocks, strict=True)
        ]

    found = _read(of_blocks("", _BLOCK_BYTES) + (of_blocks(".crc", _CRC_BYTES) if verify else []))
    contents = []
    for number, (path, start, stop, key) in enumerate(ranges):
        whole_blocks, skipped = found[number], start % _BLOCK_BYTES
        contents.append(whole_blocks[skipped : skipped + stop - start])
        if len(contents[-1]) != stop - start:
            raise damaged(path, "is cut short")
        if verify and _block_crcs(whole_blocks, key) != found[len(ranges) + number]:
            raise damaged(path, f"does not match its checksum near byte {start:,}")
    return contents


def _block_crcs(content: bytes, key: int) -> bytes:
    view, starts = memoryview(content), range(0, len(content), _BLOCK_BYTES)
    crcs = (zlib.crc32(view[start : start + _BLOCK_BYTES], key) for start in starts)
    return b"".join([crc.to_bytes(_CRC_BYTES, "little") for crc in crcs])


def _read(ranges: Sequence[ByteRange]) -> list[bytes]:
    """A range that passes its file's end gives what there is."""
    if not ranges:
        return []
    try:
        return _from_bucket(ranges) if is_in_bucket(ranges[0].path) else _from_disk(ranges)
    except FileNotFoundError as error:
        raise damaged(error.filename or str(error), "is missing") from error


def _from_bucket(ranges: Sequence[ByteRange]) -> list[bytes]:
    paths, starts, stops, _ = map(list, zip(*ranges, strict=True))
    bucket, _ = fsspec.url_to_fs(paths[0])
    contents = bucket.cat_ranges(paths, starts, stops)
    for content in contents:
        if isinstance(content, Exception):
            raise content
    return list(contents)


def _from_disk(ranges: Sequence[ByteRange]) -> list[bytes]:
    """Opens each file once. Nothing is mapped, so the process's memory does not grow."""
    by_file = collections.defaultdict(list)
    for number, (path, start, stop, _) in enumerate(ranges):
        by_file[path].append((number, start, stop))
    contents = [b""] * len(ranges)
    for path, wanted in by_file.items():
        with open(path, "rb", buffering=0) as file:
            for number, start, stop in wanted:
                contents[number] = os.pread(file.fileno(), stop - start, start)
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
    mode = _ANYONE if os.stat(nearest).st_mode & ~_OWNER_ONLY & _ANYONE else _OWNER_ONLY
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


@contextlib.contextmanager
def file_with_crcs(path: epath.Path, key: int = 0) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that appends to a `whole_file` which `read_ranges` can verify."""
    unsummed = b""  # The start of a block.

    def append(content: bytes) -> None:
        nonlocal unsummed
        file.write(content)
        pending = unsummed + content
        end = len(pending) - len(pending) % _BLOCK_BYTES
        crc_file.write(_block_crcs(pending[:end], key))
        unsummed = pending[end:]

    with whole_file(path) as file, whole_file(epath.Path(f"{path}.crc")) as crc_file:
        yield append
        crc_file.write(_block_crcs(unsummed, key))


def anyone_can_read(path: epath.Path) -> bool:
    """Whether this machine's other users can read a file, through all the folders above it."""
    if is_in_bucket(path):
        return False
    real = epath.Path(os.path.realpath(path))
    can_enter = all(os.stat(folder).st_mode & stat.S_IXOTH for folder in real.parents)
    return can_enter and bool(os.stat(real).st_mode & stat.S_IROTH)


def make_private_folder(folder: epath.Path) -> None:
    """Token ids are as good as the text, so a store is for those who may read that."""
    if not is_in_bucket(folder):
        os.makedirs(folder, _OWNER_ONLY, exist_ok=True)
        os.chmod(folder, _OWNER_ONLY)


def write_bytes(path: epath.Path, content: bytes) -> None:
    with whole_file(path) as file:
        file.write(content)


def write_json(path: epath.Path, value: Any) -> None:
    write_bytes(path, json.dumps(value).encode())


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path, "is cut short or changed") from error


def damaged(path: object, fault: str) -> UserError:
    return UserError(
        f"{path} {fault}, so its store of tokens is damaged. Remove the store's folder, and make "
        "it again with the command that first made it."
    )
