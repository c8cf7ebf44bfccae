"""LoRA against PEFT."""

import pathlib
import shutil

import jax
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import meshtrain as mt
from tests.helpers import (
    TINY,
    assert_same_run,
    losses,
    make_run,
    saved_arrays,
    sentences,
    slow,
    synthetic_batches,
    train_steps,
    write_lines,
)
from tests.pretrained.comparison import load, our_logits, relative_error, their_logits
from tests.pretrained.random_models import save_model

IDS = [3 + (7 * i) % 15 for i in range(9)]
LORA = {"PRETRAINED": "saved", "LORA_RANK": 3, "LORA_ALPHA": 7, "BATCH_SIZE": 2, "LOG_PERIOD": 1}
LORA |= {"WARMUP_STEPS": 0, "LEARNING_RATE_DECAY": "constant", "LEARNING_RATE": 0.05}
LORA |= {"TASK_FEATURE_LENGTHS": {"targets": 16}}
LM = "--gin_file=configs/lm.gin"


def adapter_of(folder):
    return safetensors.numpy.load_file(f"{folder}/adapter/adapter_model.safetensors")


@pytest.mark.parametrize(
    ("family", "patterns"),
    [("llama", None), slow("gpt2", [".*/query", ".*/value/kernel", ".*/up"])],
)
def test_peft_loads_the_adapter_and_takes_the_same_next_step(cli, family, patterns):
    _, base, tokenizer = save_model("saved", family)
    before = their_logits(base, IDS)
    file = write_lines("a.txt", ["the cat sat on the red mat"])
    plain = {"OPTIMIZER": "@sgd()", "CLIP_NORM": None, "LORA_VARIABLES": patterns}
    cli(LM, "--model_dir=run", **LORA, **plain, TRAIN_FILE=file, TRAIN_STEPS=2, CHECKPOINT_PERIOD=1)
    for step in 1, 2:
        cli("--model_dir=run", "--mode=export", f"--export_dir={step}", CHECKPOINT_STEP=step)

    model = peft.PeftModel.from_pretrained(base, "1/adapter", is_trainable=True).eval()
    adapted = their_logits(model, IDS)
    assert relative_error(adapted, before) > 1e-3
    assert relative_error(their_logits(load("lm", "1"), IDS), adapted) < 1e-5

    ids = torch.tensor([[*tokenizer("the cat sat on the red mat")["input_ids"], 1]])
    model(ids, labels=ids).loss.backward()
    first, second = adapter_of(1), adapter_of(2)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            key = name.replace(".default", "")
            is_ours = second[key] != 0  # Their fused factor also has the blocks off its diagonal.
            expected = parameter.grad.numpy() * is_ours
            np.testing.assert_allclose((first[key] - second[key]) / 0.05, expected, atol=2e-5)


@pytest.mark.slow
def test_frozen_weights_are_saved_once_and_a_run_resumes_as_if_unbroken(cli):
    save_model("saved", "llama")
    settings = LORA | {"TRAIN_FILE": write_lines("a.txt", sentences(50)), "SLICE_DTYPE": "bfloat16"}
    cli(LM, "--model_dir=whole", TRAIN_STEPS=3, **settings)
    cli(LM, "--model_dir=broken", TRAIN_STEPS=1, **settings)
    shutil.rmtree("saved")
    cli("--model_dir=broken", TRAIN_STEPS=3)
    assert_same_run("whole", "broken", 3)
    assert all("/lora_" in name for name in saved_arrays("whole", 3).keys() - {"step"})

    assert "LORA_ALPHA" in cli("--model_dir=whole", TRAIN_STEPS=4, LORA_ALPHA=8, status=2).err
    shutil.rmtree("whole/frozen")
    assert (
        "holds only the weights that are trained"
        in cli("--model_dir=whole", TRAIN_STEPS=4, status=2).err
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_a_classifiers_head_trains_beside_the_adapters(cli, family):
    save_model("saved", family)
    texts = sentences(60)
    file = write_lines("a.tsv", ["inputs\ttargets", *(f"{x}\t{int('cat' in x)}" for x in texts)])
    settings = LORA | {"TASK_FEATURE_LENGTHS": {"inputs": 16}, "TRAIN_FILE": file, "TRAIN_STEPS": 9}
    cli("--gin_file=configs/bert_classifier.gin", "--model_dir=run", **settings, LABELS=[1, 0])
    cli("--model_dir=run", "--mode=export", "--export_dir=out")
    assert len(losses("run")) == 9
    assert mt.load("out/adapter").predict(texts) == mt.load("run").predict(texts)
    pathlib.Path("out/adapter").rename("adapter")
    load_classifier = transformers.AutoModelForSequenceClassification.from_pretrained
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained("adapter").eval()
    assert (
        relative_error(their_logits(adapted, IDS), their_logits(load_classifier("out"), IDS)) < 1e-5
    )


@pytest.mark.slow
def test_adapters_on_experts_train_alike_on_any_mesh():
    settings = TINY | {"LORA_RANK": 2, "LORA_VARIABLES": ".*", "CAPACITY_FACTOR": None}
    settings |= {"TASK_FEATURE_LENGTHS": {"targets": 8}, "WARMUP_STEPS": 0}
    one = make_run("configs/moe.gin", **settings)
    mesh = {"MESH_SHAPE": "expert:2,model:2", "STORAGE_LAYOUT": "d_model:expert"}
    many = make_run("configs/moe.gin", devices=4, **settings, **mesh)
    batches = synthetic_batches(one, 3)
    initial, expected, state = train_steps(one, batches)
    assert train_steps(many, batches)[1] == pytest.approx(expected, rel=1e-5)
    moved = jax.tree.map(lambda a, b: bool((a != b).any()), initial, state.variables)
    assert moved == {name: "/lora_" in name for name in moved}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"LORA_ALPHA": 2}, "without LORA_RANK"),
        (
            {"LORA_RANK": 2, "LORA_VARIABLES": "q_proj"},
            "'q_proj' matches the whole name of no dense",
        ),
    ],
)
def test_a_setting_with_no_effect_is_refused(settings, message):
    with pytest.raises(mt.UserError, match=message):
        make_run("configs/lm.gin", **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "new"),
    [
        ("qwen2", "embedding"),
        ("qwen2", ".*/query/bias"),
        ("t5", "embedding"),
        ("roberta", "masked_lm/bias"),
    ],
)
def test_an_adapter_with_variables_trained_whole_gives_the_merged_models_logits(cli, family, new):
    config, _, _ = save_model("saved", family)
    lengths = {"TASK_FEATURE_LENGTHS": {"inputs": 16, "targets": 16}} if config == "t5" else {}
    pairs = ["inputs\ttargets", *(f"{x}\t {x}" for x in sentences(9))]
    file = write_lines("a.tsv", pairs) if config == "t5" else write_lines("a.txt", sentences(50))
    settings = LORA | lengths | {"TRAIN_FILE": file, "TRAIN_STEPS": 3, "NEW_VARIABLES": [new]}
    cli(f"--gin_file=configs/{config}.gin", "--model_dir=run", **settings)
    cli("--model_dir=run", "--mode=export", "--export_dir=out")
    merged = their_logits(load(config, "out"), IDS)
    adapted = peft.PeftModel.from_pretrained(load(config, "saved"), "out/adapter").eval()
    assert relative_error(their_logits(adapted, IDS), merged) < 1e-5
    assert relative_error(our_logits(config, "out/adapter", IDS), merged) < 1e-5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "llama",
            {
                "use_rslora": True,
                "rank_pattern": {"v_proj": 3},
                "alpha_pattern": {"1.mlp.up_proj": 1},
            },
        ),
        slow("gpt2", {}),
        slow("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
        slow("qwen2", {"target_modules": ["embed_tokens", "q_proj"]}),
        slow("qwen2", {"modules_to_save": ["embed_tokens"], "bias": "lora_only"}),
    ],
)
def test_pretrained_reads_an_adapter_that_peft_saved(cli, family, options):
    save_model("saved", family)
    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | options
    model = peft.get_peft_model(load("lm", "saved"), peft.LoraConfig(**options)).eval()
    for parameter in filter(lambda x: x.requires_grad, model.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    expected = their_logits(model, IDS)
    assert relative_error(our_logits("lm", "adapter", IDS), expected) < 1e-5

    shutil.copytree("adapter", "saved", dirs_exist_ok=True)
    assert relative_error(our_logits("lm", "saved", IDS), expected) < 1e-5


def test_an_adapter_that_cannot_be_merged_is_refused(cli):
    _, base, _ = save_model("saved", "llama")
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
    peft.get_peft_model(base, config).save_pretrained("saved")
    assert "use_dora = True" in cli(LM, "--mode=export", PRETRAINED="saved", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"LORA_RANK": 5, "LORA_ALPHA": None},
        {"LORA_RANK": None, "LORA_ALPHA": None},
        {"LORA_VARIABLES": ".*/query"},
        {},
    ],
    ids=str,
)
def test_a_new_run_keeps_what_a_lora_run_learned(cli, change):
    save_model("saved", "gemma2")
    file = write_lines("a.txt", sentences(20))
    cli(LM, "--model_dir=first", **LORA, TRAIN_FILE=file, EVAL_FILE=file, TRAIN_STEPS=5)
    start = {"PRETRAINED": None, "INITIAL_CHECKPOINT_PATH": "first", "LEARNING_RATE": 0}
    cli("--gin_file=first/config.gin", "--model_dir=second", TRAIN_STEPS=1, **start, **change)
    assert losses("second", "eval") == pytest.approx(losses("first", "eval"), rel=1e-5)


@pytest.mark.slow
def test_an_adapter_does_not_name_a_base_that_has_changed(cli):
    def base_named(folder):
        cli("--model_dir=run", "--mode=export", f"--export_dir={folder}")
        return peft.PeftConfig.from_pretrained(f"{folder}/adapter").base_model_name_or_path

    _, model, _ = save_model("saved", "llama")
    cli(LM, "--model_dir=run", **LORA, TRAIN_FILE=write_lines("a.txt", sentences(9)), TRAIN_STEPS=1)
    assert base_named("before") == str(pathlib.Path("saved").resolve())
    model.model.norm.weight.data += 1
    model.save_pretrained("saved")
    assert base_named("after") is None
