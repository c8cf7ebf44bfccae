import json
import pathlib

import pytest
import seqio
import tensorflow as tf

from tests.helpers import make_run


def write_records(path, examples):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for example in examples:
            writer.write(seqio.dict_to_tfexample(example).SerializeToString())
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
        ("text", {(5, 6, 7, 8), (9, 1), (10, 11, 1), (12, 13, 1, 1)}),
    ],
)
def test_records_are_examples_or_tokenised_text(tmp_path, field, expected):
    examples = [{field: ids} for ids in ([5, 6, 7, 8, 9], [10, 11], [12, 13, 1])]
    files = {
        "MIXTURE_OR_TASK_NAME": None,
        "TRAIN_FILE": write_records(tmp_path / "a [1].tfrecord", examples),
    }
    run = make_run("configs/lm.gin", **files, VOCAB_SIZE=20, TASK_FEATURE_LENGTHS={"targets": 4})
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
    assert "has ['tokens']" in cli(config, "--mode=inspect_data", TRAIN_FILE=other, **inspect).err
    pathlib.Path("c.tfrecord").write_text("Plain text, and no record.")
    assert (
        "c.tfrecord" in cli(config, "--mode=inspect_data", TRAIN_FILE="c.tfrecord", **inspect).err
    )


def test_a_task_is_read_from_seqios_cache(tmp_path):
    seqio.TaskRegistry.add(
        "cached",
        seqio.TextLineDataSource({"train": "absent.txt"}),
        output_features={"targets": seqio.Feature(seqio.PassThroughVocabulary(20, eos_id=1))},
        preprocessors=[seqio.CacheDatasetPlaceholder(), seqio.preprocessors.append_eos],
    )
    folder = tmp_path / "cached"
    folder.mkdir()
    write_records(folder / "train.tfrecord-00000-of-00001", [{"targets": [5, 6]}, {"targets": [7]}])
    info = {"num_shards": 1, "features": {"targets": {"shape": [None], "dtype": "int32"}}}
    (folder / "info.train.json").write_text(json.dumps(info))
    (folder / "stats.train.json").write_text(json.dumps({"examples": 2}))
    (folder / "COMPLETED").touch()
    run = make_run(
        "configs/lm.gin", MIXTURE_OR_TASK_NAME="cached", SEQIO_CACHE_DIRS=[str(tmp_path)]
    )
    try:
        assert texts_in(run, 2) == {(5, 6, 1), (7, 1)}
    finally:
        seqio.set_global_cache_dirs([])
