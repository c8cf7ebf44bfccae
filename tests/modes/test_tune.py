import json
import pathlib
import shlex

import pytest
from numpy.testing import assert_allclose

from meshtrain.lowering.kernels.splash import Splash
from meshtrain.lowering.recipes import Recipe, recipes
from meshtrain.training.run import tuning
from meshtrain.training.step.train_step import TrainStep
from tests.helpers import TINY, losses, make_experiment, make_run, snapshot
from tests.pretended_gpu import pretend
from tests.processes import finish

TOY, LM = "--gin_file=configs/toy.gin", "--gin_file=configs/lm.gin"
STEPS = {"TRAIN_STEPS": 2, "LOG_PERIOD": 1, "DATA_SHARDS": 1}
SMALL_LM = TINY | STEPS | {"MIXTURE_OR_TASK_NAME": "synthetic", "MAX_EVAL_EXAMPLES": 8}


@pytest.fixture(autouse=True)
def _brief_rounds(monkeypatch):
    monkeypatch.setattr(tuning, "_MOST_STEPS_A_ROUND", 2)


def tuned(folder="tuned"):
    return json.loads(pathlib.Path(folder, "tune.json").read_text())


def tune(cli, *flags, **settings):
    return cli(*flags, "--mode=tune", "--model_dir=tuned", **settings)


def advice(out):
    """The flags of the command that it printed last."""
    return shlex.split(out.splitlines()[-1])[1:]


def let_win(monkeypatch, words):
    """Makes each candidate with these words in its name the fastest so far."""
    measure = tuning.Tuner._measure

    def rigged(tuner, candidate, run):
        measure(tuner, candidate, run)
        candidate.step_seconds = 0.5 ** sum(word in candidate.name for word in words)

    monkeypatch.setattr(tuning.Tuner, "_measure", rigged)


def test_the_fastest_plan_is_written_and_trains_as_one_device_does(cli):
    out = tune(cli, TOY, devices=4, **STEPS, TUNE_SECONDS=900).out
    best, *others = tuned()["candidates"]
    assert len({(x["mesh_shape"], x["layout"], x["storage_layout"]) for x in others}) >= 3
    assert 0 < best["measured_step_seconds"] <= min(x["measured_step_seconds"] for x in others)
    assert "MFU" in out

    assert best["layout"] in cli(*advice(out), devices=4).err
    cli(TOY, "--model_dir=one", **STEPS)
    assert_allclose([losses("tuned"), best["losses"]], [losses("one")] * 2, atol=1e-5)


@pytest.mark.slow
def test_a_winning_kernel_and_recipe_are_in_the_plan(cli, monkeypatch):
    let_win(monkeypatch, ["+ plain", "a loop"])
    long_rows = {"TASK_FEATURE_LENGTHS": {"targets": 640}, "BATCH_SIZE": 1}
    tune(cli, LM, **SMALL_LM | long_rows, MESH_SHAPE="batch:1")
    assert tuned()["candidates"][0]["kernels"] == ["plain"]
    parallelism = make_experiment("configs/lm.gin", "tuned/plan.gin").parallelism
    assert (parallelism.attention, parallelism.unroll) == ("plain", False)


def test_what_the_user_has_chosen_stays(cli):
    chosen = {"MESH_SHAPE": "batch:2", "ATTENTION_KERNEL": "plain", "Parallelism.unroll": True}
    tune(cli, LM, devices=2, **SMALL_LM, **chosen)
    (only,) = tuned()["candidates"]
    assert (only["mesh_shape"], only["kernels"]) == ("batch:2", ["plain"])


@pytest.mark.slow
def test_a_fast_candidate_with_another_loss_is_rejected(cli, monkeypatch):
    step = TrainStep.__call__

    def wrong_on_a_model_axis(self, state, batch):
        state, metrics = step(self, state, batch)
        is_split = self._lowering.layout.ways_of("batch") < 2
        return state, metrics | {"loss": metrics["loss"] * (1.01 if is_split else 1)}

    monkeypatch.setattr(TrainStep, "__call__", wrong_on_a_model_axis)
    out = tune(cli, TOY, devices=2).out
    sound, rejected = (
        {"batch:" in x["layout"] for x in tuned()[k]} for k in ("candidates", "rejected")
    )
    assert len(sound) == len(rejected) == 1
    assert sound != rejected
    assert "its loss is" in out


def test_one_plan_is_timed_however_short_the_time(cli):
    out = tune(cli, TOY, devices=2, TUNE_SECONDS=0.001).out
    assert len(tuned()["candidates"]) == 1
    assert tuned()["skipped"]
    assert "TUNE_SECONDS left no time for: plan 2" in out
    assert "is for one mesh" in tune(cli, TOY, MESH_DEVICES=[0], status=2).err
    assert "the mode is tune" in cli(TOY, TUNE_SECONDS=5, status=2).err


def test_tuning_leaves_a_run_as_it_was(cli):
    cli(TOY, "--model_dir=tuned", **STEPS)
    before = snapshot("tuned")
    out = tune(cli, TUNE_SECONDS=0.001).out
    after = snapshot("tuned")
    assert {path.name for path in after.keys() - before.keys()} == {"tune.json", "plan.gin"}
    assert before.items() <= after.items()
    cli(*advice(out), TRAIN_STEPS=3)
    assert len(losses("tuned")) == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gradient_that_is_not_finite_is_a_fault(cli, monkeypatch, dtype):
    step = TrainStep.__call__

    def with_nan(self, state, batch):
        state, metrics = step(self, state, batch)
        return state, metrics | {"gradient_norm": metrics["gradient_norm"] * float("nan")}

    monkeypatch.setattr(TrainStep, "__call__", with_nan)
    error = tune(cli, TOY, MESH_SHAPE="batch:1", ACTIVATION_DTYPE=dtype, status=2).err
    assert "its gradient norm is nan" in error


def test_a_run_whose_length_is_not_yet_known_can_be_tuned(cli):
    schedule = {"LEARNING_RATE_DECAY": "wsd", "DECAY_STEPS": 2000, "TRAIN_TOKENS": 10**9}
    tune(cli, LM, **TINY, **schedule, MIXTURE_OR_TASK_NAME="synthetic", TUNE_SECONDS=0.001)
    assert tuned()["candidates"]


def test_a_recipe_that_the_compiler_refuses_is_rejected(cli, monkeypatch):
    monkeypatch.setattr(tuning, "recipes", lambda *_: [Recipe("gone", {"xla_gone": 1})])
    tune(cli, TOY, MESH_SHAPE="batch:1")
    assert "xla_gone" in tuned()["rejected"][0]["fault"]
    assert "xla_gone" not in pathlib.Path("tuned/plan.gin").read_text()


@pytest.mark.parametrize(
    ("kind", "name"),
    [("TPU v6 lite", "SparseCore"), ("TPU v5p", "blocks of 2,048"), ("TPU7x", "fused")],
)
def test_each_tpu_has_its_recipes(monkeypatch, kind, name):
    monkeypatch.setattr("meshtrain.training.run.run.try_kernels", lambda lowering: None)
    pretend(monkeypatch, "tpu", kind)
    lowering = make_run("configs/lm.gin", **TINY, TASK_FEATURE_LENGTHS={"targets": 2048}).lowering
    offload, *others = recipes(lowering, offloads=True)
    assert "offload" in offload.name
    assert others == recipes(lowering, offloads=False)
    assert any(name in recipe.name for recipe in others)


def test_a_winning_splash_block_and_option_can_be_read_back(cli, monkeypatch):
    splash, options = Splash(block=256), {"xla_cpu_enable_fast_min_max": True}
    monkeypatch.setattr(tuning, "recipes", lambda *_: [Recipe("r", options, {"attention": splash})])
    let_win(monkeypatch, ["+ r"])
    tune(cli, TOY, MESH_SHAPE="batch:1")
    monkeypatch.setattr(tuning, "recipes", lambda *_: [])
    tune(cli, TOY, "--gin_file=tuned/plan.gin")  # A second plan keeps what the first one found.
    parallelism = make_experiment("configs/toy.gin", "tuned/plan.gin").parallelism
    assert (parallelism.attention, parallelism.compiler_options) == (splash, options)


@pytest.mark.slow
def test_two_hosts_tune_together(cli):
    finish(2, TOY, "--cpu_devices=1", "--mode=tune", "--model_dir=tuned", **STEPS)
    cli(TOY, **STEPS)
    assert len(tuned()["candidates"]) > 1
    for candidate in tuned()["candidates"]:
        assert_allclose(candidate["losses"], losses("runs/toy"), atol=1e-5)
