"""A path that is written to is never a pattern, and never replaces what a run reads."""

import os
import pathlib

import numpy as np
import pytest

from tests.helpers import assert_same_run, slow, snapshot

TOY = "--gin_file=configs/toy.gin"


@pytest.mark.parametrize(
    "name", [slow("run[1]"), slow("run*"), slow("ru?1"), "a[b]/{c,d} %20#é/run"]
)
def test_a_run_folder_of_any_name_works_and_spares_its_siblings(cli, name):
    cli(TOY, "--model_dir=run1", TRAIN_STEPS=4, LOG_PERIOD=2)
    sibling = snapshot("run1")
    cli(TOY, f"--model_dir={name}", "--start_over", TRAIN_STEPS=2, LOG_PERIOD=2)
    cli(f"--model_dir={name}", TRAIN_STEPS=4)
    assert snapshot("run1") == sibling

    np.savez("x.npz", x=np.ones((2, 16), "float32"))
    predict = ["--mode=predict", "--input_file=x.npz"]
    cli(TOY, *predict, f"--output_file={name}/out[1].jsonl", INITIAL_CHECKPOINT_PATH=name)
    assert pathlib.Path(name, "out[1].jsonl").read_text() == cli("--model_dir=run1", *predict).out
    os.rename(name, "plain")
    assert_same_run("plain", "run1", 4)


def test_an_output_file_replaces_no_input(cli):
    cli(TOY, TRAIN_STEPS=1)
    np.savez("x.npz", x=np.ones((2, 16), "float32"))
    os.symlink("x.npz", "link")
    before = snapshot(".")
    for output in ("x.npz", "./runs/../x.npz", "link", "runs/toy/metrics.jsonl"):
        flags = ["--mode=predict", "--input_file=*.npz", f"--output_file={output}"]
        assert "would replace a file of" in cli("--model_dir=runs/toy", *flags, status=2).err
    assert snapshot(".") == before


def test_a_bucket_that_orbax_cannot_write_is_refused(cli):
    assert "Mount any other" in cli(TOY, "--model_dir=az://bucket/run", status=2).err
