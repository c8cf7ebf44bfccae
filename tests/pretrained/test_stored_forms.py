"""Experts in either form, adapters on them, and checkpoints that hold more than a text model."""

import copy
import json
import pathlib

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from tests.helpers import sentences, slow_except, write_lines
from tests.pretrained.comparison import load, our_logits, relative_error, their_logits
from tests.pretrained.random_models import DECODERS, randomize, save_model, save_tokenizer

IDS = [3 + (7 * i) % 12 for i in range(21)]
LM = "--gin_file=configs/lm.gin"
TRAINING = {"TRAIN_STEPS": 2, "WARMUP_STEPS": 0, "LEARNING_RATE": 0.05, "BATCH_SIZE": 2}
TRAINING |= {"TASK_FEATURE_LENGTHS": {"targets": 16}, "TRAIN_FILE": "a.txt"}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
QWENS_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2}
MULTIMODAL = {
    "qwen3_5": (transformers.Qwen3_5Config, QWENS_VISION | {"out_hidden_size": 16}),
    "gemma3": (transformers.Gemma3Config, VISION | {"num_attention_heads": 2}),
}


def tensors(folder):
    return safetensors.torch.load_file(f"{folder}/model.safetensors")


def train_and_export(cli, **settings):
    write_lines("a.txt", sentences(30))
    cli(LM, "--model_dir=run", PRETRAINED="saved", **TRAINING, **settings)
    return cli("--model_dir=run", "--mode=export", "--export_dir=out")


@pytest.mark.parametrize("family", slow_except(["mixtral", "qwen3_5_moe", "glm4_moe"], "mixtral"))
def test_experts_are_read_stacked_as_well_as_one_by_one(cli, family):
    _, model, _ = save_model("saved", family, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in tensors("saved"))
    assert relative_error(our_logits("lm", "saved", IDS), their_logits(model, IDS)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_an_adapter_with_experts_and_fused_layers_goes_to_peft_and_back(cli, family):
    _, base, _ = save_model("saved", family)
    before = their_logits(base, IDS)
    train_and_export(cli, LORA_RANK=2, LORA_ALPHA=3)
    merged = their_logits(load("lm", "out"), IDS)
    assert relative_error(merged, before) > 1e-2
    adapted = peft.PeftModel.from_pretrained(base, "out/adapter").eval()
    assert any("experts.lora_A" in name for name in adapted.state_dict())
    assert relative_error(their_logits(adapted, IDS), merged) < 1e-4
    assert relative_error(our_logits("lm", "out/adapter", IDS), merged) < 1e-4


def save_multimodal(family):
    config_class, vision = MULTIMODAL[family]
    text = DECODERS[family].to_dict() | {"pad_token_id": 0}
    config = config_class(text_config=copy.deepcopy(text), vision_config=dict(vision))
    config.image_token_id = 19
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    randomize(model)
    model.save_pretrained("saved")
    save_tokenizer("saved")
    pathlib.Path("saved/preprocessor_config.json").write_text("{}")
    return model


def load_multimodal(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoint_trains_its_text_model_and_keeps_the_rest(cli, family):
    model = save_multimodal(family)
    assert relative_error(our_logits("lm", "saved", IDS), their_logits(model, IDS)) < 1e-4
    train_and_export(cli, LORA_RANK=2)
    before, after = tensors("saved"), tensors("out")
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert all("language_model" in name for name in changed)
    assert pathlib.Path("out/preprocessor_config.json").exists()

    merged = their_logits(load_multimodal("out"), IDS)
    assert relative_error(our_logits("lm", "out", IDS), merged) < 1e-4
    adapted = peft.PeftModel.from_pretrained(model, "out/adapter").eval()
    assert relative_error(their_logits(adapted, IDS), merged) < 1e-4


@pytest.mark.slow
def test_multi_token_heads_come_through_a_chain_of_runs(cli):
    save_model("saved", "glm4_moe")
    heads = {"model.layers.3.eh_proj.weight": torch.rand(3, 5), "model.layers.3.n": torch.arange(3)}
    safetensors.torch.save_file(tensors("saved") | heads, "saved/model.safetensors")
    train_and_export(cli)
    config = pathlib.Path("run/config.gin").read_text().partition("\n")[2]
    pathlib.Path("next.gin").write_text(config.replace("MODEL_DIR =", "# "))
    start = {"PRETRAINED": None, "INITIAL_CHECKPOINT_PATH": "run"}
    cli("--gin_file=next.gin", "--model_dir=next", **start, TRAIN_STEPS=1)
    cli("--model_dir=next", "--mode=export", "--export_dir=last")
    for name, tensor in heads.items():
        np.testing.assert_array_equal(tensors("last")[name], tensor, strict=True)
    assert json.loads(pathlib.Path("last/config.json").read_text())["num_nextn_predict_layers"] == 1


@pytest.mark.parametrize(
    "row",
    [
        {"images": ["cat.png"], "messages": [{"role": "user", "content": "<image> the"}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
    ],
)
def test_a_row_with_an_image_is_refused(cli, row):
    *_, tokenizer = save_model("saved", "llama")
    tokenizer.chat_template = "{% for x in messages %}{{ x.content }} </s>{% endfor %}"
    tokenizer.save_pretrained("saved")
    flags = "--mode=predict", f"--input_file={write_lines('a.jsonl', [json.dumps(row)])}"
    error = cli(LM, *flags, PRETRAINED="saved", status=2).err
    assert "a.jsonl" in error
    assert "image" in error
