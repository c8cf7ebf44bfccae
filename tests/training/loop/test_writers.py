import pathlib
from unittest import mock

import pytest

from meshtrain.training.loop import writers
from tests.helpers import losses
from tests.processes import hosts


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics_and_one_id_across_a_resume(cli, monkeypatch, offline):
    import wandb

    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for name, value in (settings | {"WANDB_CONFIG_DIR": ".", "WANDB_CACHE_DIR": "."}).items():
        monkeypatch.setenv(name, value)
    logged, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, row: (logged.append(row), log(run, row)))
    for steps in 1, 2:
        err = cli("--gin_file=configs/toy.gin", WANDB_PROJECT="mine", TRAIN_STEPS=steps).err
    wandb.teardown()

    assert [row["train/loss"] for row in logged if "train/loss" in row] == losses("runs/toy")
    files = list(pathlib.Path("runs/toy/wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert b"train/loss" in files[0].read_bytes()
    assert " lr 0.0" in err
    assert "tensorboard --logdir" in err


@pytest.mark.parametrize("fails", ["init", "log"])
def test_an_outage_of_weights_and_biases_stops_nothing(cli, monkeypatch, fails):
    import wandb

    logged, failures = [], [wandb.errors.CommError("timed out")] * 2

    def unless_down(name, result):
        if name == fails and failures:
            raise failures.pop()
        return result

    run = mock.Mock(log=lambda row: logged.append(unless_down("log", row)))
    monkeypatch.setattr(wandb, "init", lambda **_: unless_down("init", run))
    monkeypatch.setattr(writers, "WANDB_WAIT_SECONDS", 0.01)
    err = cli("--gin_file=configs/toy.gin", WANDB_PROJECT="mine", TRAIN_STEPS=50, LOG_PERIOD=1).err
    assert "timed out" in err
    assert len(losses("runs/toy")) == 50
    assert [row["train/loss"] for row in logged[:9]] == losses("runs/toy")[: 9 * (fails == "init")]


@pytest.mark.slow
def test_a_new_run_with_no_key_is_refused(cli, monkeypatch, tmp_path, offline):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name, value in {
        "HOME": tmp_path,
        "NETRC": tmp_path / "none",
        "WANDB_ERROR_REPORTING": "false",
    }.items():
        monkeypatch.setenv(name, str(value))
    with hosts(1, "--gin_file=configs/toy.gin", WANDB_PROJECT="mine") as (host,):
        host.ends_with(2, "WANDB_MODE=offline")
