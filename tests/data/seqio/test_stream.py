import collections

import numpy as np
import pytest
import seqio
import tensorflow as tf
from numpy.testing import assert_equal

import meshtrain as mt
from meshtrain.data import Data, FillMask, TextFiles
from meshtrain.data.corpus import Corpus
from meshtrain.data.seqio.tasks import example_task
from meshtrain.data.text.vocabulary import Numerals
from meshtrain_tasks.python_reference import paragraphs
from tests.helpers import write_lines

FEATURES = {"targets": mt.TokenFeature(mt.Dimension("length", 4))}
OUTPUT = {"targets": seqio.Feature(seqio.PassThroughVocabulary(2000), add_eos=False)}


def numbers(split, shuffle_files):
    return tf.data.Dataset.range(100, output_type=tf.int32).map(lambda i: {"targets": [i]})


def generated(split, shuffle_files, seed=None):
    signature = {"targets": tf.TensorSpec([None], tf.int32)}
    return tf.data.Dataset.from_generator(
        lambda: ({"targets": [i]} for i in range(100)), output_signature=signature
    )


for function in (numbers, generated):
    seqio.TaskRegistry.add(function.__name__, seqio.FunctionDataSource(function, ["train"]), OUTPUT)
for name, first in (("low", 0), ("high", 1000)):
    texts = [{"text": str(first + i)} for i in range(50)]
    seqio.TaskRegistry.add_provider(name, example_task(name, {"train": texts.copy}))
seqio.MixtureRegistry.add("low_and_high", [("low", 3), ("high", 1)])


def stream(shards=2, seed=0, **data):
    corpus = Corpus(
        Data(objective=FillMask(), files=TextFiles(), **data), FEATURES, Numerals(2000), seed
    )
    return corpus.stream(16, shards)


def read_ids(stream, batches):
    parts = (rows for _ in range(batches) for rows in stream.read().values())
    return [int(i) for rows in parts for i in rows["targets"][rows["targets_segments"] > 0]]


@pytest.mark.parametrize("task", ["numbers", "generated", "low_and_high"])
def test_a_stream_resumes_exactly_even_after_reading_ahead(task):
    unbroken = stream(task=task)
    read_ids(unbroken, 7)
    ahead = [unbroken.read() for _ in range(3)]
    resumed = stream(task=task)
    resumed.restore(unbroken.state(unused=ahead))
    expected = ahead + [unbroken.read() for _ in range(12)]
    assert_equal([resumed.read() for _ in expected], expected)


def test_a_mixture_keeps_its_rates():
    ids = read_ids(stream(task="low_and_high"), 40)
    assert sum(i >= 1000 for i in ids) / len(ids) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("shards", [1, 4, 16])
def test_uneven_files_are_sampled_by_their_number_of_lines(tmp_path, shards):
    for name, ids in {"a": range(2, 900), "b": range(900, 950), "c": range(950, 1000)}.items():
        write_lines(tmp_path / f"{name}.txt", ids)
    ids = read_ids(stream(shards, train_file=f"{tmp_path}/*.txt"), 64)
    counts = collections.Counter(max(0, i // 50 - 17) for i in ids)
    assert [counts[file] / len(ids) for file in range(3)] == pytest.approx(
        [0.9, 0.05, 0.05], abs=0.01
    )
    assert set(ids) == set(range(2, 1000))  # 1 ends a text.


def test_each_epoch_and_each_seed_has_its_own_order(tmp_path):
    file = write_lines(tmp_path / "a.txt", range(2, 258))
    ids = read_ids(stream(1, train_file=file, pack=False), 32)
    assert sorted(ids[:256]) == sorted(ids[256:]) == list(range(2, 258))
    assert set(ids[:128]) != set(ids[256:384])
    assert ids != read_ids(stream(1, seed=1, train_file=file, pack=False), 32)


def test_a_file_with_fewer_lines_than_shards_still_trains(tmp_path):
    assert set(read_ids(stream(8, train_file=write_lines(tmp_path / "a.txt", [7])), 2)) == {7}


def test_the_default_task_holds_out_whole_paragraphs():
    train, held_out = ({example["text"] for example in paragraphs(held)} for held in (False, True))
    assert len(train) > 5 * len(held_out) > 500
    assert not train & held_out


def test_a_tasks_long_rows_are_full_and_resume_exactly():
    sizes = np.random.default_rng(0).integers(2, 60, 500)
    texts = [{"text": " ".join(["7"] * size)} for size in sizes]
    seqio.TaskRegistry.add_provider("short", example_task("short", {"train": texts.copy}))
    features = {"targets": mt.TokenFeature(mt.Dimension("length", 8192))}
    corpus = Corpus(Data("short", objective=FillMask()), features, Numerals(8), seed=0)
    unbroken, resumed = corpus.stream(8, shards=1), corpus.stream(8, shards=1)
    unbroken.read()
    resumed.restore(unbroken.state())
    batches = [unbroken.read()[0] for _ in range(4)]
    assert np.mean([rows["targets_segments"] > 0 for rows in batches]) > 0.98
    assert_equal([resumed.read()[0] for _ in range(4)], batches)
