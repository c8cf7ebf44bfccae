"""What the names of files say of their splits, and the mixtures that are seldom meant.

A folder or a glob must not bring in a split that the user has not named:

    TRAIN_FILE = 'data/*'           refused, if it takes data/test-0.parquet
    TRAIN_FILE = 'data/test-*'      taken, since it names the split
    TRAIN_FILE = 'data'             refused, if it takes both train_sft-* and train_gen-*
"""

import re
from collections.abc import Sequence

from etils import epath

from meshtrain.data.files.file_types import TABLE_TYPES, file_type
from meshtrain.language.errors import UserError, abridge

# The words by which `datasets` knows each split, in the name of a file or of a folder.
SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
WANTED_SPLITS = {"TRAIN_FILE": ["train"], "EVAL_FILE": ["validation", "test"]}  # Best first.

_SPLIT_OF_WORD = {word: split for split, words in SPLITS.items() for word in words}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ANY_WORD = "|".join(_SPLIT_OF_WORD)
# The hub names a split's shards `train_sft-00000-of-00003`, and `save_to_disk` its folder.
_VARIANT = re.compile(rf"(?<![a-z])((?:{_ANY_WORD})(?:_[a-z]+)*)(?![a-z])(-\d+-of-\d+|/)?")


def splits_named(name: str) -> set[str]:
    """Those that a path names as `datasets` would find them."""
    words = re.findall("[a-z]+", name.lower())
    return {_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD}


def _splits_of(name: str) -> set[str]:
    """Those of the last part that names any: `training/myTestset.csv` is test."""
    for part in reversed(name.split("/")):
        words = [word.lower().removesuffix("set") for word in _WORD.findall(part)]
        if splits := {_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD}:
            return splits
    return set()


def check_splits(name: epath.Path, files: Sequence[epath.Path], setting: str) -> None:
    """Refuses a split that a folder or a glob brings in, and that its `name` does not spell."""
    is_folder = name.is_dir()
    # Each file's path from the first part that the user did not spell out.
    fixed = len(name.parts) if is_folder else _fixed_parts(name, files)
    pattern, found = "/".join(name.parts[fixed:]), ["/".join(x.parts[fixed:]) for x in files]
    allowed = {*WANTED_SPLITS[setting], *_splits_of(pattern)}

    named = [path for path in found if _splits_of(path)]
    is_table = file_type(files[0]) in TABLE_TYPES
    has_wanted = any(_splits_of(path) <= allowed for path in named)
    if len(named) < len(found) / 2 and not (is_table and has_wanted):
        # Among many files, `test_io.py` and `dev_tools.csv` are no split. `test.txt` or `test/` is.
        ending = rf"{'(.*[-_./])?' * is_table}({_ANY_WORD})[-_\d]*(of[-\d]+)?([./].*)?"
        named = [path for path in named if re.fullmatch(ending, path.lower())]
    if unwanted := [path for path in named if _splits_of(path) - allowed]:
        raise UserError(
            f"{setting} = '{name}' takes {abridge(unwanted, 4)}, of the "
            f"{min(_splits_of(unwanted[0]) - allowed)} split. Name only the files that you mean. "
            "To use that split too, give it an entry of its own in a list."
        )

    matches = filter(None, (_VARIANT.search(path.lower()) for path in named))
    variants = sorted({match[1] for match in matches if match[2] or not _splits_of(pattern)})
    suffixes = {variant.partition("_")[2] for variant in variants}
    if len(suffixes) > 1 and "aa" not in suffixes:  # `split` names its pieces aa, ab and so on.
        first = next(path for path in named if variants[-1] in path.lower())
        glob = epath.Path(*name.parts[:fixed]) / re.sub(r"\d+-of-[^.]*", "*", first)
        raise UserError(
            f"{setting} = '{name}' takes several splits: {abridge(variants)}. Name the files that "
            f"you mean, as in {glob}, or list each split."
        )


def _fixed_parts(pattern: epath.Path, files: Sequence[epath.Path]) -> int:
    """How many parts at the start of a glob have no wildcard."""
    pairs = enumerate(zip(pattern.parts, files[0].parts, strict=False))
    return next((i for i, (spelled, found) in pairs if spelled != found), len(pattern.parts))
