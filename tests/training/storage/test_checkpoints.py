import collections
import pathlib
import shutil
from unittest import mock

import numpy as np
import pytest
from etils import epath

import meshtrain as mt
from meshtrain.lowering.sharding.mesh import across_islands
from meshtrain.training.loop.prefetch import shard_readers
from meshtrain.training.storage.journal import open_journal
from meshtrain.training.storage.run_folder import RunFolder
from tests.helpers import assert_same_run, losses, metrics, snapshot

TOY, RUN = "--gin_file=configs/toy.gin", "--model_dir=runs/toy"


def steps():
    return sorted(int(path.name) for path in pathlib.Path("runs/toy/checkpoints").iterdir())


def test_the_latest_and_the_best_are_kept_and_can_be_chosen(cli):
    periods = {"EVAL_PERIOD": 1, "CHECKPOINT_PERIOD": 4, "KEEP_CHECKPOINT_EVERY_HOURS": None}
    worst = {"BEST_METRIC": "loss", "Retention.best_mode": "max"}
    cli(TOY, TRAIN_STEPS=12, KEEP_CHECKPOINTS=2, **periods, **worst)
    trained = losses("runs/toy", "eval")
    assert np.argmax(trained) == 0
    assert steps() == [1, 8, 12]
    rows = cli(RUN, "--mode=eval", CHECKPOINT_STEP="all").rows
    assert [row["loss"] for row in rows] == pytest.approx([trained[0], trained[7], trained[11]])
    assert cli(RUN, "--mode=eval", CHECKPOINT_STEP="best").rows == rows[:1]
    assert len(metrics("runs/toy", "eval")) == 12
    assert "is for --mode=eval" in cli(RUN, "--mode=export", CHECKPOINT_STEP="all", status=2).err
    assert "Did you mean loss?" in cli(RUN, TRAIN_STEPS=13, BEST_METRIC="los", status=2).err


def test_one_checkpoint_is_kept_for_each_stretch_of_time(cli):
    settings = {"KEEP_CHECKPOINTS": 1, "KEEP_CHECKPOINT_EVERY_HOURS": 1, "CHECKPOINT_PERIOD": 1}
    cli(TOY, TRAIN_STEPS=3, **settings)
    assert steps() == [1, 3]


def test_a_moved_run_resumes_with_its_batch_statistics_and_no_initializer(cli, monkeypatch):
    config = ["--gin_file=configs/resnet.gin", "--gin.MIXTURE_OR_TASK_NAME=synthetic"]
    settings = {"WIDTHS": [2], "BATCH_SIZE": 4, "LOG_PERIOD": 1, "LEARNING_RATE_DECAY": "constant"}
    cli(*config, "--model_dir=unbroken", **settings, TRAIN_STEPS=4)
    cli(*config, "--model_dir=first", **settings, TRAIN_STEPS=2)
    shutil.move("first", "moved")
    monkeypatch.delattr(mt.Lowering, "initialize")
    cli("--model_dir=moved", TRAIN_STEPS=4)
    assert_same_run("moved", "unbroken", 4)


@pytest.mark.parametrize("part", ["variables/**/d/*", "optimizer/*", "data/*", "metadata/*"])
def test_a_truncated_checkpoint_is_named_and_the_one_before_still_works(cli, part):
    cli(TOY, TRAIN_STEPS=4, CHECKPOINT_PERIOD=2)
    for file in filter(pathlib.Path.is_file, pathlib.Path("runs/toy/checkpoints/4").glob(part)):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    before = snapshot("runs")
    error = cli(TOY, status=2).err
    assert "checkpoints/4 is damaged" in error
    assert "go on from step 2" in error
    assert snapshot("runs") == before
    assert cli(RUN, "--mode=eval", CHECKPOINT_STEP=2).rows[0]["step"] == 2


def test_starting_over_removes_only_the_run(cli):
    cli(TOY, TRAIN_STEPS=3)
    own = [
        pathlib.Path("runs/toy", name) for name in ("notes.txt", "checkpoints/x", "tensorboard/x")
    ]
    for path in own:
        path.write_text("mine")
    assert "--start_over" in cli(TOY, HIDDEN_SIZE=8, status=2).err
    cli(TOY, "--start_over", HIDDEN_SIZE=8, TRAIN_STEPS=2)
    assert [row["step"] for row in metrics("runs/toy")] == [2]
    assert not pathlib.Path("runs/toy/checkpoints/3").exists()
    assert [path.read_text() for path in own] == ["mine"] * 3

    pathlib.Path("config.gin").write_text("TRAIN_STEPS = 1\n")
    assert "not written by meshtrain" in cli(TOY, "--model_dir=.", "--start_over", status=2).err


@pytest.mark.parametrize("moved", ["log.txt", "lock"])
def test_two_trainers_cannot_write_one_folder_whatever_is_moved(cli, moved):
    with open_journal(RunFolder(epath.Path("runs/toy"))):
        pathlib.Path("runs/toy/log.txt").touch()
        shutil.move(f"runs/toy/{moved}", "elsewhere")
        assert "another process is writing" in cli(TOY, status=2).err


def test_bad_steps_are_skipped_and_several_in_a_row_stop_the_run(cli):
    x = np.random.default_rng(0).random((64, 16))
    x[7] = np.inf
    np.savez("x.npz", x=x)
    error = cli(TOY, TRAIN_FILE="x.npz", BATCH_SIZE=8, TRAIN_STEPS=8, LOG_PERIOD=0).err
    (skipped,) = (row for row in metrics("runs/toy") if row.get("skipped"))
    assert skipped["loss"] is None
    assert f"step {skipped['step']} is skipped" in error

    settings = {"LEARNING_RATE": 1e30, "CHECKPOINT_PERIOD": 2}
    assert "not finite at step 2" in cli(TOY, "--start_over", **settings, status=1).err
    assert steps() == []
    assert [path.name for path in pathlib.Path("runs/toy/diverged").iterdir()] == ["4"]


def test_the_slow_link_goes_on_the_outermost_axes():
    assert across_islands([8, 4], 2) == [2, 1]
    assert across_islands([1, 2, 16], 4) == [1, 2, 2]


def test_a_host_reads_only_the_shards_of_its_rows():
    def readers(rows_by_host):
        places = {Device(host): (rows,) for host, rows in enumerate(rows_by_host)}
        x = mock.MagicMock(__len__=lambda _: 12)
        x.sharding.devices_indices_map.return_value = places
        return shard_readers({"x": x}, shards=4)

    Device = collections.namedtuple("Device", "process_index")
    assert readers([slice(0, 6), slice(6, 12)]) == [{0}, {0}, {1}, {1}]
    assert readers([slice(0, 4), slice(4, 8), slice(8, 12)]) == [{0}, {0, 1}, {1, 2}, {2}]
    assert readers([slice(None)] * 2) == [{0, 1}] * 4
