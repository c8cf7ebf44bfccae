import pathlib

import pytest

MODELS = """
import itertools, gin, jax.numpy as jnp, meshtrain as mt

calls = itertools.count()

@gin.register
class Faulty(mt.Model):
    def __init__(self, fault: str):
        self.fault = fault

    def features(self):
        return {"x": mt.Feature("io:4")}

    def loss(self, batch):
        y = mt.layers.dense(batch["x"], "hidden:8", activation=mt.relu)
        if self.fault == "forward":
            y = mt.log(y - 1)
        if self.fault == "backward":
            y = mt.sqrt(y - y)
        if self.fault == "impure":
            y = mt.jax_operation(lambda array: array * next(calls), [y], y.shape)
        mt.add_loss("size", mt.square(y))

@gin.register
class FaultyStack(Faulty):
    def loss(self, batch):
        def layer(x):
            y = x * mt.get_variable("scale", "io:4")
            if self.fault == "forward":
                return mt.log(y - 100)
            return mt.sqrt(y - y)

        mt.add_loss("size", mt.square(mt.repeat(layer, batch["x"], mt.Dimension("layers", 2))))
"""


def faulty(fault):
    pathlib.Path("faulty.py").write_text(MODELS)
    settings = ["MODEL=@Faulty()", f"Faulty.fault={fault}", "LAYOUT=batch:batch,hidden:model"]
    flags = ["--gin_file=configs/toy.gin", "--module_import=faulty"]
    return [*flags, *(f"--gin.{setting}" for setting in settings)]


def test_check_passes_a_sound_model_and_lists_its_collectives(cli):
    out = cli(*faulty("none"), "--mode=check", devices=4, MESH_SHAPE="batch:2,model:2").out
    assert "gradient of dense/kernel" in out
    assert "all-reduce" in out
    assert not pathlib.Path("runs").exists()


def test_check_fails_a_model_that_differs(cli):
    result = cli(*faulty("impure"), "--mode=check", devices=2, status=1)
    assert "gradient of dense/kernel  MISMATCH" in result.out


@pytest.mark.parametrize(
    ("fault", "culprit"),
    [("forward", "log [batch=64, hidden=8] (faulty.py:17)"), ("backward", "(faulty.py:19)")],
)
def test_the_first_nan_is_traced_to_its_line(cli, fault, culprit):
    assert culprit in cli(*faulty(fault), devices=2, status=1, DEBUG_NANS=True).err


@pytest.mark.parametrize(
    ("fault", "microbatches", "culprit"),
    [
        ("forward", 1, "log [batch=64, io=4] (faulty.py:30)"),
        ("forward", 2, "log [batch=32, io=4] (faulty.py:30)"),
        ("backward", 2, "(faulty.py:31)"),
    ],
)
def test_the_first_nan_is_traced_inside_a_pipeline(cli, fault, microbatches, culprit):
    pathlib.Path("faulty.py").write_text(MODELS)
    flags = "--gin_file=configs/toy.gin", "--module_import=faulty"
    model = {"MODEL": "@FaultyStack()", "FaultyStack.fault": fault}
    pipeline = {"MESH_SHAPE": "stage:2", "LAYOUT": "layers:stage", "MICROBATCHES": microbatches}
    assert culprit in cli(*flags, **model, **pipeline, devices=2, status=1, DEBUG_NANS=True).err
