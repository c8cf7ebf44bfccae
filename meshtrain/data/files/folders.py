"""Finds the files that a setting names: by name, by glob, or in a folder.

A folder is read as the Hugging Face hub, `save_to_disk` or Spark lays one out:

    README.md, .gitattributes, dataset_info.json      never data
    load.py, plot.png                                 not data, beside tables
    data/train-00000-of-00002.parquet                 TRAIN_FILE
    data/train-00001-of-00002.parquet                 TRAIN_FILE
    data/validation-00000-of-00001.parquet            EVAL_FILE
    data/test-00000-of-00001.parquet                  EVAL_FILE, if there is no validation split

Where the names leave a doubt, the folder is refused, since a glob can say what is meant.
"""

import collections
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from etils import epath

from meshtrain.data.files.file_types import TABLE_TYPES, compression, file_type
from meshtrain.data.files.splits import SPLITS, WANTED_SPLITS, splits_named
from meshtrain.language.errors import UserError, abridge, suggest
from meshtrain.paths import matches, real_path
from meshtrain.paths.buckets import is_in_bucket

# Files that describe a data set. `datasets` leaves the results of `map` in cache-*.arrow.
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|citation)(\.(md|txt|rst|cff|bib))?"
    r"|(dataset_infos?|dataset_dict|state|config)\.json|cache-[0-9a-f]{16}.*\.arrow"
    r"|_success|_(common_)?metadata|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
# Files that come with a data set's tables: its scripts, notes, pictures and checksums.
_ACCESSORY_TYPES = (
    *(".py", ".pyc", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".md", ".pdf"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".md5", ".sha256", ".lock"),
)

logger = logging.getLogger(__name__)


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


def _files_of(path: epath.Path, setting: str, tell: bool) -> list[epath.Path]:
    """The sorted files that one name, folder or glob matches. To match none is a mistake."""
    if path.is_dir():
        return _files_in_folder(path, setting, tell)
    if files := sorted(match for match in matches(path) if not match.is_dir()):
        return files if files == [path] else _files_of_glob(path, files, setting, tell)
    siblings = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggest(path.name, siblings) if siblings else "Check the path."
    raise UserError(f"{setting} names {path}, but there is no such file. {hint}")


def _files_in_folder(folder: epath.Path, setting: str, tell: bool) -> list[epath.Path]:
    """The sorted files of data at any depth of a folder, of the split that `setting` is for."""
    found = sorted(path for path in _walk(folder) if not _PAPERWORK.fullmatch(path.name))
    files = found
    if any(map(_is_table, found)):
        files = [path for path in found if file_type(path) not in _ACCESSORY_TYPES]
    if not files:
        raise UserError(f"{setting} names the folder {folder}, which holds no files of data")
    _check_are_alike(files, folder, setting)
    files = _of_one_split(files, folder, setting)

    if tell:
        report = (
            f"{setting}: reading {len(files):,} file(s) of {folder}: {_listing(files, folder)}."
        )
        if others := sorted(set(found) - set(files)):
            report += f" Left out: {_listing(others, folder)}."
        logger.info(report)
    return files


def _files_of_glob(
    pattern: epath.Path, found: list[epath.Path], setting: str, tell: bool
) -> list[epath.Path]:
    """A glob's matches, less any README and the like beside tables. The doubtful get a warning."""
    data = [path for path in found if not _PAPERWORK.fullmatch(path.name)]
    if not data and pattern.name == "*":
        raise UserError(
            f"{setting}: {pattern} matches only {abridge([path.name for path in found])}, since "
            "a * does not look into folders. Name the folder itself, without the *."
        )
    if any(map(_is_table, data)):
        files = data
        doubtful = [path for path in data if file_type(path) in _ACCESSORY_TYPES]
    else:
        files = found
        doubtful = sorted(set(found) - set(data))
    if doubtful and tell:
        logger.warning(f"{setting} reads {abridge([path.name for path in doubtful], 4)} as data.")
    return files


def _walk(folder: epath.Path) -> Iterator[epath.Path]:
    """Every file below a folder, but for hidden ones and those in hidden folders."""

    def fail(error: OSError) -> NoReturn:
        raise error

    levels: Iterator[tuple[Any, list[str], list[str]]]
    if is_in_bucket(folder):
        levels = folder.walk(on_error=fail)
    else:  # Unlike epath's walk, Python's can follow links.
        levels = os.walk(folder, onerror=fail, followlinks=True)
    top = None  # The folder as the walk spells it, which for a bucket is without `gs://`.
    for parent, subfolders, names in levels:
        top = top or parent
        here = folder / epath.Path(parent).relative_to(top)
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        # A bucket may list a folder within itself, under an empty name.
        yield from (here / name for name in names if name and not name.startswith("."))


def _is_table(path: epath.Path) -> bool:
    return file_type(path) in TABLE_TYPES


def _check_are_alike(files: Sequence[epath.Path], folder: epath.Path, setting: str) -> None:
    """Refuses several formats, which may be copies of each other, and a file beside its archive."""
    by_format = collections.defaultdict(list)
    for path in files:
        by_format[file_type(path) if _is_table(path) else "text"].append(path)
    if len(by_format) > 1:
        examples = [paths[0] for paths in sorted(by_format.values(), key=len, reverse=True)]
        raise _error(folder, setting, "files of several formats", examples)
    present = set(files)
    for path in files:
        if compression(path) and (unpacked := path.with_suffix("")) in present:
            raise _error(folder, setting, "a file both packed and unpacked", [path, unpacked])


def _of_one_split(files: list[epath.Path], folder: epath.Path, setting: str) -> list[epath.Path]:
    """The files of the split that a setting is for, or all of them if they are not named so."""
    by_split = _by_split(files, folder)
    unnamed = by_split.get("", [])
    # Among many documents, a `test_io.py` or a `the_last_train.txt` does not make a split.
    are_documents = not _is_table(files[0]) and len(unnamed) > len(files) / 2
    if are_documents or len(unnamed) == len(files):
        return files
    wanted = WANTED_SPLITS.get(setting.partition(" ")[0])
    examples = [by_split[x][0] for x in sorted(by_split, key=lambda x: x not in (wanted or ()))]
    if not by_split.keys() <= set(SPLITS):
        raise _error(folder, setting, "files whose split is not clear", examples)
    if wanted is None:
        if len(by_split) > 1:
            raise _error(folder, setting, "several splits", examples)
        return files
    for split in wanted:
        if split in by_split:
            return by_split[split]
    raise _error(folder, setting, f"no {' or '.join(wanted)} split", examples)


def _by_split(files: Sequence[epath.Path], folder: epath.Path) -> dict[str, list[epath.Path]]:
    """The files by the split that their paths name: `train`, none, or several as `test+train`."""
    groups = collections.defaultdict(list)
    for path in files:
        groups["+".join(sorted(splits_named(str(path.relative_to(folder)))))].append(path)
    return dict(groups)


def _error(
    folder: epath.Path, setting: str, fault: str, examples: Sequence[epath.Path]
) -> UserError:
    """Refuses a folder, and offers a glob: the first example, with a * for its shard's number."""
    pattern = examples[0].parent / re.sub(r"(?<![a-z])\d[^.]*", "*", examples[0].name, count=1)
    return UserError(
        f"{setting} names the folder {folder}, which holds {fault}: {_listing(examples, folder)}. "
        f"Name the files that you mean, as in {pattern}"
    )


def _listing(files: Sequence[epath.Path], folder: epath.Path) -> str:
    return abridge([str(path.relative_to(folder)) for path in files], limit=4)
