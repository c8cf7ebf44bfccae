import importlib.metadata
import pathlib

import numpy as np
import pytest
import seqio
import tensorflow as tf

from meshtrain.data import TextFiles
from meshtrain.data.seqio.tasks import TaskReader, example_task

FORMAT_1 = pathlib.Path(__file__).parents[2] / "format_1"


@pytest.fixture
def autotuned(monkeypatch):
    """For each iterator that is started, whether tf.data's autotuner is on."""
    started = []

    def iterate(dataset, real=tf.data.Dataset.__iter__):
        started.append(dataset.options().autotune.enabled is not False)  # None means on.
        return real(dataset)

    monkeypatch.setattr(tf.data.Dataset, "__iter__", iterate)
    return started


def format_1_reader():
    """A new reader of the first of that run's two shards."""
    examples = [x._asdict() for x in TextFiles().examples(FORMAT_1 / "text.txt", True, False)]
    task = example_task("text", {"train": examples.copy})
    return TaskReader(task, "train", ["text"], {}, seed=0, shard=(0, 2))


def read(reader, chunks):
    return [reader.read() for _ in range(chunks)]


def test_a_new_reader_runs_with_no_autotuner_and_so_does_its_resume(autotuned):
    state = format_1_reader().state()
    format_1_reader().restore(state)
    assert autotuned == [False, False]


def test_an_autotuned_position_goes_on_exactly_and_can_be_saved_again(autotuned):
    position = np.load(FORMAT_1 / "run/checkpoints/6/data/shard_0.npz")
    unbroken = format_1_reader()
    assert read(unbroken, int(position["_chunks"]))

    state = position["_reader"].tobytes()
    for _ in range(2):
        resumed = format_1_reader()
        resumed.restore(state)
        assert autotuned[-1]
        assert read(resumed, 3) == read(unbroken, 3)
        state = resumed.state()


def test_a_mixture_is_sampled_by_its_own_function():
    """seqio keeps that function under a private name, so look again when its version changes."""
    assert importlib.metadata.version("seqio") == "0.0.20"
    calls = []

    def only_the_last(datasets, rates, seed):
        calls.append((rates, seed))
        return datasets[-1]

    first, last = (example_task(name, {"train": [{"text": name}].copy}) for name in "ab")
    mixture = seqio.Mixture("both", [(first, 3), (last, 1)], sample_fn=only_the_last)
    reader = TaskReader(mixture, "train", ["text"], {}, seed=10, shard=(1, 2))
    assert {example["text"] for example in reader.read()} == {"b"}
    assert calls == [([3, 1], 11)]
