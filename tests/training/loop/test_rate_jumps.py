"""Changing a run's length or schedule at a resume."""

import pathlib
import re
import shutil

import pytest

from tests.helpers import metrics, saved_arrays

RUN = "--gin_file=configs/toy.gin", "--model_dir=run"
SMALL = {"HIDDEN_SIZE": 8, "LEARNING_RATE": 0.01, "WARMUP_STEPS": 2, "LOG_PERIOD": 1}
JUMP = r"jumps from (\S+) at step \d+ to (\S+) at step"


def rates(folder):
    return [row["learning_rate"] for row in metrics(folder)]


@pytest.mark.slow
def test_a_raised_length_warns_with_both_rates_and_its_advice_works(cli):
    assert "jumps" not in cli(*RUN, **SMALL, LEARNING_RATE_DECAY="cosine", TRAIN_STEPS=20).err
    shutil.copytree("run", "advised")
    err = cli("--model_dir=run", TRAIN_STEPS=40).err
    assert [*map(float, re.search(JUMP, err).groups())] == pytest.approx(rates("run")[19:21], 0.01)
    assert "TRAIN_STEPS went from 20 to 40" in err
    assert "jumps" in pathlib.Path("run/log.txt").read_text()

    peak = re.search(r"set LEARNING_RATE to (\S+)\.", err)[1]
    assert "jumps" not in cli("--model_dir=advised", TRAIN_STEPS=40, LEARNING_RATE=peak).err
    assert rates("advised")[20] == pytest.approx(rates("advised")[19], rel=0.1)


@pytest.mark.slow
def test_a_wsd_run_branches_and_extends_as_if_it_had_been_planned(cli):
    wsd = SMALL | {"LEARNING_RATE_DECAY": "wsd", "CHECKPOINT_PERIOD": 6}
    cli(*RUN, **wsd, TRAIN_STEPS=12, DECAY_STEPS=4)
    for name, steps, decay in (("shorter", 8, 2), ("longer", 16, 4)):
        shutil.copytree("run/checkpoints/6", f"{name}/checkpoints/6")
        shutil.copy("run/config.gin", name)
        assert "jumps" not in cli(f"--model_dir={name}", TRAIN_STEPS=steps, DECAY_STEPS=decay).err
        cli(RUN[0], f"--model_dir=planned_{name}", **wsd, TRAIN_STEPS=steps, DECAY_STEPS=decay)
        branched, planned = saved_arrays(name, steps), saved_arrays(f"planned_{name}", steps)
        assert all((branched[key] == planned[key]).all() for key in planned)
    assert "branch from step 8 or earlier" in cli("--model_dir=run", TRAIN_STEPS=20).err


@pytest.mark.slow
def test_a_further_optimizers_jump_is_named(cli):
    run = "--gin_file=configs/wide_deep.gin", "--model_dir=run"
    cli(*run, MIXTURE_OR_TASK_NAME="synthetic", TRAIN_STEPS=1)
    err = cli(run[1], TRAIN_STEPS=2, WIDE_LEARNING_RATE=7).err
    assert [after for _, after in re.findall(JUMP, err)] == ["7"]
    assert "The learning rate of wide" in err


@pytest.mark.slow
def test_a_run_of_format_1_has_its_rate_in_its_metrics(cli):
    shutil.copytree(pathlib.Path(__file__).parents[2] / "format_1", ".", dirs_exist_ok=True)
    last = metrics("run")[-1]
    err = cli("--model_dir=run", TRAIN_STEPS=last["step"] + 1, LEARNING_RATE=1e-6).err
    assert float(re.search(JUMP, err)[1]) == pytest.approx(last["learning_rate"], rel=0.01)
