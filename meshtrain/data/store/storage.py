"""The files of a store, on a disk or in a bucket: written whole, and read in pieces.

Training reads a few kilobytes here and there, of files that no host could read whole. So each such
file has a `.crc` with the CRC-32 of every 4 KiB, and a read verifies the blocks that it touches.
"""

import contextlib
import json
import os
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from meshtrain.language.errors import UserError
from meshtrain.paths import ByteRange, is_in_bucket, read_ranges, whole_file, write_bytes
from meshtrain.paths.contents import OWNER_ONLY

_BLOCK_BYTES = 4096
_CRC_BYTES = 4


def read_whole(ranges: Sequence[ByteRange]) -> list[bytes]:
    """The content of each range, all of which must be there."""
    try:
        contents = read_ranges(ranges)
    except FileNotFoundError as error:
        raise damaged(error.filename or str(error), "is missing") from error
    for (path, start, stop), content in zip(ranges, contents, strict=True):
        if len(content) != stop - start:
            raise damaged(path, "is cut short")
    return contents


def read_verified(ranges: Sequence[ByteRange], keys: Sequence[int | None]) -> list[bytes]:
    """The content of each range.

    Args:
        keys: What each one's CRCs start from, so that another store's file does not pass. With
            None, its file has no CRCs.
    """
    blocks = [(x.start // _BLOCK_BYTES, -(-x.stop // _BLOCK_BYTES)) for x in ranges]

    def of_blocks(suffix: str, size: int) -> list[ByteRange]:
        return [
            ByteRange(x.path + suffix, first * size, last * size)
            for x, (first, last) in zip(ranges, blocks, strict=True)
        ]

    crc_ranges = of_blocks(".crc", _CRC_BYTES) if None not in keys else []
    try:
        found = read_ranges(of_blocks("", _BLOCK_BYTES) + crc_ranges)
    except FileNotFoundError as error:
        raise damaged(error.filename or str(error), "is missing") from error
    contents = []
    for number, ((path, start, stop), key) in enumerate(zip(ranges, keys, strict=True)):
        whole_blocks, skipped = found[number], start % _BLOCK_BYTES
        contents.append(whole_blocks[skipped : skipped + stop - start])
        if len(contents[-1]) != stop - start:
            raise damaged(path, "is cut short")
        if key is not None and _block_crcs(whole_blocks, key) != found[len(ranges) + number]:
            raise damaged(path, f"does not match its checksum near byte {start:,}")
    return contents


def _block_crcs(content: bytes, key: int) -> bytes:
    view, starts = memoryview(content), range(0, len(content), _BLOCK_BYTES)
    crcs = (zlib.crc32(view[start : start + _BLOCK_BYTES], key) for start in starts)
    return b"".join([crc.to_bytes(_CRC_BYTES, "little") for crc in crcs])


@contextlib.contextmanager
def file_with_crcs(path: epath.Path, key: int = 0) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that appends to a `whole_file` which `read_verified` can verify."""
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
        os.makedirs(folder, OWNER_ONLY, exist_ok=True)
        os.chmod(folder, OWNER_ONLY)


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
