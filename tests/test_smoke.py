"""One pass over what the quickstart leaves out and a new JAX is most likely to break."""

import pathlib

import pytest
from numpy.testing import assert_allclose

from tests.helpers import TINY, losses, sentences, write_lines
from tests.processes import finish

pytestmark = [pytest.mark.smoke, pytest.mark.slow]


def test_two_hosts_train_as_one_device_does_and_it_resumes_their_run(cli):
    lm = "--gin_file=configs/lm.gin"
    settings = TINY | {
        "TRAIN_FILE": write_lines("text.txt", sentences(80)),
        "VOCAB_SIZE": 64,
        "TASK_FEATURE_LENGTHS": {"targets": 32},
        "DATA_SHARDS": 2,
        "WARMUP_STEPS": 0,
        "LOG_PERIOD": 1,
    }
    layout = {"MESH_SHAPE": "batch:-1,model:1", "STORAGE_LAYOUT": "d_model:batch", "REMAT": "full"}
    finish(2, lm, "--model_dir=two", "--cpu_devices=2", TRAIN_STEPS=2, **settings | layout)
    cli("--model_dir=two", TRAIN_STEPS=4, MICROBATCHES=2)
    cli(lm, "--model_dir=one", TRAIN_STEPS=4, **settings)
    assert len(losses("two")) == 4
    assert_allclose(losses("two"), losses("one"), atol=1e-4)

    cli("--model_dir=two", "--mode=export", "--export_dir=exported")
    assert list(pathlib.Path("exported").glob("*.safetensors"))
