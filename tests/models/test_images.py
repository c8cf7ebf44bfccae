import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from tests.helpers import make_run, metrics


@pytest.mark.parametrize(
    ("depth", "published"),
    [(11, 132_868_840), (13, 133_053_736), (16, 138_365_992), (19, 143_678_248)],
)
def test_vgg_has_torchvisions_size(depth, published):
    sizes = {"DEPTH": depth, "WIDTH": 1, "IMAGE_SHAPE": [224, 224, 3], "NUM_CLASSES": 1000}
    variables = make_run("configs/vgg.gin", **sizes).lowering.graph.trainable_variables
    # There each convolution has a bias too, which batch norm cancels.
    biases = sum(v.shape.size for v in variables if v.name.endswith("batch_norm/bias"))
    assert sum(v.shape.size for v in variables) + biases == published


def test_mnist_reads_tfds_by_default(cli, offline):
    labels = np.arange(40) % 2
    images = np.uint8(255 * labels[:, None, None, None] * np.ones((28, 28, 1)))
    data = tf.data.Dataset.from_tensor_slices({"image": images, "label": labels})
    features = {"image": tfds.features.Image(shape=(28, 28, 1)), "label": tf.int64}
    splits = {"train": data.take(40), "test": data.take(7)}
    tfds.dataset_builders.store_as_tfds_dataset(
        "mnist", "3.0.1", tfds.features.FeaturesDict(features), splits, data_dir="tfds"
    )
    cli("--gin_file=configs/mnist.gin", "--tfds_data_dir=tfds", TRAIN_STEPS=10, DATA_SHARDS=1)
    (row,) = metrics("runs/mnist", "eval")
    assert (row["examples"], row["accuracy"]) == (7, 1)
