import math

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.helpers import assert_same_run, collectives, make_run, metrics, write_lines
from tests.processes import hosts


def test_images_sorted_by_label_are_shuffled_learned_and_predicted(cli):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(4), 100)
    images = rng.integers(0, 100, (400, 4, 4)) + 100 * (np.arange(4) == labels[:, None, None])
    np.savez("sorted.npz", image=np.uint8(images), label=labels)
    np.savez("unlabelled.npz", image=np.uint8(images[::40]))
    labels[:3] = 3
    np.savez("held.npz", image=np.uint8(images), label=labels)
    settings = {"IMAGE_SHAPE": [4, 4, 1], "HIDDEN_SIZE": 0, "BATCH_SIZE": 16, "LEARNING_RATE": 0.3}
    files = {"TRAIN_FILE": "sorted.npz", "EVAL_FILE": "held.npz", "EVAL_BATCH_SIZE": 64}
    # Half an epoch, which unshuffled would show only two of the labels.
    cli("--gin_file=configs/mnist.gin", "--model_dir=run", **settings, **files, TRAIN_STEPS=12)
    assert metrics("run", "eval")[0]["accuracy"] == 397 / 400
    rows = cli("--model_dir=run", "--mode=predict", "--input_file=unlabelled.npz", devices=4).rows
    assert rows == [{"inputs": i, "prediction": i * 40 // 100} for i in range(10)]


def test_auc_is_over_the_whole_set(cli):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 9, (150, 39))
    labels = (values[:, 20] + rng.normal(size=150) > 4).astype(int)
    lines = ["\t".join(map(str, row)) for row in values]
    clicks = write_lines("clicks.tsv", map("{}\t{}".format, labels, lines))
    sizes = {"VOCAB_SIZE": 1000, "EMBEDDING_SIZE": 2, "HIDDEN_SIZES": [4], "BATCH_SIZE": 16}
    files = {"TRAIN_FILE": clicks, "EVAL_FILE": clicks}
    cli("--gin_file=configs/wide_deep.gin", "--model_dir=run", **sizes, **files, TRAIN_STEPS=30)
    bare = write_lines("bare.tsv", lines)
    rows = cli("--model_dir=run", "--mode=predict", f"--input_file={bare}").rows
    assert [row["inputs"] for row in rows] == lines
    auc = metrics("run", "eval")[0]["auc"]
    assert auc == pytest.approx(roc_auc_score(labels, [row["prediction"] for row in rows]))
    assert auc > 0.8


def test_a_split_table_is_never_gathered():
    run = make_run(
        "configs/wide_deep.gin", devices=8, BATCH_SIZE=16000, MESH_SHAPE="batch:2,model:4"
    )
    compiled = run.train_step.lower().compile()
    assert "[200000" not in compiled.as_text()
    assert max(map(math.prod, collectives(compiled, "all-gather")), default=0) <= 16000 * 39


def test_with_no_network_a_download_fails_at_once_and_names_the_offline_way(cli, offline):
    error = cli("--gin_file=configs/mnist.gin", "--tfds_data_dir=empty", status=2).err
    assert "mnist is not in" in error
    assert "ProxyError" in error
    assert "TRAIN_FILE" in error


def test_a_loss_must_be_reduced_and_a_batch_must_divide(cli):
    toy = "--gin_file=configs/toy.gin"
    assert "'batch_mean' or 'sum'" in cli(toy, status=2, LOSS_REDUCTION="none").err
    assert "such as 63 or 66" in cli(toy, status=2, devices=3).err


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"image": np.zeros((99, 28, 28), "float32")}, "must hold the same kind of example"),
        ({"label": np.arange(99) // 9}, "b.npz: the data's label holds 10"),
    ],
)
def test_every_file_and_example_is_checked_before_training(cli, second, message):
    arrays = {"image": np.zeros((99, 28, 28), "uint8"), "label": np.arange(99) % 10}
    np.savez("a.npz", **arrays)
    np.savez("b.npz", **arrays | second)
    assert message in cli("--gin_file=configs/mnist.gin", status=2, TRAIN_FILE="a.npz,b.npz").err


@pytest.mark.slow
def test_the_process_ends_while_data_is_still_being_read_ahead(tmp_path):
    np.savez(tmp_path / "a.npz", image=np.zeros((20, 28, 28), "uint8"), label=np.arange(20) % 10)
    flags = "--gin_file=configs/mnist.gin", "--mode=inspect_data"
    with hosts(1, *flags, TRAIN_FILE=tmp_path / "a.npz") as (host,):
        host.ends_with(0, "1024 examples", seconds=120)


@pytest.mark.slow
def test_an_npz_trains_and_resumes_where_tensorflow_cannot_be_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(0, 256, (50, 28, 28), "uint8")
    np.savez("a.npz", image=images, label=np.arange(50) % 10)
    write_lines("tensorflow.py", ["raise SystemExit('TensorFlow was imported')"])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    settings = {"TRAIN_FILE": "a.npz", "BATCH_SIZE": 16, "HIDDEN_SIZE": 4, "LOG_PERIOD": 1}
    settings |= {"LEARNING_RATE_DECAY": "constant"}
    for folder, steps in ("unbroken", 8), ("resumed", 3), ("resumed", 8):
        flags = "--gin_file=configs/mnist.gin", f"--model_dir={folder}"
        with hosts(1, *flags, **settings, TRAIN_STEPS=steps) as (host,):
            host.ends_with(0, f"Trained to step {steps}")
    assert_same_run("resumed", "unbroken", 8)
