"""Whatever stops a run, what it learned is saved, and what it advises is safe."""

import os
import pathlib
import signal
import sys

import jax
import pytest

from meshtrain.data.rows.stream import Mixture
from meshtrain.language import UserError
from meshtrain.training.inference.evaluation import SetEvaluator
from meshtrain.training.loop.monitor import Outcomes
from meshtrain.training.storage.journal import Journal
from tests.helpers import TINY, assert_same_run, saved_steps, sentences, write_lines

TOY = "--gin_file=configs/toy.gin"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_never_advises_starting_over(cli, monkeypatch, number):
    def add(self, step, metrics, real=Outcomes.add):
        os.kill(os.getpid(), number)
        real(self, step, metrics)

    monkeypatch.setattr(Outcomes, "add", add)
    last_line = cli(TOY, "--start_over", status=128 + number).err.splitlines()[-1]
    assert f"saved step 1 on {number.name}; this command without --start_over goes on" in last_line
    assert "the same command goes on" in cli(TOY, status=128 + number).err
    assert saved_steps("runs/toy") == [2]


@pytest.mark.slow
def test_data_that_fails_in_mid_run_is_saved_and_resumes_exactly(cli, monkeypatch):
    settings = TINY | {
        "TRAIN_FILE": write_lines("train.txt", sentences(24)),
        "NUM_LAYERS": 1,
        "VOCAB_SIZE": 64,
        "TASK_FEATURE_LENGTHS": {"targets": 16},
        "DATA_SHARDS": 2,
        "TRAIN_STEPS": 24,
        "CHECKPOINT_PERIOD": 7,
        "LOG_PERIOD": 1,
    }
    lm = "--gin_file=configs/lm.gin"
    cli(lm, "--model_dir=unbroken", **settings)
    for last_good_read in (5, 12):  # Before the first checkpoint, and after one.
        reads = iter(range(last_good_read))

        def read(self, numbers, reads=reads, real=Mixture.read):
            rows = real(self, numbers)
            if next(reads, None) is None:
                raise UserError("the disk is gone")
            return rows

        with monkeypatch.context() as patch:
            patch.setattr(Mixture, "read", read)
            error = cli(lm, **settings, status=2).err
        assert "the disk is gone" in error
        assert f"Step {saved_steps('runs/lm')[-1]} is saved" in error
    cli(lm, **settings)
    assert_same_run("runs/lm", "unbroken", 24)


@pytest.mark.parametrize(
    ("victim", "error", "status"),
    [
        ((SetEvaluator, "__call__"), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room"), 2),
        ((Journal, "append"), OSError("no room"), 1),
    ],
    ids=["evaluation", "metrics"],
)
def test_a_failure_beside_the_step_saves(cli, monkeypatch, victim, error, status):
    def fail(*_):
        raise error

    monkeypatch.setattr(*victim, fail)
    assert "no room" in cli(TOY, EVAL_PERIOD=3, status=status).err
    assert saved_steps("runs/toy") == [3]


def test_a_run_goes_on_when_its_terminal_is_gone(cli, monkeypatch):
    with open("/dev/full", "w", buffering=1) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", full)
        cli(TOY, TRAIN_STEPS=2, LOG_PERIOD=1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), full.fileno())  # So that it can be closed.
    assert saved_steps("runs/toy") == [2]


def test_a_profile_is_written_or_its_absence_explained(cli):
    cli(TOY, TRAIN_STEPS=3, PROFILE_STEPS=[2, 3])
    assert list(pathlib.Path("runs/toy/tensorboard").rglob("*.xplane.pb"))
    assert "at step 3, so nothing is traced" in cli(TOY, TRAIN_STEPS=4, PROFILE_STEPS=[2, 3]).err
