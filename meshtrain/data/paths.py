"""Paths that users name in their settings."""

import glob
import importlib.util
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any

from etils import epath
from pydantic import AfterValidator, BeforeValidator, Field

from meshtrain.language.errors import UserError, suggest


def absolute(path: str) -> str:
    if path.startswith("gs://") and not importlib.util.find_spec("gcsfs"):
        raise ValueError("needs gcsfs to reach a bucket (pip install gcsfs); give a local path")
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def _split_at_commas(value: Any) -> Any:
    """`a.txt,b.txt` is two files, unless something has that very name."""
    if not isinstance(value, str) or "," not in value:
        return value
    path = os.path.expanduser(value)
    return (
        value
        if os.path.exists(path) or glob.glob(path)
        else re.split(r"\s*,\s*", value.strip("[]"))
    )


# A setting of this type is saved as an absolute path, so a run opens from any working folder.
Location = Annotated[str, Field(min_length=1), AfterValidator(absolute)]
Locations = Annotated[
    Location | Annotated[Sequence[Location], Field(min_length=1)], BeforeValidator(_split_at_commas)
]


def find_files(patterns: str | Sequence[str], setting: str) -> list[epath.Path]:
    """The files that these names or globs match, in a stable order. Each must match one."""
    files = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        path = epath.Path(pattern)
        if path.is_dir():
            raise UserError(
                f"{setting} names the folder {path}; name its files, as in {path}/*.txt"
            )
        if not (matches := [path] if path.exists() else _matches(path)):
            siblings = (
                [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
            )
            hint = suggest(path.name, siblings) if siblings else "Check the path."
            raise UserError(f"{setting} names {path}, but there is no such file. {hint}")
        files += matches
    return files


def _matches(pattern: epath.Path) -> list[epath.Path]:
    if "**" in str(pattern):
        raise UserError(f"{pattern}: write one * for each level of folders; ** is not supported")
    base = next(folder for folder in pattern.parents if not glob.has_magic(str(folder)))
    return sorted(path for path in base.glob(str(pattern.relative_to(base))) if not path.is_dir())
