"""Small random models of each family, saved by transformers. Nothing is downloaded."""

import json
import pathlib

import pytest
import safetensors.numpy
import torch
import transformers

from meshtrain.pretrained import writing
from tests.helpers import TINY, sentences, slow_except, write_lines
from tests.pretrained.comparison import (
    load,
    our_logits,
    relative_error,
    their_greedy,
    their_logits,
)
from tests.pretrained.random_models import CONFIGS, save_model, save_tokenizer

IDS = [3 + (7 * i) % 15 for i in range(21)]


@pytest.mark.parametrize("family", slow_except(CONFIGS, "bert", "t5", "gpt2", "llama"))
def test_logits_agree_on_a_mesh_and_after_an_export(cli, monkeypatch, family):
    config, model, _ = save_model("saved", family, max_shard_size="10KB")
    assert pathlib.Path("saved/model.safetensors.index.json").exists()
    expected = their_logits(model, IDS)
    mesh = {"MESH_SHAPE": "batch:2,model:2", "STORAGE_LAYOUT": "d_model:batch"}
    if family == "gpt_neo":  # Its two kinds of layer interleave within each stage.
        mesh["MESH_SHAPE"] = "batch:2,stage:2"
    assert relative_error(our_logits(config, "saved", IDS, devices=4, **mesh), expected) < 1e-5

    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 10_000 if family == "gpt2" else 10**9)
    result = cli(
        f"--gin_file=configs/{config}.gin", "--mode=export", "--export_dir=out", PRETRAINED="saved"
    )
    assert "not used" not in result.err
    assert relative_error(their_logits(load(config, "out"), IDS), expected) < 1e-5


@pytest.mark.parametrize(("family", "beams"), [("gpt_neo", 1), ("t5", 3)])
def test_generation_agrees(cli, family, beams):
    config, model, tokenizer = save_model("saved", family)
    prompts = sentences(5)
    flags = (
        f"--gin_file=configs/{config}.gin",
        "--mode=predict",
        f"--input_file={write_lines('a.txt', prompts)}",
    )
    rows = cli(*flags, PRETRAINED="saved", MAX_DECODE_LENGTH=9, BEAM_SIZE=beams).rows
    expected = [their_greedy(config, model, tokenizer, p, 9, num_beams=beams) for p in prompts]
    assert any(expected)
    assert [row["prediction"].strip() for row in rows] == expected


@pytest.mark.slow
def test_a_pipeline_evaluates_predicts_and_exports_as_one_device_does(cli):
    config, model, _ = save_model("saved", "gpt_neo")
    file = write_lines("a.txt", sentences(3))
    flags = f"--gin_file=configs/{config}.gin", "--gin.PRETRAINED=saved"
    flags += "--gin.TASK_FEATURE_LENGTHS={'targets':16}", "--gin.MAX_DECODE_LENGTH=4"
    pipeline = {"devices": 4, "MESH_SHAPE": "stage:2,model:2", "MICROBATCHES": 2}

    predict = *flags, "--mode=predict", f"--input_file={file}"
    assert cli(*predict, **pipeline).rows == cli(*predict).rows
    evaluate = *flags, "--mode=eval", f"--gin.EVAL_FILE={file}"
    expected = cli(*evaluate).rows[0]["loss"]
    assert cli(*evaluate, **pipeline).rows[0]["loss"] == pytest.approx(expected, rel=1e-5)
    cli(*flags, "--mode=export", "--export_dir=out", **pipeline)
    assert relative_error(their_logits(load(config, "out"), IDS), their_logits(model, IDS)) == 0


def test_scores_are_log_likelihoods(cli):
    _, model, tokenizer = save_model("saved", "llama")
    file = write_lines("a.jsonl", [json.dumps({"inputs": "the cat", "targets": " sat on the mat"})])
    (row,) = cli(
        "--gin_file=configs/lm.gin", "--mode=score", f"--input_file={file}", PRETRAINED="saved"
    ).rows
    ids = tokenizer("the cat sat on the mat")["input_ids"]
    log_probabilities = torch.tensor(their_logits(model, ids)).log_softmax(-1)
    assert row["score"] == pytest.approx(
        sum(log_probabilities[i - 1, ids[i]].item() for i in range(2, 6)), rel=1e-5
    )
    assert (row["tokens"], row["is_greedy"]) == (4, False)


def test_a_context_is_cut_from_the_left_only_when_asked(cli):
    _, model, tokenizer = save_model("saved", "gpt2", {"n_positions": 8})
    ending = "red bird flew on the old house"
    word = their_greedy("lm", model, tokenizer, ending, 1)
    rows = [{"inputs": f"{x}{ending}", "targets": f" {word}"} for x in ("", "the big cat sat ")]
    file = write_lines("a.jsonl", map(json.dumps, rows))
    flags = "--gin_file=configs/lm.gin", "--mode=score", f"--input_file={file}"
    assert "CUT_CONTEXT" in cli(*flags, PRETRAINED="saved", status=2).err
    short, long = cli(*flags, PRETRAINED="saved", CUT_CONTEXT=True).rows
    assert short["is_greedy"]
    assert long["score"] == pytest.approx(short["score"], abs=1e-5)


@pytest.mark.slow
def test_a_classifier_names_its_new_weights_learns_and_exports(cli):
    save_model("saved", "bert")
    rows = [f"{text}\t{int('cat' in text)}" for text in sentences(200)]
    file = write_lines("a.tsv", ["inputs\ttargets", *rows])
    flags = "--gin_file=configs/bert_classifier.gin", "--model_dir=run"
    settings = {"PRETRAINED": "saved", "TRAIN_FILE": file, "EVAL_FILE": file, "LABELS": "other,cat"}
    assert (
        "classifier/kernel: there is no classifier.weight"
        in cli(*flags, "--mode=eval", status=2, **settings).err
    )
    err = cli(
        *flags,
        **settings,
        TRAIN_STEPS=80,
        LEARNING_RATE=0.02,
        DROPOUT_RATE=0,
        TASK_FEATURE_LENGTHS={"inputs": 32},
    ).err
    assert "start from scratch: pooler/kernel, pooler/bias, classifier/kernel" in err
    assert "not used: cls.predictions.bias" in err

    pathlib.Path("saved").rename("gone")
    predictions = [
        row["prediction"] for row in cli(flags[1], "--mode=predict", f"--input_file={file}").rows
    ]
    assert predictions == ["cat" if row[-1] == "1" else "other" for row in rows]
    cli(flags[1], "--mode=export")
    classify = transformers.pipeline("text-classification", "run/export/80")
    assert [result["label"] for result in classify(sentences(200))] == predictions


@pytest.mark.parametrize("config", ["lm", "t5"])
@pytest.mark.slow
def test_a_model_trained_from_scratch_exports_with_its_tokenizer(cli, config):
    file = write_lines("a.tsv", ["inputs\ttargets", *(f"{text}\t{text}" for text in sentences(99))])
    settings = TINY | {
        "NUM_LAYERS": 1,
        "VOCAB_SIZE": 160,
        "TRAIN_STEPS": 60,
        "LEARNING_RATE": 0.03,
        "WARMUP_STEPS": 5,
    }
    cli(f"--gin_file=configs/{config}.gin", "--model_dir=run", **settings, TRAIN_FILE=file)
    cli("--model_dir=run", "--mode=export", "--export_dir=out")
    assert "not empty" in cli("--model_dir=run", "--mode=export", "--export_dir=out", status=2).err
    prompts = sentences(3, seed=1)
    rows = cli(
        "--model_dir=run",
        "--mode=predict",
        f"--input_file={write_lines('a.txt', prompts)}",
        MAX_DECODE_LENGTH=5,
    ).rows
    model, tokenizer = load(config, "out"), transformers.AutoTokenizer.from_pretrained("out")
    expected = [their_greedy(config, model, tokenizer, prompt, 5).strip() for prompt in prompts]
    assert any(expected)
    assert [row["prediction"].strip() for row in rows] == expected


def edit_config(**changes):
    path = pathlib.Path("saved/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_weight():
    weights = safetensors.numpy.load_file("saved/model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    safetensors.numpy.save_file(weights, "saved/model.safetensors")


def quantize_a_weight():
    weights = safetensors.numpy.load_file("saved/model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].astype("int8")
    safetensors.numpy.save_file(weights, "saved/model.safetensors")


@pytest.mark.parametrize(
    ("damage", "settings", "message"),
    [
        (
            lambda: save_tokenizer("saved", 9),
            {},
            "has 28 tokens, but the model's vocabulary has only 20",
        ),
        (lambda: edit_config(vocab_size=5000), {}, "has 19 tokens, but"),
        (drop_weight, {}, "there is no model.layers.1.mlp.up_proj.weight"),
        (lambda: edit_config(intermediate_size=32), {}, "is [24, 16], not [32, 16]"),
        (lambda: edit_config(rope_parameters={"rope_type": "dynamic"}), {}, "'dynamic'"),
        (lambda: edit_config(rope_scaling={"type": "linear"}), {}, "but no factor"),
        (lambda: edit_config(partial_rotary_factor=0.5), {}, "has partial_rotary_factor = 0.5"),
        (lambda: edit_config(mlp_bias=True), {}, "there is no model.layers.0.mlp.gate_proj.bias"),
        (lambda: edit_config(quantization_config={"quant_method": "gptq"}), {}, "quantized (gptq)"),
        (quantize_a_weight, {}, "I8"),
        (lambda: edit_config(model_type="mamba"), {}, "of the type 'mamba'"),
        (lambda: edit_config(model_type="t5"), {}, "use it with --gin_file=configs/t5.gin"),
        (
            lambda: pathlib.Path("saved/model.safetensors").rename("saved/pytorch_model.bin"),
            {},
            "never read",
        ),
        (
            lambda: pathlib.Path("saved/model.safetensors").write_bytes(b"cut"),
            {},
            "Download it again",
        ),
        (lambda: None, {"D_MODEL": 64}, "D_MODEL = 64, but"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(cli, damage, settings, message):
    save_model("saved", "llama")
    damage()
    assert (
        message
        in cli(
            "--gin_file=configs/lm.gin", "--mode=export", status=2, PRETRAINED="saved", **settings
        ).err
    )
