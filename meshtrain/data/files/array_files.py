"""Users' files of arrays: NumPy's npz, and the IDX files of MNIST and its kin."""

import dataclasses
import io
import math
import re
import struct
import zipfile
from collections.abc import Iterator

import gin
import numpy as np
from etils import epath

from meshtrain.data.files.file_types import file_type, open_bytes
from meshtrain.data.files.formats import FileFormat, Prompt
from meshtrain.data.text.documents import Example
from meshtrain.language.errors import UserError

# The dtype for each type code of an IDX header. The format is big-endian.
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


@gin.register
@dataclasses.dataclass(frozen=True)
class ArrayFiles(FileFormat):
    """Reads files of arrays, for `Data.files`. It has no fields.

    An npz has an array for each of the model's features, with one entry an example:

        np.savez("train.npz", image=images, label=labels)  # [n, 28, 28] and [n]

    Any other file is read as an IDX file of images, as `image`. Its `label` comes from the file
    beside it: `train-labels-idx1-ubyte` for `train-images-idx3-ubyte`. Each file is read whole.
    """

    gives = "arrays"

    def examples(self, path: epath.Path, takes_text: bool, takes_pairs: bool) -> Iterator[Example]:
        return _examples(path, with_labels=True)

    def prompts(self, path: epath.Path, with_targets: bool) -> Iterator[Prompt]:
        for index, example in enumerate(_examples(path, with_targets)):
            yield Prompt(f"{path}, example {index}", {"inputs": index}, example)


def _examples(path: epath.Path, with_labels: bool) -> Iterator[Example]:
    if file_type(path) == ".npz":
        arrays = _read_npz(path)
    else:
        arrays = {"image": _read_idx(path)}
        if with_labels:
            arrays["label"] = _read_idx(_labels_beside(path, arrays["image"]))
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) != 1:
        raise UserError(f"{path}: each array needs one entry an example, but they have {counts}")
    for values in zip(*arrays.values(), strict=True):
        yield dict(zip(arrays, values, strict=True))


def _read_npz(path: epath.Path) -> dict[str, np.ndarray]:
    """The arrays of numbers in an npz, each [examples, ...]."""
    with open_bytes(path) as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file))
        except (ValueError, zipfile.BadZipFile) as error:
            raise UserError(f"cannot read {path} as an npz of numbers: {error}") from error
    # Names of classes and other notes are not features.
    return {name: array for name, array in arrays.items() if _is_feature(array)}


def _is_feature(array: np.ndarray) -> bool:
    """Whether an array has an axis of examples, and holds booleans, integers or floats."""
    return array.ndim > 0 and array.dtype.kind in "biuf"


def _read_idx(path: epath.Path) -> np.ndarray:
    """The array in an IDX file, in this machine's byte order."""
    with open_bytes(path) as file:
        content = io.BytesIO(file.read())
    try:
        # The header is two zero bytes, a type code, the number of axes, and each axis's size.
        zero, type_code, rank = struct.unpack(">HBB", content.read(4))
        sizes = struct.unpack(f">{rank}I", content.read(4 * rank))
        dtype = _IDX_TYPES[zero << 8 | type_code]  # Other files start otherwise, and miss.
    except (struct.error, KeyError) as error:
        raise UserError(f"{path} is neither an IDX file nor named *.npz") from error
    body = content.read()
    expected = math.prod(sizes) * np.dtype(dtype).itemsize
    if len(body) != expected or not sizes:
        raise UserError(f"{path} should hold {expected:,} bytes for {sizes}, and has {len(body):,}")
    array = np.frombuffer(body, dtype).reshape(sizes)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _labels_beside(path: epath.Path, images: np.ndarray) -> epath.Path:
    """The file of labels that goes with an IDX file of images, gzipped or not."""
    if images.ndim == 1:
        raise UserError(f"{path} holds labels; name only the images, and these are found beside")
    if "images" in path.name:
        name = path.name.replace("images", "labels").removesuffix(".gz")
        name = re.sub(r"idx\d", "idx1", name)  # The digit is the number of axes.
        for candidate in (path.parent / name, path.parent / f"{name}.gz"):
            if candidate.exists():
                return candidate
    raise UserError(
        f"{path} has no labels beside it. Name the two as in train-images-idx3-ubyte and "
        "train-labels-idx1-ubyte."
    )
