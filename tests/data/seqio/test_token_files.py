import gzip
import json
import pathlib

import pytest
import seqio
import tensorflow as tf

from meshtrain import UserError
from tests.helpers import make_run


def write_records(path, examples):
    """An example is a dict, or the bytes of a record."""
    with tf.io.TFRecordWriter(str(path)) as writer:
        for example in examples:
            if isinstance(example, dict):
                example = seqio.dict_to_tfexample(example).SerializeToString()
            writer.write(example)
    return str(path)


def texts_in(run, batches):
    stream, found = run.corpus.stream(4, shards=2), set()
    for rows in (rows for _ in range(batches) for rows in stream.read().values()):
        for ids, segments in zip(rows["targets"], rows["targets_segments"], strict=True):
            found |= {tuple(ids[segments == s].tolist()) for s in set(segments) - {0}}
    return found


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("targets", {(5, 6, 7, 8), (10, 11), (12, 13, 1)}),
        ("text", {(5, 6, 7, 8), (9, 1), (10, 11, 1), (12, 13, 1)}),
    ],
)
def test_records_are_examples_or_tokenised_text(tmp_path, field, expected):
    examples = [{field: ids} for ids in ([5, 6, 7, 8, 9], [10, 11], [12, 13, 1])]
    files = {
        "MIXTURE_OR_TASK_NAME": None,
        "TRAIN_FILE": write_records(tmp_path / "a [1]*?\\{b,c}%#é@2.tfrecord", examples),
    }
    files |= {"Data.pack": False, "TASK_FEATURE_LENGTHS": {"targets": 4}}
    run = make_run("configs/lm.gin", **files, VOCAB_SIZE=20)
    assert texts_in(run, 20) == expected


def test_records_that_cannot_be_used_are_refused(cli):
    config, good = (
        "--gin_file=configs/lm.gin",
        write_records("a.tfrecord", [{"targets": [500]}] * 9),
    )
    assert "give their VOCABULARY" in cli(config, TRAIN_FILE=good, status=2).err
    inspect = {"VOCAB_SIZE": 20, "status": 2}
    assert "holds 500" in cli(config, "--mode=inspect_data", TRAIN_FILE=good, **inspect).err
    other = write_records("b.tfrecord", [{"tokens": [5]}])
    assert (
        "has tokens (int64_list)"
        in cli(config, "--mode=inspect_data", TRAIN_FILE=other, **inspect).err
    )
    pathlib.Path("c.tfrecord").write_text("Plain text, and no record.")
    assert (
        "c.tfrecord" in cli(config, "--mode=inspect_data", TRAIN_FILE="c.tfrecord", **inspect).err
    )


GOOD = [{"targets": [5, 6]}] * 9


def ids_record(ids):
    feature = tf.train.Feature(int64_list=tf.train.Int64List(value=ids))
    features = tf.train.Features(feature={"targets": feature})
    return tf.train.Example(features=features).SerializeToString()


def run_on(folder, files):
    for name, examples in files.items():
        write_records(folder / name, examples)
    data = {"TRAIN_FILE": folder / "*.tfrecord*", "EVAL_FILE": folder / "*.tfrecord*"}
    return make_run("configs/lm.gin", MIXTURE_OR_TASK_NAME=None, VOCAB_SIZE=20, **data)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ([b"\xff\xfe"], GOOD, "a.tfrecord, record 1: this is not a tf.train.Example"),
        ([tf.compat.v1.Event(step=3).SerializeToString()], GOOD, "record 1: .* has no features"),
        ([{"targets": "words"}], GOOD, r"record 1: .* has targets \(bytes_list\)"),
        (GOOD, [{"text": [5]}], r"b.tfrecord, record 1 has \['text'\], but .*a.tfrecord"),
        (GOOD, [*GOOD, {"tokens": [5]}], "b.tfrecord, record 10: .* has tokens"),
        (GOOD, [*GOOD, {"targets": [0.5]}], "b.tfrecord, record 10: .*float_list"),
        (GOOD, [*GOOD, b"\xff\xfe"], "b.tfrecord, record 10: this is not a"),
        (GOOD, [*GOOD, ids_record([2**32 + 5])], "record 10: targets holds 4294967301"),
        (GOOD, [*GOOD, ids_record([-100])], "record 10: targets holds -100"),
        ([{"inputs": [4], "targets": [5]}, *GOOD], [], r"record 2 has \['targets'\], but"),
        ([], [], "TRAIN_FILE holds no records"),
    ],
)
def test_a_record_of_another_kind_is_named(tmp_path, a, b, message):
    with pytest.raises(UserError, match=message):
        texts_in(run_on(tmp_path, {"a.tfrecord": a, "b.tfrecord": b}), 5)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_cut_file_is_named(tmp_path, suffix):
    examples = [{"targets": [i % 17, i % 19, i % 13]} for i in range(300)]
    whole = pathlib.Path(write_records(tmp_path / "whole", examples)).read_bytes()
    whole = gzip.compress(whole) if suffix else whole
    (tmp_path / f"a.tfrecord{suffix}").write_bytes(whole[: len(whole) // 2 + 3])
    with pytest.raises(UserError, match=f"a.tfrecord{suffix} is cut short"):
        run_on(tmp_path, {}).corpus.eval_sets()


def test_an_empty_file_or_list_among_others_is_no_fault(tmp_path):
    run = run_on(tmp_path, {"a.tfrecord": [], "b.tfrecord": [*GOOD, ids_record([])]})
    assert texts_in(run, 2) == {(5, 6)}


def test_a_task_is_read_from_seqios_cache(tmp_path):
    seqio.TaskRegistry.add(
        "cached",
        seqio.TextLineDataSource({"train": "absent.txt"}),
        output_features={"targets": seqio.Feature(seqio.PassThroughVocabulary(20, eos_id=1))},
        preprocessors=[seqio.CacheDatasetPlaceholder(), seqio.preprocessors.append_eos],
    )
    folder = tmp_path / "{a,b} %s#é" / "cached"
    folder.mkdir(parents=True)
    write_records(folder / "train.tfrecord-00000-of-00001", [{"targets": [5, 6]}, {"targets": [7]}])
    info = {"num_shards": 1, "features": {"targets": {"shape": [None], "dtype": "int32"}}}
    (folder / "info.train.json").write_text(json.dumps(info))
    (folder / "stats.train.json").write_text(json.dumps({"examples": 2}))
    (folder / "COMPLETED").touch()
    run = make_run("configs/lm.gin", MIXTURE_OR_TASK_NAME="cached", SEQIO_CACHE_DIRS=folder.parent)
    try:
        assert texts_in(run, 2) == {(5, 6, 1), (7, 1)}
    finally:
        seqio.set_global_cache_dirs([])
