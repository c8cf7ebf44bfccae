import gzip
import struct

import numpy as np
import pytest
from etils import epath
from numpy.testing import assert_array_equal

import meshtrain as mt
from meshtrain.data import ArrayFiles, CriteoFiles
from meshtrain.data.rows.packing import make_rows
from tests.helpers import write_lines

IMAGES, LABELS = np.arange(24, dtype=np.uint8).reshape(4, 2, 3), np.uint8([3, 1, 0, 2])
FEATURES = {"image": mt.Feature("rows:2,cols:3,colors:1"), "label": mt.Feature((), "int32", 4)}
CLICK = "\t".join(["1", "0", "", "70", *["5"] * 10, *["ab12"] * 25, ""])


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def read(files, path):
    return list(files.examples(epath.Path(path), False, False))


def test_idx_and_npz_give_the_same_rows(tmp_path):
    (tmp_path / "t-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    (tmp_path / "t-labels-idx1-ubyte").write_bytes(idx(LABELS))
    np.savez(tmp_path / "bytes.npz", image=IMAGES, label=LABELS, classes=["a", "b"])
    np.savez(
        tmp_path / "floats.npz", image=np.asfortranarray(IMAGES / 255), label=LABELS[:, None] * 1.0
    )
    for name in ("t-images-idx3-ubyte.gz", "bytes.npz", "floats.npz"):
        rows = make_rows(read(ArrayFiles(), tmp_path / name), FEATURES, None)
        assert_array_equal(rows["image"], np.float32(IMAGES[..., None] / 255))
        assert_array_equal(rows["label"], LABELS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a-images", idx(IMAGES)[:-1], r"should hold 24 bytes for \(4, 2, 3\), and has 23"),
        ("a-images", idx(IMAGES), "has no labels beside it"),
        ("a-labels", idx(LABELS), "holds labels"),
        ("a.png", b"\x89PNG", "neither an IDX file"),
        ("a.npz", b"text", "as an npz"),
        ("a.npz", {"image": IMAGES, "label": LABELS[:3]}, "'image': 4, 'label': 3"),
        ("a.npz", {"image": IMAGES, "label": LABELS / 2}, "whole numbers, but the data has 1.5"),
        ("a.npz", {"images": IMAGES, "label": LABELS}, "Did you mean images"),
        ("a.npz", {"image": np.array([{}], object)}, "as an npz of numbers"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, content, message):
    if isinstance(content, dict):
        np.savez(tmp_path / name, **content)
    else:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(mt.UserError, match=message):
        make_rows(read(ArrayFiles(), tmp_path / name), FEATURES, None)


def test_criteo_hashes_each_field_apart_and_counts_by_magnitude(tmp_path):
    lines = [
        CLICK,
        "",
        "1.0" + CLICK[1:].replace("70", "120") + "\t",
        CLICK.replace("70", "130"),
    ]
    first, near, far = read(CriteoFiles(10**6), write_lines(tmp_path / "clicks.txt", lines))
    assert first["label"] == 1
    assert np.flatnonzero(first["weights"] == 0).tolist() == [1, 38]
    assert len(set(first["ids"])) == 39
    assert_array_equal(first["ids"], near["ids"])
    assert np.flatnonzero(first["ids"] != far["ids"]).tolist() == [2]


HEADER = "\t".join(["Label", *(f"I{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))])


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", [HEADER, CLICK]),
        ("a.tsv", ["Clicks of day 0", "", f"id\t{HEADER}", f"7\t{CLICK}"]),
        ("a.tsv", ['"' + line.replace("\t", '"\t"') + '"' for line in (HEADER, CLICK)]),
        ("a.csv", [line.replace("\t", ";") for line in (HEADER, CLICK)]),
        ("a.csv", [CLICK.replace("\t", ",") + ",,"]),
    ],
)
def test_clicks_as_people_save_them(tmp_path, name, lines):
    (clean,) = read(CriteoFiles(10**6), write_lines(tmp_path / "clean.tsv", [CLICK]))
    np.testing.assert_equal(read(CriteoFiles(10**6), write_lines(tmp_path / name, lines)), [clean])


@pytest.mark.parametrize("lines", [[CLICK], [CLICK[2:]], [HEADER[6:], CLICK[2:]]])
def test_clicks_to_predict_need_no_label(tmp_path, lines):
    path = epath.Path(write_lines(tmp_path / "a.tsv", lines))
    (prompt,) = CriteoFiles(100).prompts(path, with_targets=False)
    assert prompt.shown == {"inputs": CLICK[2:]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (CLICK[2:], "39 field"),
        ("2" + CLICK[1:], "label is 0 or 1"),
        (CLICK.replace("70", "x"), "'x'"),
        (CLICK.replace("70", "1.382"), "'1.382' stands where a whole count"),
    ],
)
def test_a_bad_click_is_refused_with_its_line(tmp_path, line, message):
    with pytest.raises(mt.UserError, match=f"clicks.tsv:2: .*{message}"):
        read(CriteoFiles(100), write_lines(tmp_path / "clicks.tsv", [CLICK, line]))
