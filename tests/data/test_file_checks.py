import pathlib

import pytest

from tests.helpers import TINY, metrics, sentences, write_lines

LM = "--gin_file=configs/lm.gin"
SMALL = TINY | {"VOCAB_SIZE": 64, "TASK_FEATURE_LENGTHS": {"targets": 16}}


@pytest.fixture
def flat_folder(cli):
    pathlib.Path("flat").mkdir()
    for seed in range(5):
        write_lines(f"flat/{seed}.txt", sentences(20, seed))


@pytest.mark.usefixtures("flat_folder")
@pytest.mark.parametrize(
    "mode", [["--mode=train"], ["--mode=inspect_data"], ["--mode=prepare", "--output_dir=tokens"]]
)
def test_a_setting_that_no_file_can_use_is_refused(cli, mode):
    err = cli(LM, *mode, status=2, TRAIN_FILE="flat", TEXT_COLUMN="body", **SMALL).err
    assert "TEXT_COLUMN = 'body' has no effect" in err


@pytest.mark.usefixtures("flat_folder")
def test_evaluating_on_training_files_is_refused_unless_they_are_named(cli):
    def log(train, evaluate, status):
        files = {"TRAIN_FILE": train, "EVAL_FILE": evaluate}
        return cli(LM, "--mode=inspect_data", status=status, **files, **SMALL).err

    assert "1 file(s) that are also trained on: 3.txt" in log("flat", "flat/3.txt", status=2)
    assert "5 file(s) that are also trained on" in log("flat", "flat", status=2)
    assert "not for held-out data" in log("flat/2.txt,flat/3.txt", "flat/3.txt", status=0)
    assert "also trained on" not in log("flat/[012].txt", "flat/3.txt", status=0)

    cli(LM, "--mode=prepare", "--output_dir=tokens", TRAIN_FILE="flat/[34].txt", **SMALL)
    assert "2 file(s) that are also trained on" in log("tokens", "flat", status=2)
    pathlib.Path("flat/4.txt").unlink()
    pathlib.Path("flat/3.txt").rename("flat/5.txt")
    cli(LM, TRAIN_FILE="tokens", EVAL_FILE="flat", TRAIN_STEPS=1, **SMALL)
    assert metrics("runs/lm", "eval")[0]["task"] == "0.txt,1.txt,2.txt and 1 more"
    assert "EVAL_FILE: reading 4 file(s)" in pathlib.Path("runs/lm/log.txt").read_text()


@pytest.mark.usefixtures("flat_folder")
def test_a_link_that_leads_nowhere_is_named(cli):
    pathlib.Path("flat/broken.txt").symlink_to("nowhere")
    err = cli(LM, "--mode=prepare", "--output_dir=tokens", status=2, TRAIN_FILE="flat", **SMALL).err
    assert "cannot read" in err
    assert "flat/broken.txt" in err


@pytest.mark.usefixtures("flat_folder")
def test_folders_mix_if_the_second_is_prepared_with_the_tokenizer_of_the_first(cli):
    def prepare(folder, files, **settings):
        cli(LM, "--mode=prepare", f"--output_dir={folder}", TRAIN_FILE=files, **settings, **SMALL)

    prepare("first", "flat/[01].txt")
    prepare("apart", "flat/[23].txt")
    prepare("alike", "flat/[23].txt", VOCABULARY="first/vocabulary")
    inspect = LM, "--mode=inspect_data"
    err = cli(*inspect, status=2, TRAIN_FILE={"first": 3, "apart": 1}, **SMALL).err
    assert "VOCABULARY=FIRST/vocabulary" in err
    assert "example 1" in cli(*inspect, TRAIN_FILE={"first": 3, "alike": 1}, **SMALL).out
