"""A user's method, with frozen models and work on the host, against transformers."""

import dataclasses
import json
import pathlib
import shutil
import sys

import gin
import numpy as np
import pytest
import safetensors.numpy
import torch

import meshtrain as mt
from tests.helpers import assert_same_run, losses, metrics, saved_arrays, write_lines
from tests.pretrained.comparison import load, relative_error, their_logits
from tests.pretrained.random_models import save_model, save_tokenizer

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
TEXT = "the cat sat on the red mat near the old tree"
SGD = {"OPTIMIZER": "@sgd()", "CLIP_NORM": None, "LEARNING_RATE": 0.1, "WARMUP_STEPS": 0}
SGD |= {"LEARNING_RATE_DECAY": "constant", "LOG_PERIOD": 1, "BATCH_SIZE": 4}
SGD |= {"TASK_FEATURE_LENGTHS": {"targets": 16}}


@pytest.fixture
def selective(cli, monkeypatch):
    """Runs the example, with a Llama that learns and a GPT-2 as its reference."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    save_model("student", "llama")
    save_model("reference", "gpt2")
    file = write_lines("a.txt", [TEXT])
    settings = SGD | {"PRETRAINED": "student", "SelectiveLoss.reference": "reference"}
    settings |= {"TRAIN_FILE": file, "EVAL_FILE": file, "DROPOUT_RATE": 0}

    def run(*flags, **changes):
        return cli(f"--gin_file={EXAMPLES}/selective.gin", *flags, **settings | changes)

    return run


def token_losses(model, ids):
    logits = model(torch.tensor([ids])).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")


def test_the_example_is_under_50_lines():
    assert sum(len(x.read_text().splitlines()) for x in EXAMPLES.glob("selective.*")) < 50


@pytest.mark.slow
def test_the_example_takes_pytorchs_step_on_a_mesh_and_exports(cli, selective):
    mesh = {"MESH_SHAPE": "batch:2,model:2", "STORAGE_LAYOUT": "d_model:batch"}
    selective("--model_dir=run", devices=4, **mesh, TRAIN_STEPS=1)
    assert not [name for name in saved_arrays("run", 1) if "reference" in name]
    student, reference = load("lm", "student"), load("lm", "reference")
    ids = [*save_tokenizer("words")(TEXT)["input_ids"], 1]
    ours = token_losses(student, ids)
    is_chosen = ours > token_losses(reference, ids)
    (row,) = metrics("run")
    assert 0 < row["chosen"] == pytest.approx(is_chosen.float().mean().item()) != 1
    assert row["loss"] == pytest.approx(ours[is_chosen].mean().item(), rel=1e-5)

    ours[is_chosen].mean().backward()
    torch.optim.SGD(student.parameters(), lr=0.1).step()
    after = token_losses(student, ids).mean().item()
    assert losses("run", "eval") == pytest.approx([after], rel=1e-4)
    shutil.rmtree("reference")  # An export needs only the model.
    cli("--model_dir=run", "--mode=export", "--export_dir=out", MESH_SHAPE="batch:1,model:1")
    assert relative_error(their_logits(load("lm", "out"), ids), their_logits(student, ids)) < 1e-4


def test_the_planner_counts_a_frozen_models_weights(selective):
    def variable_bytes(folder, **changes):
        plan = {"HARDWARE": "h100-1", "MAX_PLAN_COMPILES": 0, "ACTIVATION_DTYPE": "float32"}
        selective("--mode=plan", f"--model_dir={folder}", **plan, **changes)
        plans = json.loads(pathlib.Path(folder, "plan.json").read_text())
        return plans["plans"][0]["peak_bytes_by_kind"]["variables"]

    save_model("deeper", "gpt2", {"n_layer": 6})
    small, large = (
        safetensors.numpy.load_file(f"{x}/model.safetensors") for x in ("reference", "deeper")
    )
    more = sum(x.nbytes for x in large.values()) - sum(x.nbytes for x in small.values())
    assert (
        variable_bytes("b", **{"SelectiveLoss.reference": "deeper"}) - variable_bytes("a") == more
    )


@pytest.mark.slow
def test_a_resume_reads_the_frozen_model_again_and_refuses_another(cli, selective):
    selective("--model_dir=unbroken", TRAIN_STEPS=4)
    selective("--model_dir=run", TRAIN_STEPS=2)
    cli("--model_dir=run", TRAIN_STEPS=4)
    assert_same_run("run", "unbroken", 4)
    save_model("reference", "gpt2", {"initializer_range": 0.5})
    assert "reference" in cli("--model_dir=run", status=2, TRAIN_STEPS=5).err


def test_a_frozen_model_with_another_tokenizer_is_refused(selective):
    words = pathlib.Path("reference/tokenizer.json")
    words.write_text(words.read_text().replace('"cat"', '"lion"'))
    assert "has another tokenizer than this run" in selective(status=2).err


@gin.register
@dataclasses.dataclass(frozen=True)
class StayClose(mt.Method):
    """Its loss is a weight, made on the host, times the distance from the first weights' logits."""

    returns: str = "weight"

    def frozen_models(self):
        return {"start": None}

    def added_features(self, model):
        return {"weight": mt.Feature()}

    def prepare(self, model, batch):
        return {self.returns: np.full(len(batch["targets"]), batch.step + 1.0)}

    def loss(self, model, batch, start):
        model.loss(batch)
        mt.summary("weight", batch["weight"])
        mt.summary("distance", mt.abs(model.logits(batch) - start.logits(batch)))


@pytest.mark.slow
def test_a_method_works_on_the_host_and_may_freeze_the_first_weights(cli):
    settings = SGD | {"NUM_LAYERS": 1, "D_MODEL": 8, "MIXTURE_OR_TASK_NAME": "synthetic"}
    flags = "--gin_file=configs/lm.gin", "--gin.METHOD=@StayClose()"
    cli(*flags, "--model_dir=run", devices=2, **settings, MICROBATCHES=2, TRAIN_STEPS=2)
    cli("--model_dir=run", TRAIN_STEPS=3)
    assert [row["weight"] for row in metrics("run")] == [1, 2, 3]
    first, second, third = (row["distance"] for row in metrics("run"))
    assert first == 0 < second < third
    error = cli(*flags, status=2, **settings, **{"StayClose.returns": "wieght"}).err
    assert "StayClose.prepare must return weight" in error
