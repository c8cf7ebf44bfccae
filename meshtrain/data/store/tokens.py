"""A store of tokenised examples, and the reading of any stretch of it. docs/data.md has the format.

Each *field* of the examples, such as `text`, or `inputs` and `targets`, is one array: the ids of
all the examples end to end. With the texts [3 7 8 1], [3 9 1] and [3 5 6 1]:

    place      0  1  2  3  4  5  6  7  8  9 10
    text      *3  7  8  1 *3  9  1 *3  5  6  1       * is the bit `STARTS_EXAMPLE`
    lengths    4           3        4

The bit lets a stretch of it be understood with one read and no index. A value for each token,
such as a loss mask, is one more field.

The arrays are cut, between examples, into *parts* that are files of their own. That serves only the
writing: places count through the whole store.
"""

import dataclasses
import zlib
from collections.abc import Iterator

import numpy as np
from etils import epath

from meshtrain import upgrades
from meshtrain.data.findings import Findings
from meshtrain.data.store.recipe import STORE_VERSION, Recipe
from meshtrain.data.store.storage import read_json, read_verified
from meshtrain.language.errors import UserError
from meshtrain.paths import ByteRange

MANIFEST_FILE = "meshtrain-store.json"
RECIPE_FILE = "meshtrain-recipe.json"  # The first file that `--mode=prepare` writes.
VOCABULARY_FOLDER = "vocabulary"

WORD = np.dtype("<u4")  # Of ids and of lengths.
STARTS_EXAMPLE = np.uint32(2**31)
LENGTHS = "lengths"  # The suffix of a part's file of lengths, [examples, fields].


@dataclasses.dataclass(frozen=True)
class Part:
    """What the manifest says of one part. `tokens` has each field's count, by its name."""

    name: str
    examples: int
    tokens: dict[str, int]
    checksum: int
    with_unknown: int = 0  # How many of the examples hold the vocabulary's unknown token.


def part_file(folder: object, name: str, suffix: str) -> str:
    return f"{folder}/parts/{name}.{suffix}"


def ids_of(words: np.ndarray) -> np.ndarray:
    """The token ids in some stored words."""
    return (words & ~STARTS_EXAMPLE).view(np.int32)


def words_of_numbers(numbers: np.ndarray) -> np.ndarray:
    """Numbers, such as scores, as float32 less its last bit. That frees the top one."""
    return numbers.astype("<f4").view(WORD) >> 1


def numbers_of(words: np.ndarray) -> np.ndarray:
    return (words << 1).view("<f4")


class TokenStore:
    """A finished store. Opening it reads only its manifest.

    Attributes:
        fields: The names of its arrays.
        tokens: The length of each.
        checksum: Of its content, whatever its folder.
        findings: What its files had that did not reach it.
    """

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        manifest = read_json(folder / MANIFEST_FILE)
        if manifest["version"] > STORE_VERSION:
            raise UserError(
                f"{folder} is a store of version {manifest['version']}, and this meshtrain reads "
                f"up to {STORE_VERSION}; upgrade it"
            )
        recipe = folder / RECIPE_FILE
        manifest = upgrades.store_manifest(
            manifest, lambda: read_json(recipe) if recipe.exists() else {}
        )
        self.recipe = Recipe.model_validate(manifest["recipe"])
        self.findings = Findings(**manifest["findings"])
        self.parts = parts = [Part(**part) for part in manifest["parts"]]
        self.fields = list(parts[0].tokens)
        self.examples = sum(part.examples for part in parts)
        self.with_unknown = sum(part.with_unknown for part in parts)
        self.checksum = zlib.crc32(np.array([part.checksum for part in parts], WORD).tobytes())
        # For each field, the place at which each part starts, and then its end: [parts + 1].
        self._bounds = {
            field: np.cumsum([0, *(part.tokens[field] for part in parts)]) for field in self.fields
        }
        self.tokens = {field: int(bounds[-1]) for field, bounds in self._bounds.items()}

    def read(self, field: str, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The words of some stretches of a field, end to end. `starts` and `stops` are [n]."""
        bounds, folder = self._bounds[field], str(self.folder)
        first_parts = np.searchsorted(bounds, starts, side="right") - 1
        ranges, keys = [], []
        stretches = zip(first_parts.tolist(), starts.tolist(), stops.tolist(), strict=True)
        for part, start, stop in stretches:
            while start < stop:  # A stretch may run on into the next parts.
                origin, end = int(bounds[part]), min(stop, int(bounds[part + 1]))
                if start < end:
                    path = part_file(folder, self.parts[part].name, field)
                    first, last = (start - origin) * WORD.itemsize, (end - origin) * WORD.itemsize
                    ranges.append(ByteRange(path, first, last))
                    keys.append(self._key(self.parts[part]))
                part, start = part + 1, end
        return np.frombuffer(b"".join(read_verified(ranges, keys)), WORD)

    def spans(self) -> Iterator[np.ndarray]:
        """Where each example starts and stops, a part at a time: [examples, fields, 2]."""
        for number, part in enumerate(self.parts):
            size = part.examples * len(self.fields) * WORD.itemsize
            path = part_file(self.folder, part.name, LENGTHS)
            (content,) = read_verified([ByteRange(path, 0, size)], [self._key(part)])
            lengths = np.frombuffer(content, WORD).reshape(part.examples, -1).astype(np.int64)
            origins = np.array([self._bounds[field][number] for field in self.fields])
            stops = origins + np.cumsum(lengths, axis=0)
            yield np.stack([stops - lengths, stops], axis=-1)

    def _key(self, part: Part) -> int | None:
        return part.checksum if self.recipe.version > 1 else None  # See `version_1.py`.
