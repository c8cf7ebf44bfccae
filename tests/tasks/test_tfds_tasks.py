import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from meshtrain.data.tf.seqio_tasks import examples_of, find_task
from meshtrain_tasks import glue


@pytest.mark.parametrize(
    ("task", "tfds_name", "stored", "expected"),
    [
        ("c4_en", "c4/en:3.1.0", {"text": "Hello.", "url": "u"}, {"text": "Hello."}),
        (
            "glue_rte",
            "glue/rte:2.0.0",
            {"sentence1": "A.", "sentence2": "B.", "label": np.int64(1)},
            {"inputs": "rte sentence1: A. sentence2: B.", "targets": "not_entailment"},
        ),
        (
            "glue_stsb",
            "glue/stsb:2.0.0",
            {"sentence1": "A.", "sentence2": "B.", "label": np.float32(3.25)},
            {"inputs": "stsb sentence1: A. sentence2: B.", "targets": "3.2"},
        ),
        (
            "wmt14_en_de",
            "wmt14_translate/de-en:1.0.0",
            {"en": "Good.", "de": "Gut."},
            {"inputs": "translate English to German: Good.", "targets": "Gut."},
        ),
    ],
)
def test_a_task_reads_a_local_set_of_its_name(tmp_path, offline, task, tfds_name, stored, expected):
    name, config, version = tfds_name.replace(":", "/").split("/")
    dataset = tf.data.Dataset.from_tensors(stored)
    tfds.dataset_builders.store_as_tfds_dataset(
        name,
        version,
        tfds.features.FeaturesDict({k: spec.dtype for k, spec in dataset.element_spec.items()}),
        {"validation": dataset},
        config=config,
        data_dir=tmp_path,
    )
    found = find_task(task, ["meshtrain_tasks"], str(tmp_path))
    assert list(examples_of(found, "validation", {}, seed=0)) == [expected]


def test_glues_metrics():
    yes, no = "duplicate", "not_duplicate"
    assert glue.f1([yes, yes, no, no], [yes, "?", no, no]) == pytest.approx({"f1": 2 / 3})
    assert glue.matthews([yes, no], [no, yes]) == {"matthews": -1}
    assert glue.correlations(["1.0", "2.0", "5.0"], ["?", "0.2", "0.4"])[
        "spearman"
    ] == pytest.approx(1)
