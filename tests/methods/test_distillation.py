"""Distillation against TRL."""

import pathlib
import re

import pytest
import torch
import trl
from trl.experimental.gkd import GKDConfig, GKDTrainer

from meshtrain.training.inference.preparing import Preparation
from tests.helpers import make_run, sentences
from tests.methods.beside_trl import SGD, THEIRS, assert_same_training, run_theirs, set_up
from tests.pretrained.comparison import load
from tests.pretrained.random_models import save_model

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")

CHATS = [
    {"messages": [{"role": "user", "content": x}, {"role": "assistant", "content": y}]}
    for x, y in zip(sentences(4), sentences(4, seed=1), strict=True)
]
EVERY_ROW = SGD | {"TEACHER": "teacher", "BATCH_SIZE": 4, "Data.pack": False, "LOSS_CHUNKS": 2}
EVERY_ROW |= {"TASK_FEATURE_LENGTHS": {"targets": 24}}
DISTILL = "--gin_file=configs/distill.gin"


@pytest.mark.slow
@pytest.mark.optimized
def test_ten_steps_on_the_data_are_trls(cli):
    given = set_up(CHATS)
    save_model("teacher", "mistral", {"hidden_size": 24})
    config = GKDConfig(**THEIRS, per_device_train_batch_size=4, lmbda=0.0, beta=0.0, temperature=1)
    expected = run_theirs(GKDTrainer(**given, teacher_model=load("lm", "teacher"), args=config))
    cli(DISTILL, **EVERY_ROW)
    assert_same_training(cli, expected)


@pytest.mark.slow
@pytest.mark.optimized
def test_ten_steps_of_reverse_kl_on_its_own_samples_are_trls(cli, monkeypatch):
    given = set_up([{"prompt": x} for x in sentences(4)])
    save_model("teacher", "qwen2")
    batches, sampled = [], Preparation._sampled

    def recorded(self):
        rows = sampled(self)
        batches.append({x.prompt.as_written: x.ids for x in self.completions})
        return rows

    monkeypatch.setattr(Preparation, "_sampled", recorded)
    settings = {"ON_POLICY": True, "REVERSE_KL": True, "DISTILL_TEMPERATURE": 2.0}
    cli(DISTILL, **EVERY_ROW, **settings, MAX_DECODE_LENGTH=8)

    def replay(self, prompt_ids, *_):
        ours = batches.pop(0)
        return [ours[given["processing_class"].decode(ids)] for ids in prompt_ids]

    monkeypatch.setattr(trl.DistillationTrainer, "_generate_single_turn", replay)
    config = trl.DistillationConfig(**THEIRS, per_device_train_batch_size=4, temperature=2.0)
    trainer = trl.DistillationTrainer(**given, teacher_model=load("lm", "teacher"), args=config)
    assert_same_training(cli, run_theirs(trainer))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_teachers_spare_rows_are_left_out(cli, reverse):
    text = sentences(1)[0]
    ids = torch.tensor([[*set_up([{"text": text}])["processing_class"](text)["input_ids"], 1]])
    save_model("teacher", "llama", {"vocab_size": 140})
    student, teacher = (load("lm", x)(ids).logits[0, :-1, :20] for x in ("model", "teacher"))
    log_p, log_q = (x.log_softmax(1) for x in (teacher, student)[:: -1 if reverse else 1])
    settings = {"PRETRAINED": "model", "TEACHER": "teacher", "EVAL_FILE": "rows.jsonl"}
    (row,) = cli(DISTILL, "--mode=eval", **settings, REVERSE_KL=reverse).rows
    assert row["loss"] == pytest.approx(
        (log_p.exp() * (log_p - log_q)).sum(1).mean().item(), rel=1e-4
    )
    cross_entropy = torch.nn.functional.cross_entropy(student, ids[0, 1:])
    assert row["perplexity"] == pytest.approx(cross_entropy.exp().item(), rel=1e-4)


def test_no_full_array_of_logits_is_held(cli):
    sizes = {"NUM_LAYERS": 1, "D_MODEL": 8, "D_FF": 8, "VOCAB_SIZE": 16384, "BATCH_SIZE": 2}
    synthetic = {"MIXTURE_OR_TASK_NAME": "synthetic", "TASK_FEATURE_LENGTHS": {"targets": 8}}
    cli("--gin_file=configs/lm.gin", "--model_dir=t", **sizes, **synthetic, TRAIN_STEPS=1)
    run = make_run(
        "configs/distill.gin", TEACHER="t", TASK_FEATURE_LENGTHS={"targets": 1024}, **sizes
    )
    step = run.train_step.lower().compile().as_text()
    assert "[2,128,16384]" in step
    assert not re.search(r"\[(2,1024|2048|8,2,128),16384\]", step)


def test_another_tokenizer_is_refused(cli):
    set_up(CHATS)
    save_model("teacher", "gpt2")
    words = pathlib.Path("teacher/tokenizer.json")
    words.write_text(words.read_text().replace('"cat"', '"lion"'))
    assert "has another tokenizer than this run" in cli(DISTILL, status=2, **EVERY_ROW).err
