"""Paths on a disk or in a bucket: how users name them, and how they are read and written."""

from meshtrain.paths.buckets import is_bucket_error, is_in_bucket
from meshtrain.paths.contents import (
    ByteRange,
    copy_files,
    files_in,
    read_ranges,
    whole_file,
    write_bytes,
)
from meshtrain.paths.names import Location, Locations, absolute, matches, real_path

__all__ = [
    "ByteRange",
    "Location",
    "Locations",
    "absolute",
    "copy_files",
    "files_in",
    "is_bucket_error",
    "is_in_bucket",
    "matches",
    "read_ranges",
    "real_path",
    "whole_file",
    "write_bytes",
]
