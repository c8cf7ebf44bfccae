"""Paths that users name in their settings.

A name that exists is never a pattern or a list, whatever characters it has.
"""

import glob
import importlib.util
import os
from collections.abc import Sequence
from typing import Annotated, Any

import fsspec
from etils import epath
from pydantic import AfterValidator, BeforeValidator, Field

from meshtrain.paths.buckets import PACKAGES, is_in_bucket

_MAX_COMMAS_IN_A_NAME = 16  # Keeps the reading of a long list from taking quadratic time.


def absolute(path: str) -> str:
    """A local path made absolute, with `~` expanded. A bucket's URL is returned as it is."""
    if is_in_bucket(path):
        scheme = path.partition("://")[0]
        if (package := PACKAGES.get(scheme)) and not importlib.util.find_spec(package):
            raise ValueError(f"needs {package} to reach a bucket (pip install {package})")
    return path if is_in_bucket(path) else os.path.abspath(os.path.expanduser(path))


def resolve_name(name: str) -> str:
    """A model's folder as an absolute path; a name on the hub as it is."""
    if is_in_bucket(name) or os.path.exists(os.path.expanduser(name)):
        return absolute(name)
    return name


def split_list(text: str) -> list[str]:
    """The items of `a,b` or `[a, b]`. Commas and brackets in a name that exists are kept."""
    items = rejoined(text.split(","))
    if text.startswith("[") and text.endswith("]"):
        first_name = items[0].partition("/")[0]  # With its opening bracket.
        if not os.path.exists(first_name):
            return rejoined(text[1:-1].split(","))
    return items


def rejoined(pieces: Sequence[str]) -> list[str]:
    """Undoes a split at commas wherever the comma is in the name of a file or a folder.

    If there is a file `a,b.txt`, then `["a", "b.txt", "c.txt"]` gives `["a,b.txt", "c.txt"]`.
    """
    items = []
    rest = list(pieces)
    while rest:
        item = rest.pop(0)
        while count := _pieces_that_complete_a_name(item.lstrip(), rest):
            item = ",".join([item, *rest[:count]])
            del rest[:count]
        items.append(item.strip())
    return items


def _pieces_that_complete_a_name(start: str, pieces: Sequence[str]) -> int:
    """How many pieces must follow `start` to spell a name that exists, or 0 if none do."""
    for count, piece in enumerate(pieces[:_MAX_COMMAS_IN_A_NAME], 1):
        end_of_name, slash, _ = piece.partition("/")
        start = f"{start},{end_of_name}"
        if not is_in_bucket(piece) and matches_anything(start):
            return count
        if slash:  # The name ends here, so no later piece can complete it.
            break
    return 0


def matches_anything(pattern: str) -> bool:
    """Whether a file or folder matches."""
    try:
        return bool(matches(epath.Path(os.path.expanduser(pattern))))
    except (OSError, ImportError):  # With no client, `absolute` says what to install.
        return False


def _split_at_commas(value: Any) -> Any:
    """`a.txt,b.txt` is two files, unless something has that very name."""
    if not isinstance(value, str) or "," not in value:
        return value
    items = split_list(value)
    return value if items == [value] else items


# A setting of this type is saved as an absolute path, so a run opens from any working folder.
Location = Annotated[str, Field(min_length=1), AfterValidator(absolute)]
ModelName = Annotated[str, Field(min_length=1), AfterValidator(resolve_name)]
# One location or several, which may also be written as `a,b`.
Locations = Annotated[
    Location | Annotated[Sequence[Location], Field(min_length=1)], BeforeValidator(_split_at_commas)
]


def real_path(path: epath.Path) -> str:
    """One name for a file, whatever links lead to it."""
    return str(path) if is_in_bucket(path) else os.path.realpath(path)


def matches(pattern: epath.Path) -> list[epath.Path]:
    """The files and folders that a glob matches. As in a shell, `*` and `**` skip hidden names.

    The part of the path that exists is no pattern, so a folder may be named `run[1]`.
    """
    if pattern.exists():
        return [pattern]
    if not glob.has_magic(str(pattern)):
        return []
    # The last two parents of a path in a bucket lie above the bucket.
    parents = list(pattern.parents)[: -2 if is_in_bucket(pattern) else None]
    root = next((folder for folder in parents if folder.is_dir()), None)
    if root is None or not glob.has_magic(rest := str(pattern.relative_to(root))):
        return []
    if not is_in_bucket(root):
        for folder in glob.glob(os.path.dirname(rest) + "/", root_dir=root, recursive=True):
            os.scandir(root / folder).close()  # `glob` would pass over one that it cannot read.
        return [root / name for name in glob.glob(rest, root_dir=root, recursive=True)]
    bucket, folder = fsspec.url_to_fs(str(root))
    names = {x.removeprefix(f"{folder}/") for x in bucket.glob(f"{glob.escape(folder)}/{rest}")}
    hidden_parts = f"/{rest}".count("/.")
    return [root / name for name in names if name and f"/{name}".count("/.") <= hidden_parts]
