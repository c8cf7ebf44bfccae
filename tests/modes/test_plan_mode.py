import json
import pathlib
import re
import subprocess
import sys

import pytest
from numpy.testing import assert_allclose

from meshtrain.lowering.collectives import collectives
from meshtrain.planning.hardware.compiler import Verdict
from meshtrain.training.run import solving
from tests.helpers import losses, make_experiment, make_run, slow

TOY = "--gin_file=configs/toy.gin"


def planned(folder="runs/toy"):
    return json.loads(pathlib.Path(folder, "plan.json").read_text())


def test_a_plan_is_compiled_and_can_be_passed_back(cli):
    out = cli(TOY, "--mode=plan", devices=6, MESH_SHAPE="auto", BATCH_SIZE=48).out
    best, *others = planned()["plans"]
    assert planned()["parameters"] == 6288
    assert best["fits"]
    assert best["compiled_peak_bytes"] > 0
    assert all(plan["estimate_only"] for plan in others)
    assert [plan["is_own"] for plan in (best, *others)].count(True) == 1
    assert "fits: compiled" in out
    assert re.search(r"(Plan 2|at its default) takes .*: .* (more|less) of ", out)
    page = pathlib.Path("runs/toy/plan.html").read_text()
    assert "layer_0/kernel" in page
    assert "http" not in page

    steps = {"BATCH_SIZE": 48, "TRAIN_STEPS": 3, "LOG_PERIOD": 1}
    assert best["layout"] in cli(TOY, "--gin_file=runs/toy/plan.gin", devices=6, **steps).err
    assert "solved" in cli(TOY, "--model_dir=auto", devices=6, LAYOUT="auto", **steps).err
    cli(TOY, "--model_dir=one", **steps)
    assert_allclose([losses("auto"), losses("runs/toy")], [losses("one")] * 2, atol=1e-5)
    assert "MESH_SHAPE = 'auto'" in pathlib.Path("auto/config.gin").read_text()
    assert cli("--model_dir=auto", "--mode=eval", devices=2).rows[0]["step"] == 3


def test_a_plan_that_the_compiler_rejects_gives_way_to_the_next(cli, monkeypatch):
    verdicts, real = [Verdict(10**15, None)], solving.compile_step
    monkeypatch.setattr(solving, "compile_step", lambda x: verdicts.pop() if verdicts else real(x))
    cli(TOY, "--mode=plan", devices=4, MESH_SHAPE="auto")
    first, *_, last = planned()["plans"]
    assert (last["compiled_peak_bytes"], last["fits"]) == (10**15, False)
    assert first["fits"]
    assert not first["estimate_only"]


def test_when_nothing_fits_it_names_the_shortfall_and_what_would(cli):
    sizes = {"HIDDEN_SIZE": 2**17, "NUM_LAYERS": 3, "MESH_SHAPE": "auto", "OFFLOAD": "none"}
    out = cli(TOY, "--mode=plan", HARDWARE="h100-2", **sizes).out
    # Two square kernels, each with its gradient and two slots, are 550 GB.
    assert planned()["shortfall_bytes"] == pytest.approx(550e9 / 2 - 0.9 * 85e9, rel=0.01)
    assert "the smallest that would do is h100-8" in out
    assert "Did you mean v5e?" in cli(TOY, "--mode=plan", HARDWARE="v5ee-8", status=2).err
    assert "is for --mode=plan" in cli(TOY, HARDWARE="v5e-8", status=2).err


@pytest.mark.slow
def test_planning_imports_no_tensorflow(tmp_path):
    flags = [
        "--mode=plan",
        "--gin_file=configs/bert.gin",
        "--gin.HARDWARE=h100-8",
        "--gin.LAYOUT=auto",
    ]
    code = (
        f"from meshtrain.cli.main import *; sys.exit(main({flags}) or 'tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        slow("lm", {}),
        slow("lm", {"MESH_SHAPE": "model:4"}),
        ("lm", {"STORAGE_LAYOUT": "d_model:batch", "REMAT": "full"}),
        slow("moe", {"MESH_SHAPE": "expert:4"}),
    ],
    ids=["data", "tensor", "fully sharded", "experts"],
)
def test_collective_bytes_are_those_of_the_compiled_step(config, settings):
    run = make_run(f"configs/{config}.gin", devices=4, NUM_LAYERS=6, **settings)
    compiled = sum(
        each.bytes * each.times for each in collectives(run.train_step.lower().compile())
    )
    hardware = solving.hardware_at_hand(run.devices, run.experiment)
    (plan,) = solving.Solver(run.experiment, hardware, True).search().plans
    estimated = sum(plan.collective_bytes.values())
    print(f"estimated {estimated:,} bytes, compiled {compiled:,}: {estimated / compiled - 1:+.1%}")
    assert estimated == pytest.approx(compiled, rel=0.2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MESH_SHAPE": "auto", "LAYOUT": "batch:x,d_ff:x"}, "on one axis"),
        ({"REMAT": "ful"}, "Did you mean full?"),
        ({"DEBUG_NANS": True}, "is for --mode=train"),
    ],
)
def test_settings_that_could_not_train_get_no_plan(cli, settings, message):
    flags = "--gin_file=configs/lm.gin", "--mode=plan"
    assert message in cli(*flags, status=2, HARDWARE="h100-4", **settings).err


@pytest.mark.slow
def test_auto_frees_the_defaults_that_a_run_has_saved(cli):
    cli(TOY, TRAIN_STEPS=1, MICROBATCHES=2)
    experiment = make_experiment("runs/toy/config.gin", MESH_SHAPE="auto")
    free = ["mesh_shape", "layout", "storage_layout", "remat", "offload"]
    assert experiment.parallelism.free == free
    assert "agree" in cli(TOY, "--mode=check", HIDDEN_SIZE=32).out


@pytest.mark.slow
def test_training_says_so_when_no_compiled_plan_fits(cli, monkeypatch):
    monkeypatch.setattr(solving, "compile_step", lambda _: Verdict(10**15, None))
    error = cli(TOY, devices=4, status=2, MESH_SHAPE="auto", MAX_PLAN_COMPILES=1).err
    assert "Raise MAX_PLAN_COMPILES" in error
    cli(TOY, devices=2, MESH_SHAPE="auto", DEBUG_NANS=True, TRAIN_STEPS=1)
