"""Trains a tiny model with SGD in meshtrain and in TRL. Its steps then show the gradients."""

import json
import pathlib
import types

import datasets
import numpy as np
import transformers

from tests.helpers import losses, write_lines
from tests.pretrained.comparison import load
from tests.pretrained.random_models import save_model

STEPS, RATE = 10, 0.02
SGD = {"OPTIMIZER": "@sgd()", "CLIP_NORM": None, "LEARNING_RATE": RATE, "WARMUP_STEPS": 0}
SGD |= {"LEARNING_RATE_DECAY": "constant", "LOG_PERIOD": 1, "TRAIN_STEPS": STEPS}
SGD |= {"PRETRAINED": "model", "TRAIN_FILE": "rows.jsonl", "MODEL_DIR": "run"}
THEIRS = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
THEIRS |= {"max_grad_norm": 0.0, "max_steps": STEPS, "logging_steps": 1, "save_strategy": "no"}
THEIRS |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
THEIRS |= {"output_dir": "trl", "gradient_checkpointing": False}
TEMPLATE = (
    "{% for m in messages %}{{ 'old' if m.role == 'user' else 'big' }} {{ m.content }} </s> "
    "{% endfor %}{% if add_generation_prompt %}big {% endif %}"
)


def set_up(rows, family="llama"):
    """Saves the model and the rows. Returns what TRL's trainers take."""
    tokenizer = save_model("model", family)[2]
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained("model")
    write_lines("rows.jsonl", map(json.dumps, rows))
    given = {"processing_class": tokenizer, "train_dataset": datasets.Dataset.from_list(rows)}
    return {"model": load("lm", "model"), **given}


def run_theirs(trainer):
    """Its log, and its model."""
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    rows = [row for row in trainer.state.log_history if "loss" in row]
    return types.SimpleNamespace(rows=rows, model=trainer.model)


def assert_same_training(cli, theirs):
    """The losses, and what the ten gradients have added to each weight, agree to 1e-4."""
    expected = [row["loss"] for row in theirs.rows]
    np.testing.assert_allclose([x or 0 for x in losses("run")], expected, rtol=1e-4, atol=2e-6)
    cli("--model_dir=run", "--mode=export", "--export_dir=out", devices=4)
    ours, first = (load("lm", x).state_dict() for x in ("out", "model"))
    for name, weights in theirs.model.state_dict().items():
        change = (weights - first[name]).abs().max()
        assert change > 1e-4, name
        error = (ours[name] - weights).abs().max()
        assert error <= 1e-4 * change + 3e-7, (name, error, change)  # The weights are near 1.


def log_of(folder):
    return pathlib.Path(folder, "log.txt").read_text()
