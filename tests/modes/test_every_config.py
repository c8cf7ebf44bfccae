"""Every shipped config, shrunk, trains, resumes, evaluates and predicts on 1 device and on 8."""

import pathlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.helpers import losses, sentences, write_lines

GIN = pathlib.Path(__file__).parents[2] / "gin"
TEXT = {"NUM_LAYERS": 1, "D_MODEL": 16, "NUM_HEADS": 2, "D_FF": 16, "VOCAB_SIZE": 160}
WRITES = TEXT | {"MAX_DECODE_LENGTH": 3}
IMAGES = {"IMAGE_SHAPE": [4, 4, 1]}
CLICKS = {"VOCAB_SIZE": 64, "EMBEDDING_SIZE": 2, "HIDDEN_SIZES": [4]}
SHRUNK = {
    "bert": ("text.txt", TEXT),
    "bert_classifier": ("pairs.tsv", TEXT),
    "t5": ("text.txt", WRITES),
    "lm": ("pairs.tsv", WRITES | {"METRICS": []}),
    "moe": ("text.txt", WRITES),
    "toy": ("arrays.npz", {}),
    "mnist": ("arrays.npz", IMAGES),
    "mnist_rnn": ("arrays.npz", IMAGES),
    "vgg": ("arrays.npz", IMAGES | {"WIDTH": 0.02}),
    "resnet": ("arrays.npz", IMAGES | {"WIDTHS": [2, 4]}),
    "unet3d": ("volumes.npz", {"VOLUME_SHAPE": [4, 4, 4], "WIDTHS": [2, 2]}),
    "wide_deep": ("clicks.tsv", CLICKS),
    "wide_deep_table_mesh": ("clicks.tsv", CLICKS),
}


def write_data():
    rng, labels = np.random.default_rng(0), np.arange(11) % 2
    write_lines("text.txt", [f"{line} [MASK]" for line in sentences(11)])
    write_lines("pairs.tsv", ["inputs\ttargets", *map("{}\t{}".format, sentences(11), labels)])
    write_lines("clicks.tsv", ["\t".join(map(str, row)) for row in rng.integers(0, 2, (11, 40))])
    np.savez("arrays.npz", x=rng.random((11, 16)), image=rng.random((11, 4, 4)), label=labels)
    np.savez("volumes.npz", image=rng.random((11, 4, 4, 4)), label=rng.random((11, 4, 4, 4)) > 0.5)


def test_none_is_left_out():
    methods = {"dpo", "grpo", "distill"}  # These are in tests/methods/test_everywhere.py.
    # benchmark_lm is lm at other sizes.
    assert set(SHRUNK) | methods | {"benchmark_lm"} == {
        path.stem for path in GIN.glob("configs/*.gin")
    }


@pytest.mark.slow
@pytest.mark.parametrize("config", SHRUNK)
def test_a_config_works_alike_on_one_device_and_on_eight(cli, config):
    write_data()
    data, settings = SHRUNK[config]
    settings = settings | {"TRAIN_FILE": data, "EVAL_FILE": data, "BATCH_SIZE": 8, "DATA_SHARDS": 1}
    settings |= {"LEARNING_RATE_DECAY": "constant", "LOG_PERIOD": 1}
    predictions = []
    for devices in (1, 8):
        run = f"--model_dir=on_{devices}"
        cli(f"--gin_file=configs/{config}.gin", run, devices=devices, **settings, TRAIN_STEPS=1)
        assert "Resuming from step 1" in cli(run, devices=devices, TRAIN_STEPS=2).err
        (row,) = cli(run, "--mode=eval", devices=devices).rows
        assert row["examples"] == 11
        rows = cli(run, "--mode=predict", f"--input_file={data}", devices=devices).rows
        predictions.append([row["prediction"] for row in rows])
    for split in ("train", "eval"):
        assert_allclose(losses("on_8", split), losses("on_1", split), atol=1e-4)
    assert len(predictions[0]) == 11
    if isinstance(predictions[0][0], str):
        assert predictions[0] == predictions[1]
    else:
        assert_allclose(*predictions, atol=1e-4)
