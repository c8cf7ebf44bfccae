"""Packed kernels against bitsandbytes, and QLoRA against transformers with PEFT."""

import json
import pathlib

import bitsandbytes.functional as bnb
import jax
import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import meshtrain as mt
from meshtrain.language import Shape
from meshtrain.language.packing import Packing
from meshtrain.training.generation.programs import Programs
from tests.helpers import assert_same_run, collectives, losses, make_run, sentences, write_lines
from tests.pretrained.comparison import load, relative_error, their_logits
from tests.pretrained.random_models import save_model

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
IDS = [3, 9, 4, 12, 7, 5]
MESH = {"MESH_SHAPE": "batch:2,model:2", "STORAGE_LAYOUT": "d_model:batch"}
QLORA = {"PRETRAINED": "base", "LORA_RANK": 2, "FROZEN_DTYPE": "nf4", "TRAIN_FILE": "a.txt"}
QLORA |= {"BATCH_SIZE": 4, "TASK_FEATURE_LENGTHS": {"targets": 16}, "LOG_PERIOD": 1}
QLORA |= {"LEARNING_RATE": 0.02, "WARMUP_STEPS": 0, "LEARNING_RATE_DECAY": "constant"}
LM = "--gin_file=configs/lm.gin"


def by_bitsandbytes(weight):
    return bnb.dequantize_4bit(*bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4"))


def in_nf4(folder):
    model = load("lm", folder)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = by_bitsandbytes(weight.data)
    return model


def test_nf4s_values_are_bitsandbytes():
    weight = torch.randn(96, 256, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    packing = Packing("nf4", Shape("heads:8,d_kv:32"), Shape("d_model:96"))
    codes, scales = jax.jit(packing.pack)(weight.numpy().T.reshape(8, 32, 96))
    assert codes.nbytes + scales.nbytes == weight.numel() * (1 / 2 + 4 / 64)
    ours = jax.jit(packing.unpack)(codes, scales).reshape(256, 96).T
    np.testing.assert_array_equal(ours, by_bitsandbytes(weight))


@settings(max_examples=8)
@given(st.sampled_from(["nf4", "int8"]), st.integers(1, 80), st.integers(-20, 20))
def test_any_size_is_rounded_once_and_by_little(dtype, half, power):
    kernel = np.float32(np.random.default_rng(0).normal(size=(2, 2 * half, 3)) * 10.0**power)
    packing = Packing(dtype, Shape([("a", 2 * half)]), Shape("b:3"))
    rounded = jax.jit(lambda x: packing.unpack(*packing.pack(x)))
    once = rounded(kernel)
    np.testing.assert_array_equal(rounded(once), once)
    widest_gap = 0.304 if dtype == "nf4" else 1.001 / 127
    assert np.abs(once - kernel).max() <= widest_gap / 2 * np.abs(kernel).max()


def test_a_public_model_is_packed_for_prediction(cli):
    save_model("base", "llama", WIDE)
    model = mt.load("base", FROZEN_DTYPE="nf4")
    assert model.variables["decoder/layer_0/feed_forward/down/kernel"].dtype == np.uint8
    assert relative_error(model.logits([IDS])[0], their_logits(in_nf4("base"), IDS)) < 1e-5


@pytest.mark.slow
def test_qlora_on_a_mesh_resumes_and_exports_what_was_trained(cli):
    save_model("base", "llama", WIDE)
    write_lines("a.txt", sentences(30))
    cli(LM, "--model_dir=one", **QLORA, TRAIN_STEPS=4)
    cli(LM, "--model_dir=run", **QLORA, TRAIN_STEPS=2)
    assert (
        "was trained with FROZEN_DTYPE"
        in cli("--model_dir=run", status=2, FROZEN_DTYPE="int8", TRAIN_STEPS=4).err
    )
    cli("--model_dir=run", TRAIN_STEPS=4)
    assert_same_run("run", "one", 4)
    cli(LM, "--model_dir=mesh", devices=4, **QLORA, **MESH, TRAIN_STEPS=4)
    assert losses("mesh") == pytest.approx(losses("one"), rel=1e-4)

    saved = json.loads(pathlib.Path("run/frozen/1/metadata/metadata").read_text())
    kernels = {x["dtype"] for k, x in saved["arrays"]["variables"].items() if k.endswith("kernel")}
    assert kernels == {"uint8"}
    cli("--model_dir=mesh", "--mode=export", "--export_dir=out", devices=4)
    trained = mt.load("run").logits([IDS])[0]
    adapted = peft.PeftModel.from_pretrained(in_nf4("base"), "out/adapter")
    assert relative_error(their_logits(in_nf4("base"), IDS), trained) > 0.01
    for other in load("lm", "out"), adapted:
        assert relative_error(their_logits(other, IDS), trained) < 1e-4
    assert relative_error(mt.load("run", FROZEN_DTYPE=None).logits([IDS])[0], trained) < 1e-5
    record = json.loads(pathlib.Path("out/adapter/meshtrain-base.json").read_text())
    assert record == {"base": str(pathlib.Path("base").resolve()), "FROZEN_DTYPE": "nf4"}

    # A run with no adapters and nothing packed starts from the merged model.
    merged = {"PRETRAINED": None, "INITIAL_CHECKPOINT_PATH": "run", "MODEL_DIR": "next"}
    merged |= {"LORA_RANK": None, "FROZEN_DTYPE": None, "TRAIN_STEPS": 1, "LEARNING_RATE": 1e-12}
    cli("--gin_file=run/config.gin", **merged)
    assert relative_error(mt.load("next").logits([IDS])[0], trained) < 1e-5


@pytest.mark.slow
def test_a_teacher_is_packed_and_its_student_is_not(cli):
    save_model("base", "llama", WIDE)
    in_nf4("base").save_pretrained("rounded")
    pathlib.Path("rounded/tokenizer.json").write_bytes(
        pathlib.Path("base/tokenizer.json").read_bytes()
    )
    write_lines("a.txt", sentences(30))
    both = QLORA | {"LORA_RANK": None, "TRAIN_STEPS": 2}
    cli("--gin_file=configs/distill.gin", "--model_dir=a", **both, TEACHER="base")
    cli(
        "--gin_file=configs/distill.gin",
        "--model_dir=b",
        **both | {"FROZEN_DTYPE": None},
        TEACHER="rounded",
    )
    assert losses("a") == pytest.approx(losses("b"), rel=1e-3)
    assert all(x.dtype == np.float32 for x in mt.load("a").variables.values())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_packed_experts_decode_as_their_export_does(cli, family):
    save_model("base", family)
    cli(LM, "--mode=export", "--export_dir=out", PRETRAINED="base", FROZEN_DTYPE="int8")
    packed, exported = mt.load("base", FROZEN_DTYPE="int8"), mt.load("out")
    expected = their_logits(load("lm", "out"), IDS)
    assert relative_error(packed.logits([IDS])[0], expected) < 1e-5
    assert 1e-4 < relative_error(their_logits(load("lm", "base"), IDS), expected) < 0.1
    assert packed.predict(["the cat"]) == exported.predict(["the cat"])


def test_fsdp_gathers_codes_and_the_backward_pass_keeps_no_kernel():
    sizes = {"NUM_LAYERS": 6, "D_MODEL": 64, "D_FF": 192, "BATCH_SIZE": 2}
    settings = {"LORA_RANK": 2, "FROZEN_DTYPE": "nf4", "STORAGE_LAYOUT": "d_model:batch"}
    step = make_run("configs/lm.gin", devices=2, **sizes, **settings).train_step.lower().compile()
    gathered = collectives(step, "all-gather")
    assert (32, 192) in gathered
    assert (64, 192) not in gathered
    assert "f32[6,64,192]" not in step.as_text()


def test_a_decoding_step_does_not_unpack_every_layer_at_once():
    sizes = {"NUM_LAYERS": 6, "D_MODEL": 256, "D_FF": 1024, "VOCAB_SIZE": 40}
    run = make_run("configs/lm.gin", **sizes, LORA_RANK=2, FROZEN_DTYPE="nf4")
    programs, tokens = Programs(run.loaded, 2, {"targets": 64}), np.zeros(2, np.int32)
    step = programs.step.lower(programs.abstract_rows, programs.abstract_weights, tokens, tokens)
    one_layer = 4 * (4 * 256 * 256 + 3 * 256 * 1024)
    assert step.compile().memory_analysis().temp_size_in_bytes < 2 * one_layer


def test_with_nothing_frozen_it_is_refused(cli):
    assert (
        "there are none"
        in cli(LM, status=2, FROZEN_DTYPE="nf4", MIXTURE_OR_TASK_NAME="synthetic").err
    )
