"""Paths that users name in their settings.

A name that exists is never a pattern or a list, whatever characters it has.
"""

import fnmatch
import glob
import importlib.util
import os
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from etils import epath
from pydantic import AfterValidator, BeforeValidator, Field

from meshtrain.language.errors import UserError, suggest


def absolute(path: str) -> str:
    if path.startswith("gs://") and not importlib.util.find_spec("gcsfs"):
        raise ValueError("needs gcsfs to reach a bucket (pip install gcsfs); give a local path")
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def split_list(text: str) -> list[str]:
    """The items of `a,b` or `[a, b]`. Commas and brackets in a name that exists are kept."""
    items = rejoined(text.split(","))
    if text.startswith("[") and text.endswith("]") and not _is_there(items[0]):
        return rejoined(text[1:-1].split(","))
    return items


def rejoined(pieces: Sequence[str]) -> list[str]:
    """Undoes a split at commas wherever the comma is in the name of a file or a folder."""
    items, start = [], 0
    while start < len(pieces):
        # The longest run of pieces whose last comma is in a name that exists, or else one piece.
        ends = range(len(pieces), start + 1, -1)
        end = next((end for end in ends if _last_comma_is_in_a_name(pieces[start:end])), start + 1)
        item = ",".join(pieces[start:end])
        items.append(item if _is_there(item) else item.strip())
        start = end
    return items


def _last_comma_is_in_a_name(pieces: Sequence[str]) -> bool:
    rest_of_name = pieces[-1].partition("/")[0]
    return bool(rest_of_name) and _is_there(",".join([*pieces[:-1], rest_of_name]).lstrip())


def _is_there(pattern: str) -> bool:
    """Whether a local file or folder matches. Reading a setting never reaches for a bucket."""
    if not pattern or "://" in pattern:
        return False
    try:
        return any(_matches(epath.Path(os.path.expanduser(pattern))))
    except OSError:
        return False


def _split_at_commas(value: Any) -> Any:
    """`a.txt,b.txt` is two files, unless something has that very name."""
    if not isinstance(value, str) or "," not in value:
        return value
    items = split_list(value)
    return value if items == [value] else items


# A setting of this type is saved as an absolute path, so a run opens from any working folder.
Location = Annotated[str, Field(min_length=1), AfterValidator(absolute)]
Locations = Annotated[
    Location | Annotated[Sequence[Location], Field(min_length=1)], BeforeValidator(_split_at_commas)
]


def find_files(patterns: str | Sequence[str], setting: str) -> list[epath.Path]:
    """The files that these names or globs match, in a stable order. Each must match one."""
    files = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        try:
            files += _files_of(epath.Path(pattern), setting)
        except OSError as error:
            raise UserError(f"{setting}: cannot look for {pattern}: {error}") from error
    return files


def _files_of(path: epath.Path, setting: str) -> list[epath.Path]:
    if path.is_dir():
        raise UserError(f"{setting} names the folder {path}; name its files, as in {path}/*.txt")
    if any("**" in each.name and not each.exists() for each in (path, *path.parents)):
        raise UserError(f"{path}: write one * for each level of folders; ** is not supported")
    if files := sorted(match for match in _matches(path) if not match.is_dir()):
        return files
    siblings = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggest(path.name, siblings) if siblings else "Check the path."
    raise UserError(f"{setting} names {path}, but there is no such file. {hint}")


def _matches(path: epath.Path) -> Iterator[epath.Path]:
    """The files and folders that a glob matches, with each name that exists taken as it is.

    A library's glob would read the working folder's own name, such as `run[1]`, as a pattern.
    """
    if path.exists():
        yield path
    elif glob.has_magic(str(path)):
        for folder in _matches(path.parent):
            if (folder / path.name).exists():
                yield folder / path.name
            elif glob.has_magic(path.name) and folder.is_dir():
                # A bucket may list a folder within itself, under an empty name.
                names = {child.name for child in folder.iterdir() if child != folder}
                if not path.name.startswith("."):  # As in a shell, * leaves hidden files out.
                    names = {name for name in names if not name.startswith(".")}
                yield from (folder / name for name in fnmatch.filter(names, path.name))
