"""The training loop needs nothing of its data but the `Stream` protocol."""

import io
import shutil

import numpy as np
import pytest

from meshtrain.data.sources.dataset import SyntheticDataset
from tests.helpers import assert_same_run, losses, make_run, train_steps

TOY = "configs/toy.gin"
SETTINGS = {"BATCH_SIZE": 8, "DATA_SHARDS": 4, "TRAIN_STEPS": 6, "CHECKPOINT_PERIOD": 3}


def batch_at(step):
    return np.random.default_rng(step).random((8, 16), np.float32)


class StepStream:
    """Its rows are a function of the step, which is all that its position holds."""

    def __init__(self, rows_per_shard, wanted):
        self.rows_per_shard = rows_per_shard
        self._wanted = list(wanted)
        self._step = 0

    def read(self):
        by_shard = batch_at(self._step).reshape(-1, self.rows_per_shard, 16)
        self._step += 1
        return {shard: {"x": by_shard[shard]} for shard in self._wanted}

    def state(self, unused=()):
        file = io.BytesIO()
        np.savez(file, step=self._step - len(unused))
        return dict.fromkeys(self._wanted, file.getvalue())

    def rows_read_by(self, last_step):
        return []

    def restore(self, states):
        (self._step,) = {int(np.load(io.BytesIO(state))["step"]) for state in states.values()}


def test_a_stream_that_is_a_function_of_the_step_trains_and_resumes(cli, monkeypatch):
    def stream(self, batch_size, shards, wanted, step):
        return StepStream(batch_size // shards, wanted)

    monkeypatch.setattr(SyntheticDataset, "stream", stream)
    cli(f"--gin_file={TOY}", "--model_dir=unbroken", **SETTINGS, LOG_PERIOD=1)
    batches = [{"x": batch_at(step)} for step in range(6)]
    _, without_the_loop, _ = train_steps(make_run(TOY, **SETTINGS), batches)
    assert losses("unbroken") == pytest.approx(without_the_loop, rel=1e-5)
    assert np.load("unbroken/checkpoints/3/data/shard_0.npz")["step"] == 3  # Less the read-ahead.

    shutil.copytree("unbroken", "resumed")
    shutil.rmtree("resumed/checkpoints/6")
    assert "Trained to step 6" in cli("--model_dir=resumed").err
    assert_same_run("resumed", "unbroken", 6)
