"""How many chips a plan rents, and how far it says that its hours can be trusted."""

import json
import pathlib

import pytest

from meshtrain.planning.hardware.machines import Hardware
from meshtrain.planning.hardware.timings import Timing, keep_timings
from meshtrain.planning.report.evidence import FITTED_ERRORS, UNFITTED_ERRORS
from meshtrain.training.run.solving import Solver
from tests.helpers import TINY, make_experiment, metrics

PLAN = "--mode=plan", "--model_dir=plan", "--gin.MAX_PLAN_COMPILES=0"
LM, TOY = "--gin_file=configs/lm.gin", "--gin_file=configs/toy.gin"
JOB = {"BATCH_SIZE": 4096, "HIDDEN_SIZE": 8192, "TRAIN_STEPS": 10**7, "MESH_SHAPE": "batch:-1"}


def written():
    return json.loads(pathlib.Path("plan/plan.json").read_text())


def test_the_choice_is_the_cheapest_of_all_counts_that_are_in_time(cli):
    job = JOB | {"PRICE_PER_CHIP_HOUR": {"h100": 3, "a100": 1}}
    every = [f"{chip}-{2**power}" for chip in ("h100", "a100") for power in range(6)]
    cli(TOY, *PLAN, **job, HARDWARE=",".join(every))
    plans = written()["plans"]
    hours = sorted(plan["estimated_run_hours"] for plan in plans)
    for deadline in 1.01 * hours[2], 1.01 * hours[-3]:
        in_time = [plan for plan in plans if plan["estimated_run_hours"] <= deadline]
        cheapest = min(in_time, key=lambda plan: plan["estimated_cost"])
        cli(TOY, *PLAN, **job, HARDWARE="h100,a100", DEADLINE_HOURS=deadline)
        assert (written()["hardware"], written()["in_time"]) == (cheapest["hardware"], True)
        assert "DEADLINE_HOURS" not in written()["command"]
    assert "the deadline" in pathlib.Path("plan/plan.html").read_text()


def test_a_deadline_that_nothing_meets_is_told_with_the_fastest(cli):
    out = cli(TOY, *PLAN, **JOB, HARDWARE="h100", DEADLINE_HOURS=1e-3).out
    best, *others = written()["plans"]
    assert "Nothing that was tried ends within 0.001 hours" in out
    assert not written()["in_time"]
    assert best["estimated_run_hours"] < min(plan["estimated_run_hours"] for plan in others)


@pytest.mark.slow
def test_a_chip_alone_frees_the_layout_and_gets_a_command_for_its_count(cli):
    job = {"BATCH_SIZE": 64, "TASK_FEATURE_LENGTHS": {"targets": 4096}, "TRAIN_TOKENS": 1e10}
    cli(LM, "--gin_file=models/lm/llama2_7b.gin", *PLAN, **job, HARDWARE="h100", DEADLINE_HOURS=24)
    hardware = Hardware.named(written()["hardware"])
    assert written()["plans"][0]["fits"]
    assert 12 < written()["plans"][0]["estimated_run_hours"] <= 24
    assert f"--nodes={hardware.count // 8} " in written()["command"]


def test_epochs_are_planned_as_the_steps_that_training_takes(cli):
    pathlib.Path("text.txt").write_text("".join(f"line {i} of the text\n" for i in range(300)))
    settings = TINY | {"TRAIN_FILE": "text.txt", "TRAIN_EPOCHS": 0.3, "VOCAB_SIZE": 290}
    cli(LM, *PLAN, **settings, HARDWARE="h100-1")
    cli(LM, "--model_dir=run", **settings)
    assert written()["steps"] == metrics("run")[-1]["step"]
    assert written()["plans"][0]["estimated_run_hours"] > 0

    absent = settings | {"TRAIN_FILE": "elsewhere.txt", "HARDWARE": "h100-1"}
    assert "not known" in cli(LM, *PLAN, **absent).err
    assert "needs the run's length" in cli(LM, *PLAN, **absent, DEADLINE_HOURS=1, status=2).err


def test_the_range_is_wide_where_nothing_was_published_and_narrow_once_timed():
    experiment = make_experiment("configs/lm.gin", "models/lm/llama2_7b.gin", BATCH_SIZE=16)

    def findings(name):
        return Solver(experiment, Hardware.named(name), True).search()

    assert findings("h100-8").evidence.errors == FITTED_ERRORS
    before = findings("l40s-8")
    assert before.evidence.errors == UNFITTED_ERRORS
    assert "no published run" in before.evidence.note

    keep_timings(before.hardware, [Timing("dense", 1, 1.5)])
    after = findings("l40s-8")
    computes = [x.plans[0].seconds["compute"] for x in (before, after)]
    assert computes[1] == pytest.approx(1.5 * computes[0])
    assert after.evidence.errors == pytest.approx((-0.05, 0.05))
    assert "links between nodes or slices were not timed" in findings("l40s-16").evidence.note


def test_a_plan_after_tuning_has_the_time_that_was_measured(cli):
    settings = {"MESH_SHAPE": "batch:2", "TUNE_SECONDS": 1e-3}
    cli(TOY, "--mode=tune", "--model_dir=tuned", devices=2, **settings)
    (timed,) = json.loads(pathlib.Path("tuned/tune.json").read_text())["candidates"]
    cli(TOY, *PLAN, devices=2, MESH_SHAPE="batch:2")
    measured, before = timed["measured_step_seconds"], timed["estimated_step_seconds"]
    after = written()["plans"][0]["estimated_step_seconds"]
    assert abs(after - measured) < abs(before - measured)
    assert measured < before or after == pytest.approx(measured)
