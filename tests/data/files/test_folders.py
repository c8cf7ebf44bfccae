"""Folders of shards, as the hub and others lay them out."""

import pytest
from etils import epath

from meshtrain import UserError
from meshtrain.data.files.folders import find_files
from meshtrain.data.files.splits import check_splits

PAPERWORK = ["README.md", ".gitattributes", "dataset_infos.json", ".git/lfs/a.parquet", "LICENSE"]


def found(folder, names, setting="TRAIN_FILE", pattern=""):
    """What a setting finds among empty files of these names."""
    folder = epath.Path(folder)
    for name in names:
        if not str(folder).startswith("gs://"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("")
    files = find_files(str(folder / pattern), setting, tell=True)
    if setting != "--input_file":
        check_splits(folder / pattern, files, setting)
    return [str(path.relative_to(folder)) for path in files]


@pytest.mark.parametrize(
    ("train", "held_out", "others"),
    [
        (
            ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
            ["data/validation-00000-of-00001.parquet"],
            ["data/test-00000-of-00001.parquet", "load.py", "plot.png", "data/._train-0.parquet"],
        ),
        (
            ["train/data-00000-of-00001.arrow"],
            ["test/data-00000-of-00001.arrow"],
            ["dataset_dict.json", "train/state.json", "train/cache-0123456789abcdef.arrow"],
        ),
        (["en/c4-train.00000-of-01024.json.gz"], ["en/c4-validation.00000-of-00008.json.gz"], []),
        (["train/00.jsonl.zst", "train/01.jsonl"], ["val.jsonl.zst"], ["test.jsonl.zst"]),
        (["wiki.train.raw"], ["wiki.valid.raw"], ["wiki.test.raw"]),
    ],
)
def test_each_setting_takes_its_split(tmp_path, caplog, train, held_out, others):
    assert found(tmp_path, [*train, *held_out, *others, *PAPERWORK]) == train
    assert held_out[0] in caplog.text.partition("Left out")[2]
    assert found(tmp_path, [], "EVAL_FILE") == held_out
    with pytest.raises(UserError, match="several splits"):
        found(tmp_path, [], "--input_file")


def test_a_folder_in_a_bucket(bucket):
    train = ["a[1]/train-0.jsonl", "b/c/train-1.jsonl"]
    assert found(bucket, [*train, "b/test.jsonl", *PAPERWORK]) == train


def test_a_folder_with_no_splits_is_read_whole_through_links(tmp_path):
    shards = ["2024/latest.parquet", "part-00000.snappy.parquet"]
    assert found(tmp_path / "train", [*shards, "_SUCCESS", *PAPERWORK], "EVAL_FILE") == shards
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a").symlink_to(tmp_path / "train" / "2024")
    assert found(tmp_path / "links", []) == ["a/latest.parquet"]


CHAT_SHARDS = [f"{x}_{y}-00000-of-00001.jsonl" for x in ("test", "train") for y in ("gen", "sft")]
BOOKS = ["a.txt", "b.txt", "the_last_test.txt"]


@pytest.mark.parametrize(
    ("names", "setting", "pattern", "message"),
    [
        (CHAT_SHARDS, "TRAIN_FILE", "*_sft-*", "test_sft-00000-of-00001.jsonl, of the test split"),
        (CHAT_SHARDS, "EVAL_FILE", "*_sft-*", "of the train split"),
        (CHAT_SHARDS, "TRAIN_FILE", "", r"train_gen, train_sft\. .*/train_sft-\*\.jsonl"),
        (CHAT_SHARDS, "TRAIN_FILE", "train*", "several splits: train_gen, train_sft"),
        (CHAT_SHARDS, "EVAL_FILE", "", "several splits: test_gen, test_sft"),
        (["train/0.csv", "val/0.csv"], "TRAIN_FILE", "*/0.csv", "of the validation split"),
        ([*BOOKS, "c.txt", "test.txt"], "TRAIN_FILE", "*.txt", "takes test.txt, of the test"),
        ([*BOOKS, "c.txt", "dev/a.txt"], "TRAIN_FILE", "", "takes dev/a.txt, of the validation"),
    ],
)
def test_a_split_that_is_not_named_is_refused(tmp_path, names, setting, pattern, message):
    with pytest.raises(UserError, match=message):
        found(tmp_path, names, setting, pattern)


@pytest.mark.parametrize(
    ("names", "pattern", "taken"),
    [
        (CHAT_SHARDS, "test_sft-*", CHAT_SHARDS[1:2]),
        (CHAT_SHARDS, CHAT_SHARDS[0], CHAT_SHARDS[:1]),
        (BOOKS, "", BOOKS),
        (BOOKS, "*.txt", BOOKS),
        (["train_books.txt", "train_web.txt"], "train_*", ["train_books.txt", "train_web.txt"]),
    ],
)
def test_a_named_split_and_documents_are_read(tmp_path, names, pattern, taken):
    assert found(tmp_path, names, pattern=pattern) == taken


def test_a_file_that_is_named_twice_is_read_once(tmp_path):
    found(tmp_path, ["a.txt", "b.txt"])
    (tmp_path / "link").symlink_to(tmp_path / "b.txt")
    names = [str(tmp_path / name) for name in ("b.txt", "*.txt", "link")]
    assert [path.name for path in find_files(names, "TRAIN_FILE")] == ["b.txt", "a.txt"]


def test_a_glob_reads_no_readme_and_no_script_in_silence(tmp_path, caplog):
    with pytest.raises(UserError, match=r"matches only README\.md, since a \* does not look"):
        found(tmp_path, ["README.md", "data/a.jsonl"], pattern="*")
    assert found(tmp_path, [], pattern="README.md") == ["README.md"]
    assert found(tmp_path, ["a.txt"], pattern="*") == ["README.md", "a.txt"]
    assert found(tmp_path, ["data/load.py"], pattern="data/*") == ["data/a.jsonl", "data/load.py"]
    assert caplog.messages == [
        f"TRAIN_FILE reads {name} as data." for name in ("README.md", "load.py")
    ]


@pytest.mark.parametrize(
    ("names", "setting", "message"),
    [
        ([], "TRAIN_FILE", "no files of data"),
        (["c4-train.0-of-2.json"], "EVAL_FILE", r"no validation .*/c4-train\.\*\.json$"),
        (["test.jsonl", "dev.jsonl"], "TRAIN_FILE", "no train split"),
        (["a.jsonl", "b.jsonl", "test.jsonl"], "TRAIN_FILE", "whose split is not clear"),
        (["training/train.csv", "training/test.csv"], "TRAIN_FILE", "whose split is not clear"),
        (["a.parquet", "a.jsonl"], "TRAIN_FILE", "several formats: a.jsonl, a.parquet"),
        (["book.txt", "index.csv"], "TRAIN_FILE", "several formats"),
        (["a.jsonl", "a.jsonl.gz"], "TRAIN_FILE", "both packed and unpacked"),
    ],
)
def test_a_folder_that_leaves_a_doubt_is_refused(tmp_path, names, setting, message):
    with pytest.raises(UserError, match=f"{setting} names the folder .*{message}"):
        found(tmp_path, [*names, *PAPERWORK], setting)


@pytest.mark.parametrize(
    ("names", "setting", "pattern"),
    [
        (["training_data/train.csv", "training_data/test.csv"], "TRAIN_FILE", "*/*.csv"),
        (["sft_training_test.csv", "sft_training.csv"], "TRAIN_FILE", "*"),
        (["eval_train.csv", "eval_dev.csv"], "EVAL_FILE", "eval_*"),
        (["trainset.csv", "testset.csv"], "TRAIN_FILE", ""),
        (["myTrainData.csv", "myTestData.csv"], "TRAIN_FILE", "*"),
        (["a.csv", "b.csv", "b_test.csv"], "TRAIN_FILE", "*"),
        (["train_sft.jsonl", "train_gen.jsonl"], "TRAIN_FILE", "*"),
    ],
)
def test_a_split_is_known_however_it_is_spelled(tmp_path, names, setting, pattern):
    with pytest.raises(UserError, match=" split"):
        found(tmp_path, names, setting, pattern)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [(["train_aa.txt", "train_ab.txt"], ""), (["a.csv", "b.csv", "dev_tools.csv"], "*")],
)
def test_a_name_that_only_looks_like_a_split_is_read(tmp_path, names, pattern):
    assert found(tmp_path, names, pattern=pattern) == names
