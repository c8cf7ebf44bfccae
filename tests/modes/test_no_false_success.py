"""A command that ends well has done what it was asked."""

import dataclasses
import pathlib
import shutil

import gin
import pytest

import meshtrain as mt
from meshtrain.models import Attention, FeedForward
from tests.helpers import TINY, metrics, saved_steps, sentences, write_lines

LM = "--gin_file=configs/lm.gin"
SMALL = TINY | {"VOCAB_SIZE": 64, "TASK_FEATURE_LENGTHS": {"targets": 16}, "TRAIN_STEPS": 1}


@pytest.fixture
def settings(cli):
    settings = SMALL | {"TRAIN_FILE": write_lines("a.txt", sentences(40))}
    cli(LM, "--model_dir=run", **settings, **{"Transformer.rotary_base": 50})
    return settings | {"Transformer.rotary_base": 50}


def test_a_finished_run_refuses_settings_that_it_would_ignore(cli, settings):
    def again(status, **changes):
        return cli(LM, "--model_dir=run", status=status, **settings | changes).err

    assert "at step 1 already" in again(0)
    assert "at step 1 already" in again(0, LOG_PERIOD=7, MESH_SHAPE="batch:1", REMAT="full")
    assert "at step 1 already" in cli("--model_dir=run").err
    assert "LEARNING_RATE: 0.003 as saved, 0.1 now" in again(2, LEARNING_RATE=0.1)
    assert "adamw.b1: 0.9 as saved, 0.5 now" in again(2, **{"adamw.b1": 0.5})
    assert "EVAL_FILE: None as saved" in again(2, EVAL_FILE="a.txt")
    assert "TRAIN_FILE: " in again(2, TRAIN_FILE=write_lines("b.txt", sentences(9)))
    with pytest.raises(mt.UserError, match="WARMUP_STEPS: 100 as saved, 3 now"):
        mt.train("configs/lm.gin", model_dir="run", **settings, WARMUP_STEPS=3)

    write_lines("a.txt", sentences(41))
    assert "training data: 40 examples" in again(2)
    pathlib.Path("a.txt").unlink()
    assert "at step 1 already" in again(0)


def test_a_finished_run_refuses_an_earlier_end_and_other_first_weights(cli, settings):
    def again(status, **changes):
        return cli(LM, "--model_dir=next", status=status, **settings | changes).err

    settings |= {"TRAIN_STEPS": 2}
    again(0, INITIAL_CHECKPOINT_PATH="run")
    assert "TRAIN_STEPS would end it at step 1" in again(2, TRAIN_STEPS=1)
    shutil.copytree("run", "elsewhere/run")
    assert "INITIAL_CHECKPOINT_PATH: " in again(2, INITIAL_CHECKPOINT_PATH="elsewhere/run")
    shutil.rmtree("run")
    assert "at step 2 already" in again(0, INITIAL_CHECKPOINT_PATH="elsewhere/run")


def test_first_weights_are_neither_erased_nor_given_another_meaning(cli, settings):
    pathlib.Path("link").symlink_to("run/checkpoints/1")
    for source in "run", "run/checkpoints/1", "link":
        flags = LM, "--model_dir=run", "--start_over"
        err = cli(*flags, status=2, INITIAL_CHECKPOINT_PATH=source, **settings).err
        assert "--start_over would remove" in err
    assert saved_steps("run") == [1]

    del settings["Transformer.rotary_base"]
    err = cli(LM, "--model_dir=new", status=2, INITIAL_CHECKPOINT_PATH="run", **settings).err
    assert "was trained with Transformer.rotary_base = 50, and the default here is 10000" in err


def test_predictions_keep_the_other_columns(cli, settings):
    write_lines("a.csv", ["id,question,prediction", "007,the cat,old"])
    flags = "--model_dir=run", "--mode=predict", "--input_file=a.csv"
    (row,) = cli(*flags, INPUTS_COLUMN="question", MAX_DECODE_LENGTH=1).rows
    assert isinstance(row.pop("prediction"), str)
    assert row == {
        "id": "007",
        "question": "the cat",
        "inputs": "the cat",
        "input_prediction": "old",
    }


@gin.register
@dataclasses.dataclass(frozen=True)
class Unweighted(mt.Model):
    def features(self):
        return {"x": mt.Feature("inputs:4")}

    def loss(self, batch):
        error = mt.square(mt.layers.dense(batch["x"], [], name="linear"))
        mt.add_loss("squared_error", error, mt.zeros_like(error))


def test_a_loss_with_no_weight_is_null(cli):
    err = cli("--gin_file=configs/toy.gin", MODEL="@Unweighted()", TRAIN_STEPS=1).err
    assert "nothing to learn" in err
    assert [metrics("runs/toy", split)[0]["loss"] for split in ("train", "eval")] == [None, None]


def with_the_token_before(x):
    return x + mt.shift(x, 1, x.shape[-2], wrap=False)


@gin.register
@dataclasses.dataclass(frozen=True)
class SmearedKeys(Attention):
    def keys(self, x, config):
        return super().keys(with_the_token_before(x), config)


@gin.register
@dataclasses.dataclass(frozen=True)
class SmearedFeedForward(FeedForward):
    def __call__(self, x, d_ff, dense, config):
        return super().__call__(with_the_token_before(x), d_ff, dense, config)


@gin.register
@dataclasses.dataclass(frozen=True)
class DoubledKeys(Attention):
    def keys(self, x, config):
        return 2 * super().keys(x, config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "field", "part", "status"),
    [
        ("lm", "attention", "SmearedKeys", 2),
        ("t5", "mlp", "SmearedFeedForward", 2),
        ("lm", "attention", "DoubledKeys", 0),
        ("t5", "attention", "DoubledKeys", 0),
    ],
)
def test_a_part_that_mixes_tokens_cannot_decode(cli, config, field, part, status):
    model = {f"Transformer.{field}": f"@{part}()", "ACTIVATION_DTYPE": "bfloat16"}
    data = {"MIXTURE_OR_TASK_NAME": "synthetic", "TRAIN_STEPS": 1}
    cli(f"--gin_file=configs/{config}.gin", "--model_dir=run", **TINY, **model, **data)
    prompts = write_lines("prompts.txt", ["17 4 9"])
    result = cli("--model_dir=run", "--mode=predict", f"--input_file={prompts}", status=status)
    assert (f"since {part} gives a token another value" in result.err) == bool(status)
