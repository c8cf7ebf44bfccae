"""`BENCHMARKS` and `mt.load`, against lm-eval's own transformers backend."""

import json
import pathlib

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import meshtrain as mt
from tests.helpers import metrics, sentences, write_lines
from tests.pretrained.random_models import save_model

LM = "--gin_file=configs/lm.gin"
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["cat", "red dog", "the big old tree"],
        "doc_to_target": "label",
        "num_fewshot": 6,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "roll": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{ (text ~ ' ') * 9 }}",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "cat",
        "generation_kwargs": {"until": ["mat", " red"], "max_gen_toks": 7},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(autouse=True)
def _tasks(cli, offline, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    rows = [{"text": text, "label": len(text) % 3} for text in sentences(12)]
    data = {"data_files": {"test": write_lines(tmp_path / "a.jsonl", map(json.dumps, rows))}}
    for name, task in TASKS.items():
        common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        text = json.dumps({"task": name, "doc_to_text": "{{text}}", **common, **task})
        pathlib.Path(f"{name}.yaml").write_text(text)


def evaluated(model, names=TASKS):
    files, manager = [f"{name}.yaml" for name in names], TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=files, task_manager=manager, bootstrap_iters=0)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "positions"), [("gpt2", "n_positions"), ("llama", None)])
def test_each_request_gets_the_answer_of_the_transformers_backend(family, positions):
    """The model's 32 positions cut the contexts, and the rolling texts take several windows."""
    _, model, tokenizer = save_model("saved", family, {positions or "max_position_embeddings": 32})
    theirs = evaluated(HFLM(model, tokenizer=tokenizer, device="cpu"))["samples"]
    ours = evaluated(mt.load("saved", TASK_FEATURE_LENGTHS={"targets": 16}))["samples"]
    for task in TASKS:
        for found, expected in zip(ours[task], theirs[task], strict=True):
            for x, y in zip(found["filtered_resps"], expected["filtered_resps"], strict=True):
                assert x == pytest.approx(y, abs=1e-3)


@pytest.mark.slow
def test_a_run_records_its_benchmarks_and_keeps_the_best(cli):
    save_model("saved", "llama")
    settings = {"PRETRAINED": "saved", "TRAIN_FILE": write_lines("a.txt", sentences(99))}
    settings |= {"TRAIN_STEPS": 4, "EVAL_PERIOD": 2, "LEARNING_RATE": 0.02, "WARMUP_STEPS": 0}
    settings |= {"BENCHMARKS": "choose.yaml,roll.yaml", "BEST_METRIC": "roll/word_perplexity"}
    cli(LM, "--model_dir=run", **settings, MESH_SHAPE="batch:2,model:2", devices=4)
    rows = metrics("run", "benchmark")
    assert [(x["step"], x["task"]) for x in rows] == [
        (n, x) for n in (2, 4) for x in list(TASKS)[:2]
    ]

    best = min(rows[1::2], key=lambda row: row["word_perplexity"])
    cli("--model_dir=run", "--mode=export", "--export_dir=out", CHECKPOINT_STEP="best", devices=4)
    theirs = evaluated(HFLM("out", device="cpu"), ["choose", "roll"])["results"]
    assert best["word_perplexity"] == pytest.approx(
        theirs["roll"]["word_perplexity,none"], rel=1e-3
    )
    chosen, _ = cli("--model_dir=run", "--mode=eval", CHECKPOINT_STEP="best", devices=4).rows
    assert (chosen["acc"], chosen["examples"]) == (theirs["choose"]["acc,none"], 12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"), [("helaswag", "Did you mean hellaswag"), ("roll.yaml", "cannot be loaded")]
)
def test_a_task_that_cannot_be_had_is_refused_before_training(cli, name, message):
    pathlib.Path("a.jsonl").unlink()
    settings = {"MIXTURE_OR_TASK_NAME": "synthetic", "BENCHMARKS": name}
    assert message in cli(LM, "--model_dir=run", **settings, status=2).err
    assert not pathlib.Path("run/config.gin").exists()
