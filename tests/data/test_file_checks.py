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
def test_evaluating_on_training_files_gets_a_warning(cli):
    def log(**files):
        return cli(LM, "--mode=inspect_data", **files, **SMALL).err

    assert "1 file(s) that are also trained on: 3.txt" in log(
        TRAIN_FILE="flat", EVAL_FILE="flat/3.txt"
    )
    assert "also trained on" not in log(TRAIN_FILE="flat/[012].txt", EVAL_FILE="flat/3.txt")

    cli(LM, "--mode=prepare", "--output_dir=tokens", TRAIN_FILE="flat", **SMALL)
    err = cli(LM, TRAIN_FILE="tokens", EVAL_FILE="flat", TRAIN_STEPS=1, **SMALL).err
    assert "5 file(s) that are also trained on" in err
    assert metrics("runs/lm", "eval")[0]["task"] == "0.txt,1.txt,2.txt and 2 more"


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
