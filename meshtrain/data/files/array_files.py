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

from meshtrain.data.files.formats import Example, FileFormat, Prompt
from meshtrain.data.files.lines import file_type, open_bytes
from meshtrain.language.errors import UserError

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


@gin.register
@dataclasses.dataclass(frozen=True)
class ArrayFiles(FileFormat):
    """An npz has an array for each feature. An IDX file of images has its labels beside it."""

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
    with open_bytes(path) as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file))
        except (ValueError, zipfile.BadZipFile) as error:
            raise UserError(f"cannot read {path} as an npz of numbers: {error}") from error
    # Names of classes and other notes are not features.
    return {name: x for name, x in arrays.items() if x.ndim and x.dtype.kind in "biuf"}


def _read_idx(path: epath.Path) -> np.ndarray:
    with open_bytes(path) as file:
        content = io.BytesIO(file.read())
    try:
        zero, code, rank = struct.unpack(">HBB", content.read(4))
        sizes, dtype = struct.unpack(f">{rank}I", content.read(4 * rank)), _IDX_TYPES[code + zero]
    except (struct.error, KeyError) as error:
        raise UserError(f"{path} is neither an IDX file nor named *.npz") from error
    body, wanted = content.read(), math.prod(sizes) * np.dtype(dtype).itemsize
    if len(body) != wanted or not sizes:
        raise UserError(f"{path} should hold {wanted:,} bytes for {sizes}, and has {len(body):,}")
    array = np.frombuffer(body, dtype).reshape(sizes)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _labels_beside(path: epath.Path, images: np.ndarray) -> epath.Path:
    if images.ndim == 1:
        raise UserError(f"{path} holds labels; name only the images, and these are found beside")
    name = re.sub(r"idx\d", "idx1", path.name.replace("images", "labels")).removesuffix(".gz")
    for candidate in (path.parent / name, path.parent / f"{name}.gz"):
        if "images" in path.name and candidate.exists():
            return candidate
    raise UserError(
        f"{path} has no labels beside it. Name the two as in train-images-idx3-ubyte and "
        "train-labels-idx1-ubyte."
    )
