"""Writes each tutorial's files and runs its commands, in order."""

import pathlib
import re
import shlex
import subprocess
import sys

import pytest

from tests.helpers import losses

TUTORIALS = pathlib.Path(__file__).parents[1] / "docs" / "tutorials"
BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?```(\w*)\n(.*?)```", re.DOTALL)


def follow(cli, page, **shorter):
    """Returns what the meshtrain commands printed. `shorter` replaces the training's length."""
    printed = ""
    for name, language, text in BLOCK.findall((TUTORIALS / page).read_text()):
        if name:
            for macro, value in shorter.items():
                text = re.sub(f"{macro} = .*", f"{macro} = {value}", text)
            pathlib.Path(name).write_text(text)
        for line in text.replace("\\\n", " ").splitlines() if language == "sh" else ():
            program, *words = shlex.split(line)
            if program == "meshtrain":
                printed += cli(*words, devices=2 if "--cpu_devices=2" in words else 1).out
            else:
                subprocess.run(line.replace("python", sys.executable, 1), shell=True, check=True)
    return printed


@pytest.mark.slow
@pytest.mark.optimized
def test_pretraining(cli):
    assert '"prediction"' in follow(cli, "pretrain.md", TRAIN_TOKENS=200_000)
    assert losses("runs/code", "eval")[-1] < 5
    assert pathlib.Path("exported/config.json").exists()


@pytest.mark.pretrained
def test_a_chat_model_with_lora(cli):
    assert "⟦Noted: " in follow(cli, "chat.md", TRAIN_STEPS=2)
    assert pathlib.Path("exported/adapter/adapter_config.json").exists()


@pytest.mark.slow
def test_a_model_of_ones_own(cli):
    printed = follow(cli, "own_model.md")
    in_order, shuffled = map(float, re.findall(r'"score": ([-\d.]+)', printed))
    assert in_order > shuffled
    assert re.search(r'"prediction": " \w+"', printed)


@pytest.mark.slow
@pytest.mark.optimized
def test_post_training(cli):
    follow(cli, "post_training.md")
    logs = "".join(pathlib.Path(f"runs/{stage}/log.txt").read_text() for stage in ("sft", "grpo"))
    supervised, rewarded = map(float, re.findall(r"exact_match ([\d.]+)", logs))
    assert rewarded > supervised + 0.05


@pytest.mark.slow
def test_a_plan(cli, monkeypatch, emulator):
    monkeypatch.setattr("meshtrain.modes.plan.target_devices", lambda hardware: None)
    assert "meshtrain-launch" in follow(cli, "pod.md")
