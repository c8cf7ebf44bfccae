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

from meshtrain.data.files.folders import files_in_folder, files_of_glob
from meshtrain.language.errors import UserError, suggest
from meshtrain.paths.buckets import is_in_bucket

_MAX_COMMAS_IN_A_NAME = 16  # Keeps the reading of a long list from taking quadratic time.


def absolute(path: str) -> str:
    """A local path made absolute, with `~` expanded. A bucket's URL is returned as it is."""
    if path.startswith("gs://") and not importlib.util.find_spec("gcsfs"):
        raise ValueError("needs gcsfs to reach a bucket (pip install gcsfs); give a local path")
    return path if is_in_bucket(path) else os.path.abspath(os.path.expanduser(path))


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
        return any(_matches(epath.Path(os.path.expanduser(pattern))))
    except (OSError, ImportError):  # Without gcsfs, `absolute` says what to install.
        return False


def _split_at_commas(value: Any) -> Any:
    """`a.txt,b.txt` is two files, unless something has that very name."""
    if not isinstance(value, str) or "," not in value:
        return value
    items = split_list(value)
    return value if items == [value] else items


# A setting of this type is saved as an absolute path, so a run opens from any working folder.
Location = Annotated[str, Field(min_length=1), AfterValidator(absolute)]
# One location or several, which may also be written as `a,b`.
Locations = Annotated[
    Location | Annotated[Sequence[Location], Field(min_length=1)], BeforeValidator(_split_at_commas)
]


def find_files(patterns: str | Sequence[str], setting: str, tell: bool = False) -> list[epath.Path]:
    """The files of these names, folders or globs, each once and in a stable order.

    Args:
        tell: Whether to log which files are taken. A run looks for them several times.
    """
    if isinstance(patterns, str):
        patterns = [patterns]
    files: dict[str, epath.Path] = {}
    for pattern in patterns:
        try:
            for path in _files_of(epath.Path(pattern), setting, tell):
                files.setdefault(real_path(path), path)
        except OSError as error:
            raise UserError(f"{setting}: cannot look for {pattern}: {error}") from error
    return list(files.values())


def real_path(path: epath.Path) -> str:
    """One name for a file, whatever links lead to it."""
    return str(path) if is_in_bucket(path) else os.path.realpath(path)


def _files_of(path: epath.Path, setting: str, tell: bool) -> list[epath.Path]:
    """The sorted files that one name, folder or glob matches. To match none is a mistake."""
    if path.is_dir():
        return files_in_folder(path, setting, tell)
    if any("**" in part.name and not part.exists() for part in (path, *path.parents)):
        raise UserError(f"{path}: write one * for each level of folders; ** is not supported")
    files = sorted(match for match in _matches(path) if not match.is_dir())
    if files:
        return files if files == [path] else files_of_glob(path, files, setting, tell)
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
            yield from _matches_in(folder, path.name)


def _matches_in(folder: epath.Path, pattern: str) -> list[epath.Path]:
    """The entry of a folder that has this very name, or else those that match it as a glob."""
    if (folder / pattern).exists():
        return [folder / pattern]
    if not glob.has_magic(pattern) or not folder.is_dir():
        return []
    # A bucket may list a folder within itself, under an empty name.
    names = {child.name for child in folder.iterdir() if child != folder}
    if not pattern.startswith("."):  # As in a shell, * leaves hidden files out.
        names = {name for name in names if not name.startswith(".")}
    return [folder / name for name in fnmatch.filter(names, pattern)]
