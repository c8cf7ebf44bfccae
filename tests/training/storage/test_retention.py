"""A run that is cut anywhere keeps the checkpoints of an unbroken one."""

import os
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshtrain.training.loop.monitor import Outcomes
from meshtrain.training.storage.checkpoints import Checkpoint
from meshtrain.training.storage.retention import Retention, Save
from tests.helpers import assert_same_run, losses, saved_steps, slow

TOY = "--gin_file=configs/toy.gin"
# Sixteen examples are soon overfitted, so the best step comes early.
OVERFITTING = {
    "TRAIN_FILE": "train.npz",
    "EVAL_FILE": "eval.npz",
    "DATA_SHARDS": 1,
    "LEARNING_RATE": 0.03,
    "KEEP_CHECKPOINTS": 2,
    "LOG_PERIOD": 5,
    "EVAL_PERIOD": 5,
    "CHECKPOINT_PERIOD": 5,
}


@pytest.mark.parametrize("metric", ["loss", slow(None)])
def test_resumes_keep_the_best_checkpoint(cli, monkeypatch, metric):
    rng = np.random.default_rng(0)
    np.savez("train.npz", x=rng.normal(size=(16, 16)).astype("float32"))
    np.savez("eval.npz", x=rng.normal(size=(64, 16)).astype("float32"))
    settings = OVERFITTING | {"BEST_METRIC": metric}
    cli(TOY, "--model_dir=whole", TRAIN_STEPS=35, **settings)
    best = 5 * (1 + int(np.argmin(losses("whole", "eval"))))
    assert 5 < best < 25
    assert saved_steps("whole") == [5, best, 30, 35]

    def add(self, step, metrics, real=Outcomes.add):
        if step in (2, 33):
            os.kill(os.getpid(), signal.SIGTERM)
        real(self, step, metrics)

    monkeypatch.setattr(Outcomes, "add", add)
    for steps, status in [(25, 143), (25, 0), (35, 143), (35, 0)]:
        cli(TOY, "--model_dir=cut", TRAIN_STEPS=steps, status=status, **settings)
    assert saved_steps("cut") == saved_steps("whole")
    assert_same_run("cut", "whole", 35)


def test_a_misspelt_metric_costs_no_checkpoint(cli):
    settings = {"KEEP_CHECKPOINTS": 1, "KEEP_CHECKPOINT_EVERY_HOURS": None, "EVAL_PERIOD": 1}
    cli(TOY, TRAIN_STEPS=2, BEST_METRIC="loss", **settings, **{"Retention.best_mode": "max"})
    assert saved_steps("runs/toy") == [1, 2]
    cli("--model_dir=runs/toy", TRAIN_STEPS=3, BEST_METRIC="los", status=2)
    assert saved_steps("runs/toy") == [1, 2, 3]


def test_pruning_spares_what_a_link_leads_to_and_never_stops_a_run(cli, monkeypatch):
    settings = {"KEEP_CHECKPOINTS": 1, "KEEP_CHECKPOINT_EVERY_HOURS": None}
    cli(TOY, TRAIN_STEPS=1, **settings)
    os.rename("runs/toy/checkpoints/1", "archived")
    os.symlink(os.path.abspath("archived"), "runs/toy/checkpoints/1")
    cli(TOY, TRAIN_STEPS=2, **settings)
    assert saved_steps("runs/toy") == [2]
    assert os.path.exists("archived/metadata/metadata")

    def remove(self):
        raise OSError("busy")

    monkeypatch.setattr(Checkpoint, "remove", remove)
    assert "step 2 could not be removed: busy" in cli(TOY, TRAIN_STEPS=3, **settings).err
    assert saved_steps("runs/toy") == [2, 3]


@given(
    losses=st.lists(st.integers(0, 5), min_size=1, max_size=12),
    stops=st.sets(st.integers(1, 120)),
    latest=st.integers(1, 3),
)
def test_stops_at_any_steps_change_nothing_that_is_kept(losses, stops, latest):
    retention, kept = Retention(latest, every_hours=0.5), []
    regular = {10 * (index + 1): loss for index, loss in enumerate(losses)}
    for step in sorted(regular.keys() | {stop for stop in stops if stop < max(regular)}):
        scores = {"loss": regular[step]} if step in regular else {}
        kept.append(Save(step, 60.0 * step, scores, is_interim=step not in regular))
        kept = [save for save in kept if save.step in retention.kept_steps(kept)]
        assert kept[-1].step == step

    steps = list(regular)
    best = max(step for step in steps if regular[step] == min(losses))
    assert {save.step for save in kept} == {*steps[-latest:], *steps[::3], best}
