"""What one release wrote or offered, every later one must still take."""

import dataclasses
import json
import pathlib
import shutil
import subprocess
import sys

import pytest

from meshtrain.models.interface import architecture
from tests.helpers import losses, metrics, slow

TESTS = pathlib.Path(__file__).parent


def test_the_public_surface_is_the_listed_one():
    # In a process of its own, where no other test has registered a task.
    command = [sys.executable, "-m", "tests.surface"]
    found = subprocess.check_output(command, cwd=TESTS.parent, text=True)
    assert found.splitlines() == (TESTS / "public_surface.txt").read_text().splitlines()


def assert_opens_and_goes_on(cli, run, expected):
    (row,) = cli(f"--model_dir={run}", "--mode=eval").rows
    assert row["loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    predicted = cli(f"--model_dir={run}", "--mode=predict", "--input_file=prompts.txt").rows
    assert predicted == expected["predictions"]
    resumed = cli(f"--model_dir={run}", devices=2, TRAIN_STEPS=len(expected["unbroken_losses"]))
    assert "corrected" not in resumed.err
    assert losses(run) == pytest.approx(expected["unbroken_losses"], rel=1e-3)


def copy_of(release):
    shutil.copytree(TESTS / release, ".", dirs_exist_ok=True)
    return json.loads(pathlib.Path("expected.json").read_text())


def test_a_run_of_format_1_opens_and_goes_on_as_if_unbroken(cli):
    assert_opens_and_goes_on(cli, "run", copy_of("format_1"))


@pytest.mark.parametrize("run", ["run", slow("lora")])
def test_a_run_of_format_2_opens_and_goes_on_as_if_unbroken(cli, run):
    assert_opens_and_goes_on(cli, run, copy_of("format_2")[run])


@pytest.mark.parametrize("run", ["run", slow("qlora"), slow("dpo")])
def test_a_run_of_format_3_opens_and_goes_on_as_if_unbroken(cli, run):
    assert_opens_and_goes_on(cli, run, copy_of("format_3")[run])


@pytest.mark.slow
def test_a_run_of_format_1_is_told_once_that_its_batches_are_corrected(cli):
    copy_of("format_1")
    first, second = (cli("--model_dir=pairs_run", TRAIN_STEPS=steps).err for steps in (3, 4))
    assert "corrected: inputs and targets are tokenised as one text." in first
    assert "corrected" not in second


def test_a_field_added_to_a_model_is_a_change_only_once_it_is_set():
    before = dataclasses.make_dataclass("Net", [("width", int, 8)])
    after = dataclasses.make_dataclass("Net", [("width", int, 8), ("gated", bool, False)])
    saved = architecture(before())
    assert architecture(after(), saved) == saved
    assert architecture(after(gated=True), saved) == saved | {"model.gated": "True"}
    assert architecture(after(width=4), saved) == saved | {"model.width": "4"}


@pytest.mark.parametrize(
    ("release", "run"),
    [
        ("format_2", "chat_run"),
        *(slow(f"format_{n}", f"{x}_run") for n in (1, 2) for x in ("task", "arrays", "synthetic")),
        slow("format_2", "frozen_run"),
    ],
)
def test_a_run_of_other_data_goes_on_with_the_batches_that_it_would_have_had(cli, release, run):
    copy_of(release)
    if sys.modules.pop("stored_task", None):  # The other release's, which has read other lines.
        sys.modules["seqio"].TaskRegistry.remove("stored_lines")
    expected = json.loads(pathlib.Path("expected_of_other_data.json").read_text())[run]
    (row,) = cli(f"--model_dir={run}", "--mode=eval").rows
    assert row["loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    assert "at step 3 already" in cli(f"--model_dir={run}").err
    for steps in 8, 14:  # The second resume is from a checkpoint of today's format.
        assert "corrected" not in cli(f"--model_dir={run}", TRAIN_STEPS=steps).err
    assert losses(run) == pytest.approx(expected["unbroken_losses"], rel=1e-3)


def test_a_run_of_format_2_keeps_its_place_and_is_told_once_of_corrected_conversations(cli):
    copy_of("format_2")
    first, second = (cli("--model_dir=weighted_chat_run", TRAIN_STEPS=x).err for x in (4, 5))
    assert "corrected: every part of a conversation is used" in first
    assert "corrected" not in second
    epochs = [row["epoch"] for row in metrics("weighted_chat_run")]
    assert epochs == pytest.approx([epochs[0] * step for step in range(1, 6)])


def test_a_change_to_the_files_of_format_2_is_no_correction(cli):
    copy_of("format_2")
    chats = pathlib.Path("chats.jsonl")
    chats.write_text(chats.read_text().replace("cat", "dog"))
    assert "the data has changed" in cli("--model_dir=chat_run", status=2, TRAIN_STEPS=4).err


def test_a_damaged_prepared_folder_of_format_2_is_refused(cli):
    copy_of("format_2")
    tokens = pathlib.Path("tokens/parts/00000-00000.text")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert "does not match its checksum" in cli("--model_dir=run", status=2, TRAIN_STEPS=7).err


def test_a_correction_does_not_excuse_other_rows(cli):
    copy_of("format_2")
    chats = pathlib.Path("weighted_chats.jsonl")
    chats.write_text(chats.read_text().partition("\n")[2])
    error = cli("--model_dir=weighted_chat_run", status=2, TRAIN_STEPS=4).err
    assert "the data has changed" in error
