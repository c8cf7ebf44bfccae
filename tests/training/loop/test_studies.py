"""A run keeps its place in each source, whatever becomes of its batch size and its weights."""

import collections
import json
import pathlib
import shutil
import signal

import gin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshtrain as mt
from meshtrain.data.rows.stream import IndexedStream, Mixture
from tests.helpers import (
    TINY,
    assert_same_run,
    losses,
    metrics,
    saved_arrays,
    sentences,
    write_lines,
)
from tests.processes import hosts

TOY, LM = "--gin_file=configs/toy.gin", "--gin_file=configs/lm.gin"
SIZES = {"a": 7, "b": 11, "c": 5}
RECORDER = """
import json, gin, meshtrain as mt

@gin.register
class Recorded(mt.Method):
    def prepare(self, model, batch):
        with open("rows.jsonl", "a") as file:
            print(json.dumps([batch.step, batch["x"].tolist()]), file=file)
        return {}

    def loss(self, model, batch):
        model.loss(batch)
"""


def assert_each_is_read_once_an_epoch(rows, sizes):
    """`rows` are pairs of a source and a row's number in it, in the order of training."""
    for source, size in sizes.items():
        numbers = [number for name, number in rows if name == source]
        for start in range(0, len(numbers), size):
            epoch = numbers[start : start + size]
            assert len(set(epoch)) == len(epoch)


class Numbered:
    def __init__(self, name):
        self.name, self.count, self.tokens = name, SIZES[name], 0

    def read(self, rows, keys):
        return {"row": np.array([(self.name, str(row)) for row in rows])}


weights = st.dictionaries(st.sampled_from("abc"), st.integers(1, 5), min_size=1)


@given(
    st.lists(
        st.tuples(st.integers(1, 9), weights, st.integers(1, 6), st.integers(0, 3)), min_size=1
    )
)
def test_no_change_repeats_a_row_within_an_epoch(stretches):
    rows, position = [], None
    for batch_size, shares, steps, read_ahead in stretches:
        sources = {name: Numbered(name) for name in shares}
        mixture = Mixture(sources, lambda _, x=shares: list(x.values()), (), seed=0)
        stream = IndexedStream(mixture, batch_size, 1, [0], step=0)
        if position:
            stream.restore(position)
        batches = [stream.read() for _ in range(steps + read_ahead)]
        position = stream.state(batches[steps:])
        new = [tuple(row) for batch in batches[:steps] for row in batch[0]["row"]]
        for name, share in shares.items():
            expected = len(new) * share / sum(shares.values())
            assert abs(sum(x == name for x, _ in new) - expected) <= 2
        rows += new
    assert_each_is_read_once_an_epoch(rows, SIZES)


def write_sources(sizes):
    """Each row holds its source's number, and its own."""
    for index, (name, size) in enumerate(sizes.items()):
        np.savez(name, x=np.float32([[index, row / 1024] for row in range(size)]))
    pathlib.Path("recorder.py").write_text(RECORDER)
    return {"IO_SIZE": 2, "METHOD": "@Recorded()", "LOG_PERIOD": 1}


def rows_by_step():
    by_step = dict(map(json.loads, pathlib.Path("rows.jsonl").read_text().splitlines()))
    return [[tuple(row) for row in by_step[step]] for step in sorted(by_step)]


@pytest.mark.slow
def test_the_batch_size_changes_twice_and_the_weights_once_with_kills_between(cli):
    settings = write_sources({"a.npz": 300, "b.npz": 170}) | {"CHECKPOINT_PERIOD": 7}
    flags, step = (TOY, "--module_import=recorder", "--model_dir=run"), 0
    for batch_size, weight in (8, 1), (12, 1), (12, 4), (6, 4):
        settings |= {"BATCH_SIZE": batch_size, "TRAIN_FILE": {"a.npz": weight, "b.npz": 1}}
        with hosts(1, *flags, **settings, TRAIN_STEPS=10**6) as (host,):
            host.wait_for(pathlib.Path(f"run/checkpoints/{step + 14}").exists)
            host.process.send_signal(signal.SIGKILL)
        step = max(
            int(x.name) for x in pathlib.Path("run/checkpoints").iterdir() if x.name.isdigit()
        )
    batches = rows_by_step()[:step]
    assert list(dict.fromkeys(map(len, batches))) == [8, 12, 6]
    rows = [row for batch in batches for row in batch]
    assert len(rows) > 470
    assert_each_is_read_once_an_epoch(rows, {0: 300, 1: 170})
    assert metrics("run")[step - 1]["epoch"] == pytest.approx(len(rows) / 470)


def test_weights_change_by_step_and_a_branch_goes_on_from_its_place(cli, monkeypatch):
    settings = write_sources({"a.npz": 40, "b.npz": 30, "c.npz": 9}) | {"BATCH_SIZE": 8}
    monkeypatch.syspath_prepend(".")
    by_step = {"a.npz": {0: 3, 4: 0}, "b.npz": {2: 1}}
    flags = TOY, "--module_import=recorder", "--model_dir=run"
    err = cli(*flags, **settings, TRAIN_FILE=by_step, TRAIN_STEPS=6, CHECKPOINT_PERIOD=3).err
    assert [sum(source for source, _ in batch) for batch in rows_by_step()] == [0, 0, 2, 2, 8, 8]
    assert "a.npz: 40 examples, 58.3% of the rows trained on, 0.70 passes" in err

    cli("--branch_from=run/checkpoints/3", "--model_dir=same")
    assert_same_run("same", "run", 6)
    mixed = dict.fromkeys(["c.npz", "b.npz", "a.npz"], 1)
    branch = "--branch_from=run/checkpoints/3", "--model_dir=other"
    cli(*branch, BATCH_SIZE=6, TRAIN_FILE=mixed, TRAIN_STEPS=9)
    shutil.rmtree("run")
    cli(*branch, TRAIN_STEPS=12)
    rows = [row for batch in rows_by_step() for row in batch]
    assert collections.Counter(source for source, _ in rows) == {0: 22 + 18, 1: 2 + 18, 2: 18}
    assert_each_is_read_once_an_epoch(rows, {0: 40, 1: 30, 2: 9})

    assert (
        "no branch of" in cli("--branch_from=other/checkpoints/9", "--model_dir=same", status=2).err
    )
    assert "has the steps [3, 6]" in cli("--branch_from=same", "--model_dir=new", status=2).err
    np.savez("a.npz", x=np.zeros((40, 2), "float32"))
    assert "the data has changed" in cli("--model_dir=other", status=2, TRAIN_STEPS=13).err
    assert "at step 5" in cli(TOY, status=2, TRAIN_FILE={"b.npz": {0: 1, 5: 0}}).err


@pytest.mark.slow
def test_a_length_in_tokens_holds_when_the_batch_size_changes(cli):
    settings = TINY | {"TRAIN_FILE": write_lines("a.txt", sentences(400)), "VOCAB_SIZE": 64}
    settings |= {"TASK_FEATURE_LENGTHS": {"targets": 16}, "CHECKPOINT_PERIOD": 2, "LOG_PERIOD": 1}
    sets = {
        "few": write_lines("b.txt", sentences(3)),
        "more": ["b.txt", write_lines("c.txt", sentences(2))],
    }
    cli(LM, "--model_dir=run", **settings, EVAL_FILE=sets, TRAIN_TOKENS=500)
    assert [(x["task"], x["examples"] >= 5) for x in metrics("run", "eval")] == [
        ("few", False),
        ("more", True),
    ]
    mt.train(model_dir="branch", branch_from="run/checkpoints/2", BATCH_SIZE=16)
    assert [row["tokens"] for row in metrics("branch")] == [128, 256, 512]


@gin.register
class Spiky(mt.Method):
    def added_features(self, model):
        return {"scale": mt.Feature()}

    def prepare(self, model, batch):
        return {"scale": np.full(len(batch["x"]), {9: 3, 70: 50, 90: 200}.get(batch.step + 1, 1))}

    def loss(self, model, batch):
        guess = mt.reduce_mean(mt.layers.dense(batch["x"], "guesses:2", name="linear"), "guesses")
        mt.add_loss("error", batch["scale"] * mt.square(guess - 1))
        mt.summary("guess", guess)


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"OFFLOAD": "optimizer"}, marks=pytest.mark.slow)]
)
def test_a_spike_changes_nothing_and_a_resume_remembers_the_steps_before(cli, layout):
    settings = layout | {"METHOD": "@Spiky()", "SKIP_SPIKES": 6, "LOG_PERIOD": 1, "EVAL_PERIOD": 0}
    err = cli(TOY, "--model_dir=unbroken", **settings, TRAIN_STEPS=95, CHECKPOINT_PERIOD=69).err
    assert "step 70 is skipped as a spike" in err
    assert "  guess " in err
    rows = metrics("unbroken")
    values = np.array([[row["loss"], row["gradient_norm"]] for row in rows])
    is_high = [
        (values[i] > values[:i].mean(0) + 6 * values[:i].std(0)).any() for i in range(64, 95)
    ]
    assert ["spike" in row for row in rows] == [False] * 64 + is_high
    assert sum(is_high) == 2

    cli("--branch_from=unbroken/checkpoints/69", "--model_dir=run", TRAIN_STEPS=70)
    before, after = (saved_arrays("run", step) for step in (69, 70))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"step", "spikes/recent", "spikes/count"}
    cli("--model_dir=run", TRAIN_STEPS=95)
    assert_same_run("run", "unbroken", 95)
    cli("--model_dir=run", TRAIN_STEPS=96, SKIP_SPIKES=None)
    assert len(losses("run")) == 96
