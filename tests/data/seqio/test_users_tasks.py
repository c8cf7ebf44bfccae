import pathlib

import numpy as np
import pytest
import seqio
import tensorflow as tf
import tensorflow_datasets as tfds

from meshtrain.data.seqio.tasks import TaskReader
from tests.helpers import TINY, metrics, sentences, write_lines

MODULE = """
import functools
import seqio
import tensorflow as tf

for name, source in {
    "from_tfds": seqio.TfdsDataSource("little_corpus:1.0.0", splits=["train", "validation"]),
    "from_lines": seqio.FunctionDataSource(
        lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices({"text": ["a b"] * 9}),
        ["train", "validation"],
    ),
}.items():
    seqio.TaskRegistry.add(
        name,
        source,
        {"targets": seqio.Feature(seqio.ByteVocabulary())},
        [
            functools.partial(seqio.preprocessors.rekey, key_map={"targets": "text"}),
            seqio.preprocessors.tokenize,
            seqio.preprocessors.append_eos,
        ],
    )
seqio.MixtureRegistry.add("both", ["from_tfds", "from_lines"], default_rate=1)
"""


@pytest.mark.slow
def test_a_users_mixture_with_a_local_tfds_set_trains_evaluates_and_predicts(
    cli, tmp_path, offline
):
    tfds.dataset_builders.store_as_tfds_dataset(
        name="little_corpus",
        version="1.0.0",
        features=tfds.features.FeaturesDict({"text": tfds.features.Text()}),
        split_datasets={
            split: tf.data.Dataset.from_tensor_slices({"text": sentences(count)})
            for split, count in (("train", 40), ("validation", 11))
        },
        data_dir=tmp_path / "tfds",
    )
    pathlib.Path("my_tasks.py").write_text(MODULE)
    flags = "--gin_file=configs/bert.gin", "--module_import=my_tasks", "--tfds_data_dir=tfds"
    cli(*flags, **TINY, MIXTURE_OR_TASK_NAME="both", TRAIN_STEPS=2)
    evaluated = {row["task"]: row["examples"] for row in metrics("runs/bert", "eval")}
    assert evaluated == {"from_tfds": 11, "from_lines": 9}
    assert "import my_tasks" in pathlib.Path("runs/bert/config.gin").read_text()
    prompts = write_lines("prompts.txt", ["a[MASK]c"])
    (row,) = cli("--model_dir=runs/bert", "--mode=predict", f"--input_file={prompts}").rows
    assert row["prediction"][0] + row["prediction"][-1] == "ac"
    assert len(row["prediction"]) <= 3


def test_a_position_does_not_hold_the_tfds_set(tmp_path, offline):
    texts = [np.random.default_rng(seed).bytes(200).hex() for seed in range(6000)]  # 2.4 MB.
    tfds.dataset_builders.store_as_tfds_dataset(
        name="cacheable",
        version="1.0.0",
        features=tfds.features.FeaturesDict({"text": tfds.features.Text()}),
        split_datasets={"train": tf.data.Dataset.from_tensor_slices({"text": texts})},
        data_dir=tmp_path,
    )
    source = seqio.TfdsDataSource("cacheable:1.0.0", str(tmp_path), splits=["train"])
    seqio.set_tfds_data_dir_override(None)

    def position_bytes(tfds_may_cache):
        task = seqio.Task("cacheable", source, {}, shuffle_buffer_size=10)
        reader = TaskReader(task, "train", ["text"], {}, 0, (0, 1), tfds_may_cache)
        for _ in range(40):
            reader.read()
        return len(reader.state())

    assert position_bytes(tfds_may_cache=False) < 500_000 < position_bytes(tfds_may_cache=True)
