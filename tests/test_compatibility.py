"""What one release wrote or offered, every later one must still take."""

import dataclasses
import json
import pathlib
import shutil
import subprocess
import sys

import pytest

from meshtrain.models.interface import architecture
from tests.helpers import losses

TESTS = pathlib.Path(__file__).parent


def test_the_public_surface_is_the_listed_one():
    # In a process of its own, where no other test has registered a task.
    command = [sys.executable, "-m", "tests.surface"]
    found = subprocess.check_output(command, cwd=TESTS.parent, text=True)
    assert found.splitlines() == (TESTS / "public_surface.txt").read_text().splitlines()


def test_a_run_of_format_1_opens_and_goes_on_as_if_unbroken(cli):
    shutil.copytree(TESTS / "format_1", ".", dirs_exist_ok=True)
    expected = json.loads(pathlib.Path("expected.json").read_text())
    (row,) = cli("--model_dir=run", "--mode=eval").rows
    assert row["loss"] == pytest.approx(expected["eval_loss"], rel=1e-4)
    predicted = cli("--model_dir=run", "--mode=predict", "--input_file=prompts.txt").rows
    assert predicted == expected["predictions"]
    cli("--model_dir=run", devices=2, TRAIN_STEPS=len(expected["unbroken_losses"]))
    assert losses("run") == pytest.approx(expected["unbroken_losses"], rel=1e-3)


def test_a_field_added_to_a_model_is_a_change_only_once_it_is_set():
    before = dataclasses.make_dataclass("Net", [("width", int, 8)])
    after = dataclasses.make_dataclass("Net", [("width", int, 8), ("gated", bool, False)])
    saved = architecture(before())
    assert architecture(after(), saved) == saved
    assert architecture(after(gated=True), saved) == saved | {"model.gated": "True"}
    assert architecture(after(width=4), saved) == saved | {"model.width": "4"}
