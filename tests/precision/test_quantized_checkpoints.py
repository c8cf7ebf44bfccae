"""Quantized checkpoints give the logits of their unpacked weights in transformers."""

import json
import pathlib
import shutil

import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import meshtrain as mt
from tests.helpers import slow
from tests.pretrained.comparison import load, relative_error, their_logits
from tests.pretrained.random_models import save_model

IDS = [3, 9, 4, 12, 7, 5]
BLOCK = [5, 6]  # No side is a multiple of these, as one of DeepSeek's is not of 128.


def in_fp8(name, weight):
    if "proj" not in name or weight.ndim < 2:
        return weight, {name: weight}
    rows, columns = (-(-n // size) for n, size in zip(weight.shape[-2:], BLOCK, strict=True))
    scales = torch.rand(*weight.shape[:-2], rows, columns) / 100 + 0.01
    each = torch.kron(scales, torch.ones(BLOCK))[..., : weight.shape[-2], : weight.shape[-1]]
    values = (weight / each).to(torch.float8_e4m3fn)
    return values.float() * each, {name: values, f"{name}_scale_inv": scales}


def in_mxfp4(name, weight):
    if not name.endswith("_proj"):
        return weight, {name: weight}
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
    unpacked = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return unpacked, {f"{name}_blocks": blocks, f"{name}_scales": scales}


def save_both(family, quantize, scheme, changes):
    save_model("unpacked", family, changes)
    shutil.copytree("unpacked", "quantized")
    plain, packed = {}, {}
    for name, weight in safetensors.torch.load_file("unpacked/model.safetensors").items():
        plain[name], parts = quantize(name, weight)
        packed |= parts
    assert len(packed) > len(plain)
    for folder, tensors in {"unpacked": plain, "quantized": packed}.items():
        safetensors.torch.save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    config = pathlib.Path("quantized/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": scheme}))


FP8 = in_fp8, {"quant_method": "fp8", "weight_block_size": BLOCK}, {}
MXFP4 = in_mxfp4, {"quant_method": "mxfp4"}, {"hidden_size": 64, "intermediate_size": 32}


@pytest.mark.parametrize(
    ("family", "form"), [("qwen3", FP8), slow("deepseek_v3", FP8), slow("gpt_oss", MXFP4)]
)
def test_it_loads_and_exports_as_floats(cli, family, form):
    save_both(family, *form)
    expected = their_logits(load("lm", "unpacked"), IDS)
    assert relative_error(mt.load("quantized").logits([IDS])[0], expected) < 1e-5
    cli("--gin_file=configs/lm.gin", "--mode=export", "--export_dir=out", PRETRAINED="quantized")
    assert relative_error(their_logits(load("lm", "out"), IDS), expected) < 1e-5


def test_scales_of_other_blocks_are_refused(cli):
    save_both("qwen3", in_fp8, {"quant_method": "fp8", "weight_block_size": [4, 4]}, {})
    with pytest.raises(mt.UserError, match=r"weight_scale_inv is .* does not suit"):
        mt.load("quantized")
