"""Each method gives the same losses on one device, on a mesh, on two hosts and after a kill."""

import json
import pathlib

import pytest

import meshtrain as mt
from tests import processes
from tests.helpers import metrics, saved_steps, sentences, write_lines
from tests.pretrained.random_models import save_model

ROWS = [
    {"prompt": x, "completion": f" {y}", "chosen": f" {y}", "rejected": f" {z}", "word": x[:3]}
    for x, y, z in zip(*(sentences(11, seed) for seed in range(3)), strict=True)
]
RUN = {"PRETRAINED": "model", "TRAIN_FILE": "rows.jsonl", "EVAL_FILE": "rows.jsonl"}
RUN |= {"BATCH_SIZE": 8, "TASK_FEATURE_LENGTHS": {"targets": 24}, "LEARNING_RATE": 0.01}
RUN |= {"TRAIN_STEPS": 6, "LOG_PERIOD": 1, "CHECKPOINT_PERIOD": 3, "METRICS": []}
SAMPLES = {"MAX_DECODE_LENGTH": 8, "NUM_SAMPLES": 2, "TEMPERATURE": 1.0}
METHODS = {
    "dpo": {"LORA_RANK": 2},
    # The kill leaves a checkpoint between the two steps of a batch.
    "grpo": SAMPLES
    | {"REWARDS": "[@tests.methods.counting.distinct_tokens]", "NUM_ITERATIONS": 2, "BETA": 0.1},
    "distill": SAMPLES | {"TEACHER": "teacher", "ON_POLICY": True},
}
MESH = {"MESH_SHAPE": "batch:2,model:2", "STORAGE_LAYOUT": "d_model:batch", "MICROBATCHES": 2}


@pytest.fixture
def files(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pathlib.Path(__file__).parents[2]))
    save_model("model", "llama")
    save_model("teacher", "gpt2")
    write_lines("rows.jsonl", map(json.dumps, ROWS))


def flags_of(method):
    return f"--gin_file=configs/{method}.gin", "--module_import=tests.methods.counting"


def figures(folder):
    names = "loss", "gradient_norm", "reward", "margin"
    rows = [*metrics(folder), *metrics(folder, "eval")]
    return [row[name] for row in rows for name in names if name in row]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_method_on_a_mesh_and_two_hosts_that_are_killed(cli, files, method):
    flags, settings = flags_of(method), RUN | METHODS[method]
    cli(*flags, "--model_dir=one", **settings)
    assert metrics("one", "eval")[0]["examples"] == len(ROWS)

    endless = settings | MESH | {"TRAIN_STEPS": 10_000, "KEEP_CHECKPOINTS": 10_000}
    with processes.hosts(2, *flags, "--model_dir=two", "--cpu_devices=2", **endless) as hosts:
        hosts[0].wait_for(pathlib.Path("two/checkpoints/3").exists)
    assert 3 in [int(x.name) for x in pathlib.Path("two/checkpoints").glob("?")], hosts[0].output
    cli("--branch_from=two/checkpoints/3", "--model_dir=mesh", devices=4, TRAIN_STEPS=6)
    assert saved_steps("mesh")[-1] == 6
    assert figures("mesh") == pytest.approx(figures("one"), rel=2e-3, abs=2e-5)


@pytest.mark.slow
def test_grpo_in_the_other_modes(cli, files):
    flags, settings = flags_of("grpo"), RUN | METHODS["grpo"]
    assert "agree" in cli(*flags, "--mode=check", devices=4, **settings, **MESH).out
    by_epochs = {"TRAIN_STEPS": None, "TRAIN_EPOCHS": 1}
    cli(*flags, "--model_dir=run", **settings | by_epochs)
    assert saved_steps("run")[-1] == 6  # Eleven prompts, four to a batch, two steps for each.
    (row,) = cli("--model_dir=run", "--mode=eval", EVAL_BATCH_SIZE=6).rows
    assert row == pytest.approx(metrics("run", "eval")[0], abs=1e-5)
    assert len(mt.load("run").predict(["the cat"])[0]) == 2

    save_model("model", "llama", {"initializer_range": 0.5})
    assert "other weights" in cli("--model_dir=run", "--mode=eval", status=2).err


def test_a_plan_counts_the_cache_and_the_sampling(cli):
    def plan(new_tokens):
        flags = *flags_of("grpo"), "--gin_file=models/lm/llama3_8b.gin", "--mode=plan"
        settings = {"HARDWARE": "h100-1", "MAX_PLAN_COMPILES": 0, "LORA_RANK": 8}
        settings |= {"REWARDS": METHODS["grpo"]["REWARDS"], "SLICE_DTYPE": "bfloat16"}
        lengths = {"TASK_FEATURE_LENGTHS": {"targets": 1024}, "MAX_DECODE_LENGTH": new_tokens}
        cli(*flags, "--model_dir=p", **settings, **lengths, BATCH_SIZE=64)
        return json.loads(pathlib.Path("p/plan.json").read_text())["plans"][0]

    found, weights = plan(3072), 16.06e9
    cache = 64 * 4096 * 32 * 2 * 8 * 128 * 2
    assert found["estimated_peak_bytes"] == pytest.approx(weights + cache, rel=0.02)
    at_the_peak_rate = 3072 * (weights + cache) / 3.35e12
    assert at_the_peak_rate < found["seconds"]["sampling"] < 3.5 * at_the_peak_rate
