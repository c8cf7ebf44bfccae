"""What `--mode=plan` tells someone who is about to rent machines."""

import json
import os
import pathlib
import shlex
import subprocess

import pytest

from meshtrain.planning.hardware.machines import Hardware
from meshtrain.training.run.solving import Solver
from tests.helpers import TINY, make_experiment

PLAN = "--gin_file=configs/lm.gin", "--mode=plan", "--gin.MAX_PLAN_COMPILES=0"
RUNS = json.loads(
    (pathlib.Path(__file__).parents[2] / "benchmarks/published_runs.json").read_text()
)


def written():
    return json.loads(pathlib.Path("runs/lm/plan.json").read_text())


def test_hours_and_cost_follow_from_the_step_and_the_price_of_a_chip(cli):
    prices = {"v5p": 4.0, "tpu7x": 1.0}
    settings = {"BATCH_SIZE": 64, "TRAIN_TOKENS": 1e12, "PRICE_PER_CHIP_HOUR": prices}
    out = cli(*PLAN, HARDWARE="v5p-16,tpu7x-16,h100-16", **settings).out
    plans = {plan["hardware"]: plan for plan in written()["plans"]}
    assert "a batch of 64 rows of 128 tokens, for 122,070,313 steps" in out
    assert "h100-16 (2 nodes of 8 chips)" in out
    for name, chips, price in [("v5p-16", 8, 4.0), ("tpu7x-16", 8, 1.0), ("h100-16", 16, None)]:
        plan = plans[name]
        rate, hours = plan["estimated_tokens_per_second"], plan["estimated_run_hours"]
        assert rate == pytest.approx(64 * 128 / plan["estimated_step_seconds"])
        assert hours == pytest.approx(1e12 / rate / 3600)
        assert plan.get("estimated_cost") == (price and pytest.approx(hours * chips * price))
        assert plan["hardware"] in pathlib.Path(f"runs/lm/plan-{name}.gin").read_text()
    assert "chip-hours against hours" in pathlib.Path("runs/lm/plan.html").read_text()


@pytest.mark.slow
def test_the_command_for_the_devices_at_hand_trains_the_plan(cli):
    pathlib.Path("my plan.gin").write_text("PLAN_OBJECTIVE = 'memory'\nMESH_SHAPE = 'auto'")
    settings = TINY | {"TRAIN_STEPS": 1, "MIXTURE_OR_TASK_NAME": "synthetic", "NUM_LAYERS": 1}
    out = cli(*PLAN, "--gin_file=my plan.gin", devices=2, **settings).out
    program, *flags = shlex.split(out.partition("To start it:")[2].replace("\\\n", ""))
    assert program == "meshtrain"
    assert written()["plans"][0]["layout"] in cli(*flags, devices=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hardware", "expected"), [("v5e-512", "--node-count=2"), ("h100-16", "--nodes=2")]
)
def test_the_launch_command_works_as_pasted(cli, hardware, expected):
    cli(*PLAN, HARDWARE=hardware, BATCH_SIZE=512, MIXTURE_OR_TASK_NAME="synthetic")
    command = written()["command"].replace(" -- ", " --dry-run -- ", 1)
    environment = os.environ | {"BUCKET": "gs://mine"}
    result = subprocess.run(
        ["bash", "-c", command], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout + result.stderr


def test_a_run_on_known_hardware_logs_its_step_beside_the_estimate(cli):
    chip = {"name": "mine", "device_kind": "cpu", "flops": 1e11, "memory_bytes": 1e10}
    chip |= {"memory_bandwidth": 1e10, "link_bandwidth": 1e9, "platform": "cpu"}
    settings = {f"Chip.{name}": value for name, value in chip.items()}
    settings |= {"Experiment.chips": "[@Chip()]", "TRAIN_STEPS": 2, "LOG_PERIOD": 1}
    assert cli("--gin_file=configs/toy.gin", **settings).err.count("The planner estimated") == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"PLAN_OBJECTIVE": "memory"},
        {"MAX_MESH_AXES": 2, "REMAT": "auto"},
        {"MAX_PLAN_COMPILES": 1},
        {"DEVICE_MEMORY_BYTES": 1e9},
        {"PLACEMENT_SECONDS": 5},
    ],
)
def test_a_planner_setting_that_nothing_reads_is_refused(cli, settings):
    err = cli("--gin_file=configs/toy.gin", status=2, **settings).err
    assert f"{next(iter(settings))} has no effect" in err


def test_lora_is_planned_with_no_gradients_or_state_for_frozen_weights():
    def plan(**settings):
        experiment = make_experiment("configs/lm.gin", "models/lm/llama3_2_1b.gin", **settings)
        return Solver(experiment, Hardware.named("v5p-8"), True).search().plans[0]

    whole, adapted = plan(), plan(LORA_RANK=8)
    assert adapted.peak_bytes_by_kind["slots"] < 0.01 * whole.peak_bytes_by_kind["slots"]
    assert adapted.seconds["all-reduce"] < 0.05 * whole.seconds["all-reduce"]
    assert adapted.seconds["compute"] < 0.8 * whole.seconds["compute"]


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run['name']} on {run['hardware']}")
def test_a_published_run_is_estimated_within_15_percent(run):
    words = run["settings"].split()
    settings = dict(word.split("=", 1) for word in words if "=" in word)
    experiment = make_experiment(*(word for word in words if "=" not in word), **settings)
    (plan,) = Solver(experiment, Hardware.named(run["hardware"]), True).search().plans
    assert plan.estimated_step_seconds == pytest.approx(run["seconds"], rel=0.15)
