import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from meshtrain import UserError
from meshtrain.data.seqio.tasks import examples_of, find_task
from meshtrain_tasks import glue


@pytest.mark.parametrize(
    ("task", "tfds_name", "stored", "expected"),
    [
        ("c4_en", "c4/en:3.0.1", {"text": "Hello.", "url": "u"}, {"text": "Hello."}),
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


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("c4_en", "c4/en, .* Copy the prepared gs://.*/c4/en/3.0.1 there"),
        ("wmt14_en_cs", "by hand.*manual: data-plaintext-format.0.tar, .*9.tar from http://ufal"),
        ("wmt14_hi_en", "by hand.*manual: hindencorp0.1.gz from http://ufal"),
        ("wmt14_en_ru", "by hand.*manual: 1mcorpus.zip from https://translate.yandex"),
        ("wmt14_en_fr", "cannot be downloaded .ProxyError"),
    ],
)
def test_a_set_that_is_not_there_says_how_to_get_it(tmp_path, offline, task, message):
    with pytest.raises(UserError, match=message):
        find_task(task, ["meshtrain_tasks"], str(tmp_path))


def test_a_file_that_was_downloaded_by_hand_is_not_asked_for(tmp_path, offline):
    (tmp_path / "downloads/manual").mkdir(parents=True)
    (tmp_path / "downloads/manual/1mcorpus.zip").touch()
    with pytest.raises(UserError, match=r"cannot be downloaded \(ProxyError"):
        find_task("wmt14_en_ru", ["meshtrain_tasks"], str(tmp_path))


def test_glues_metrics():
    yes, no = "duplicate", "not_duplicate"
    assert glue.f1([yes, yes, no, no], [yes, "?", no, no]) == pytest.approx({"f1": 2 / 3})
    assert glue.matthews([yes, no], [no, yes]) == {"matthews": -1}
    assert glue.correlations(["1.0", "2.0", "5.0"], ["?", "0.2", "0.4"])[
        "spearman"
    ] == pytest.approx(1)
