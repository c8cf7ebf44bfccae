"""`mt.train` and `mt.load`, against the command and against transformers."""

import concurrent.futures
import logging
import os
import pathlib
import signal
import subprocess
import sys

import gin
import jax
import numpy as np
import pytest

import meshtrain as mt
from tests.helpers import TINY, saved_arrays, sentences, write_lines
from tests.pretrained.comparison import relative_error, their_logits
from tests.pretrained.random_models import save_model

IDS = [3 + (7 * i) % 15 for i in range(9)]


@gin.configurable
def callers_function(value=0):
    return value


def global_settings():
    logger = logging.getLogger("meshtrain")
    return (
        dict(os.environ),
        list(sys.path),
        dict(jax.config.values),
        gin.config_str(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        (logger.level, logger.propagate, list(logger.handlers), list(logging.root.handlers)),
    )


@pytest.mark.slow
def test_a_run_from_python_is_loaded_on_other_devices_and_changes_no_setting(cli, monkeypatch):
    logger = logging.getLogger("meshtrain")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "level", logging.NOTSET)
    monkeypatch.delenv("EPATH_USE_TF")
    file = pathlib.Path(write_lines("a.txt", sentences(200)))
    settings = TINY | {"NUM_LAYERS": 1, "VOCAB_SIZE": 64, "TRAIN_FILE": file, "EVAL_FILE": file}
    settings |= {"TASK_FEATURE_LENGTHS": {"targets": np.int64(16)}, "MAX_EVAL_EXAMPLES": 8}
    gin.clear_config()
    gin.bind_parameter("callers_function.value", 7)
    before = global_settings()
    first = mt.train(["configs/lm.gin"], model_dir="run", TRAIN_STEPS=2, **settings)
    assert (first["step"], first["split"], first["examples"]) == (2, "eval", 8)
    assert global_settings() == before

    mesh = {"MESH_SHAPE": "batch:1,model:2", "devices": 2}
    cli("--model_dir=run", TRAIN_STEPS=3, MAX_DECODE_LENGTH=5, **mesh)
    prompts = f"--input_file={write_lines('b.txt', ['the cat', 'a'])}"
    expected = [
        row["prediction"]
        for row in cli("--model_dir=run", "--mode=predict", prompts, devices=2).rows
    ]
    gin.bind_parameter("callers_function.value", 8)
    before = global_settings()
    model, earlier = mt.load("run"), mt.load("run/checkpoints/2")
    assert (model.step, earlier.step) == (3, 2)
    assert model.predict(["the cat", "a"]) == expected
    np.testing.assert_array_equal(
        earlier.variables["embedding"], saved_arrays("run", 2)["embedding"]
    )
    assert (global_settings(), callers_function()) == (before, 8)


def test_a_public_model_gives_transformers_logits_and_scores(cli):
    _, theirs, tokenizer = save_model("saved", "llama")
    model = mt.load("saved")
    logits = model.logits([IDS, IDS[:4]])
    assert logits.shape == (2, 9, 20)
    assert relative_error(logits[0], their_logits(theirs, IDS)) < 1e-5
    assert relative_error(logits[1, :4], their_logits(theirs, IDS[:4])) < 1e-5

    ids = tokenizer("the cat sat")["input_ids"]
    expected = float(jax.nn.log_softmax(their_logits(theirs, ids))[1, ids[2]])
    assert model.score(["the cat"], [" sat"]) == pytest.approx([expected], rel=1e-5)
    assert model.predict([]) == []
    for call, message in [
        (lambda: model.predict("the cat"), "give a list"),
        (lambda: model.score(["a", "b"], ["c"]), "2 target"),
        (lambda: model.logits([5, 17]), "rows of ids"),
        (lambda: model.logits([[5, 99]]), "holds 99"),
        (lambda: mt.load("saved", step=3), "has no config.gin"),
    ]:
        with pytest.raises(mt.UserError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "bert"])
def test_an_encoder_gives_transformers_logits(cli, family):
    _, theirs, _ = save_model("saved", family)
    targets = {"targets": [IDS[::-1]]} if family == "t5" else {}
    (logits,) = mt.load("saved").logits([IDS], **targets)
    assert relative_error(logits, their_logits(theirs, IDS)) < 1e-5


@pytest.mark.slow
def test_a_model_of_arrays_trains_in_a_thread_and_predicts(cli):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        settings = {"MIXTURE_OR_TASK_NAME": "synthetic", "TRAIN_STEPS": 2}
        assert pool.submit(mt.train, "configs/mnist.gin", "run", **settings).result()["step"] == 2
    assert mt.load("run").predict([{"image": np.zeros((28, 28))}])[0] in range(10)


@pytest.mark.slow
def test_importing_meshtrain_imports_nothing_heavy():
    code = (
        "import sys, meshtrain; print({'tensorflow', 'orbax.checkpoint', 'torch'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
