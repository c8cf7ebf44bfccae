"""A name that exists is taken as it is, in every setting that names an input."""

import glob
import os
import pathlib
import shutil
import tempfile

import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from etils import epath

from meshtrain import UserError
from meshtrain.cli.flags import parse_flags
from meshtrain.cli.settings import gin_reader
from meshtrain.cli.settings.config import load_config
from meshtrain.data.files.folders import find_files
from meshtrain.data.seqio.tasks import examples_of, find_task
from meshtrain.data.text.vocabulary import train_sentencepiece
from tests.helpers import TINY, make_experiment, sentences, write_lines

# As a pattern, each of the first three would match the folder `a1`.
NAMES = ["a[1]", "a*", "a?", "a**", "[a]", "{a,b}", "a,b", "a, b", "%a", "@a", "a#b", "a b", "é語"]
EVERY_CHARACTER = "x[1]*?{a,b}, %s%20#é語"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_files(*names):
    for name in names:
        pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(name).touch()


def train_files(value):
    """What the setting names, which must be the same when the saved config is read."""
    flags = "--gin_file=configs/lm.gin", f"--gin.TRAIN_FILE={value}"
    experiment, text, _ = load_config(parse_flags(flags))
    saved, _, _ = load_config(parse_flags([f"--gin_file={write_lines('saved.gin', [text])}"]))
    assert saved.data.train_file == experiment.data.train_file
    return [os.path.relpath(path) for path in find_files(saved.data.train_file, "TRAIN_FILE")]


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_that_exists_is_no_pattern_and_no_list(name):
    files = [f"{name}/{name}.txt", f"{name}/z.txt"]
    make_files(*files, f"{name}/.hidden.txt", "a1/a1.txt", "a1/z.txt")
    assert train_files(files[0]) == files[:1]
    assert train_files(",".join(files)) == files
    assert train_files(f"{name}/[!q]*.txt") == sorted(files)
    os.chdir(name)
    assert train_files("[!q]*.txt") == sorted([f"{name}.txt", "z.txt"])
    with pytest.raises(UserError, match="no such file"):
        train_files("a1.tx[t]")


def test_globs_and_lists():
    make_files("a1/x.txt", "a2/x.txt", "a2/y.txt", "a3/x.txt/folder", "b[1]", "b[2]", "x")
    assert train_files("a[123]/x.txt") == ["a1/x.txt", "a2/x.txt"]
    assert train_files("[a2/*, a1/x.txt]") == ["a2/x.txt", "a2/y.txt", "a1/x.txt"]
    assert train_files("b[2],b[1]") == ["b[2]", "b[1]"]
    make_files("a2/deep/er/y.txt", "a2/.hidden/y.txt")
    assert train_files("**/y.txt") == ["a2/deep/er/y.txt", "a2/y.txt"]


def test_a_glob_finds_in_a_bucket_what_it_finds_on_a_disk(any_bucket):
    bucket = any_bucket
    names = ["x.txt", "a/x.txt", "a/b/x.txt", "a/b/y.csv", "a/.c/x.txt", "a/.x.txt"]
    make_files(*names)
    for name in names:
        epath.Path(bucket, name).write_text("Text.")
    for pattern in "*.txt", "*/*.txt", "**/*.txt", "a/**/x.txt", "a/b/[xy].*":
        found = [
            str(x.relative_to(bucket)) for x in find_files(f"{bucket}/{pattern}", "TRAIN_FILE")
        ]
        assert found == sorted(glob.glob(pattern, recursive=True))


@pytest.mark.parametrize("name", ["a[1]", "a*", "a,b", "a #é%20"])
def test_a_folder_in_a_bucket_is_no_pattern_and_no_list(bucket, name):
    files = [f"{bucket}/{name}/{name}.txt", f"{bucket}/{name}/z.txt"]
    for file in (*files, f"{bucket}/a1/a1.txt"):
        epath.Path(file).write_text("Text.")
    for given in (f"{bucket}/{name}/*.txt", ",".join(files)):
        data = make_experiment("configs/lm.gin", MIXTURE_OR_TASK_NAME=None, TRAIN_FILE=given).data
        assert list(map(str, find_files(data.train_file, "TRAIN_FILE"))) == files


@pytest.mark.parametrize("name", ["a[1]", EVERY_CHARACTER])
def test_gin_files_are_found_in_such_a_folder(name, monkeypatch):
    ours = shutil.copytree(gin_reader.shipped_folder(), f"{name}/shipped")
    monkeypatch.setattr(gin_reader, "shipped_folder", lambda: pathlib.Path(ours).resolve())
    write_lines(f"{name}/{name}.gin", ["include 'configs/lm.gin'", "D_FF = 24"])
    for flags in (
        [f"--gin_file={name}/{name}.gin"],
        [f"--gin_file={name}.gin", f"--gin_search_paths=elsewhere,{name}"],
    ):
        assert load_config(parse_flags(flags))[0].model.transformer.d_ff == 24
    with pytest.raises(UserError, match=r"Did you mean configs/bert\.gin"):
        make_experiment("configs/brt.gin")


def test_a_cache_folder_that_seqio_would_glob_is_refused(cli):
    os.mkdir("a[1]")
    data = {"MIXTURE_OR_TASK_NAME": "python_reference", "SEQIO_CACHE_DIRS": "a[1]"}
    err = cli("--gin_file=configs/lm.gin", **data, status=2).err
    assert f"SEQIO_CACHE_DIRS: seqio would read the [, * or ? in {os.path.abspath('a[1]')} " in err


def test_a_prepared_tfds_set_is_read_from_such_a_folder(offline):
    dataset = tf.data.Dataset.from_tensors({"text": "Hello."})
    features = tfds.features.FeaturesDict({"text": tf.string})
    tfds.dataset_builders.store_as_tfds_dataset(
        "c4",
        "3.1.0",
        features,
        {"validation": dataset},
        config="en",
        data_dir=os.path.abspath("plain"),
    )
    os.rename("plain", EVERY_CHARACTER)
    task = find_task("c4_en", ["meshtrain_tasks"], os.path.abspath(EVERY_CHARACTER))
    assert list(examples_of(task, "validation", {}, seed=0)) == [{"text": "Hello."}]


@pytest.mark.slow
def test_a_run_with_every_input_in_such_a_folder(cli, tmp_path, monkeypatch):
    folder = tmp_path / EVERY_CHARACTER
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    text = write_lines(f"{EVERY_CHARACTER}.txt", sentences(50))
    (model,) = train_sentencepiece(sentences(50), 60).files().values()
    pathlib.Path(f"{EVERY_CHARACTER}.model").write_bytes(model)
    run = f"--model_dir={tmp_path / 'run'}"
    data = {"TRAIN_FILE": text, "EVAL_FILE": text, "VOCABULARY": f"{EVERY_CHARACTER}.model"}
    cli("--gin_file=configs/lm.gin", run, **TINY, **data, TRAIN_STEPS=1)
    assert "Resuming from step 1" in cli(run, TRAIN_STEPS=2).err
    assert len(cli(run, "--mode=predict", f"--input_file={folder}/*.txt").rows) == 50

    toy = "--gin_file=configs/toy.gin", f"--model_dir={tmp_path / 'placed'}"
    cli(*toy, "--mode=place", devices=2, PLACEMENT_SECONDS=0.1)
    shutil.move(tmp_path / "placed" / "placement.json", f"{EVERY_CHARACTER}.json")
    cli(*toy, devices=2, PLACEMENT=f"{EVERY_CHARACTER}.json", TRAIN_STEPS=1)
