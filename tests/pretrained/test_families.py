"""Today's decoders against transformers. test_random_models.py has their logits and exports."""

import json
import pathlib

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from meshtrain.data.rows.packing import make_rows
from meshtrain.pretrained.matching import matching_family
from tests.helpers import make_run, sentences, write_lines
from tests.pretrained.comparison import load, our_logits, relative_error, their_greedy, their_logits
from tests.pretrained.random_models import DECODERS, LINEAR, LLAMA_3, SHORT, save_model

IDS = [3 + (7 * i) % 15 for i in range(21)]
LM = "--gin_file=configs/lm.gin"
# test_random_models.py has the logits of these too. Others here have all their parts.
FAMILIES = [x for x in DECODERS if x not in ("mistral", "qwen3", "moonlight")]


def rewrite_config(drop=(), **changes):
    path = pathlib.Path("saved/config.json")
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_greedy_decoding_agrees_beyond_the_window(cli, family):
    config, model, tokenizer = save_model("saved", family)
    prompts = sentences(4)
    file = write_lines("a.txt", prompts)
    rows = cli(
        LM, "--mode=predict", f"--input_file={file}", PRETRAINED="saved", MAX_DECODE_LENGTH=14
    ).rows
    expected = [their_greedy(config, model, tokenizer, prompt, 14) for prompt in prompts]
    assert any(expected)
    assert [row["prediction"].strip() for row in rows] == expected


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_gradients_agree(cli, family):
    """Their gradients are saved in place of their weights, and so come to our names and shapes."""
    _, model, _ = save_model("saved", family)
    ids = torch.tensor([IDS])
    model(ids, labels=ids).loss.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained("gradients")

    settings = {"TASK_FEATURE_LENGTHS": {"targets": 24}, "BATCH_SIZE": 1, "Z_LOSS": 0}
    run = make_run("configs/lm.gin", PRETRAINED="saved", **settings)
    rows = make_rows([{"targets": IDS}], run.model.features(), run.corpus.encoder.token_ids)
    ours, _, _ = jax.jit(run.train_step.gradients)(run.initial_variables(), rows, 0)
    of_gradients = make_run(
        "configs/lm.gin", PRETRAINED="gradients", VOCABULARY="saved", **settings
    )
    theirs = of_gradients.initial_variables()
    assert all(name.endswith(("choice_bias", "output_scale")) for name in theirs.keys() ^ ours)
    for name, found in ours.items():
        # Gemma 4's attention magnifies rounding: transformers is 8e-5 from itself in float64.
        rounding = 1e-4 * max(1, float(abs(theirs[name]).max())) if family == "gemma4" else 2e-5
        np.testing.assert_allclose(found, theirs[name], atol=rounding, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("llama3", {"rope_theta": 50.0, "rope_scaling": LLAMA_3 | SHORT}),
        ("mistral", {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("gemma2", {"rope_theta": 1e4}),
        (
            "gemma3",
            {
                "rope_theta": 50.0,
                "rope_local_base_freq": 9.0,
                "rope_scaling": LINEAR,
                "sliding_window_pattern": 3,
            },
        ),
    ],
)
def test_a_config_as_transformers_4_writes_it_gives_the_same_model(cli, family, older):
    save_model("saved", family)
    expected = make_run("configs/lm.gin", PRETRAINED="saved").model
    rewrite_config(drop=("rope_parameters", "layer_types", "dtype"), torch_dtype="float32", **older)
    assert make_run("configs/lm.gin", PRETRAINED="saved").model == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"Parallelism.attention": "triton"}),
        ("gemma2", {"Parallelism.attention": "blockwise"}),
        ("gemma3", {"MESH_SHAPE": "context:2,model:2"}),
        ("mixtral", {"MESH_SHAPE": "expert:2,model:2"}),
        ("qwen3", {"MESH_SHAPE": "stage:2,model:2"}),
    ],
)
def test_options_work_in_kernels_and_under_each_parallelism(cli, family, settings):
    _, model, _ = save_model("saved", family)
    devices = 4 if "MESH_SHAPE" in settings else 1
    ours = our_logits("lm", "saved", IDS, devices, **settings)
    assert relative_error(ours, their_logits(model, IDS)) < 1e-5


def test_an_unknown_field_is_refused_until_the_user_waives_it(cli):
    save_model("saved", "llama")
    rewrite_config(residual_multiplier=0.2, unused_switch=False)
    export = LM, "--mode=export", "--export_dir=out", "--gin.PRETRAINED=saved"
    assert "IGNORED_CONFIG_FIELDS = ['residual_multiplier']" in cli(*export, status=2).err
    cli(*export, IGNORED_CONFIG_FIELDS="residual_multiplier")


def test_an_output_head_beside_tied_is_used_as_transformers_uses_it(cli):
    save_model("saved", "llama")
    rewrite_config(tie_word_embeddings=True)
    expected = their_logits(load("lm", "saved"), IDS)
    assert relative_error(our_logits("lm", "saved", IDS), expected) < 1e-5


def test_an_export_keeps_the_chat_template_and_the_padding_id(cli):
    *_, tokenizer = save_model("saved", "qwen3", {"pad_token_id": 2})
    tokenizer.chat_template = "{{ messages[0].content }} cat"
    tokenizer.save_pretrained("saved")
    cli(LM, "--mode=export", "--export_dir=out", PRETRAINED="saved")
    exported = transformers.AutoTokenizer.from_pretrained("out")
    chat = [{"role": "user", "content": "the"}]
    assert exported.apply_chat_template(chat, tokenize=False) == "the cat"
    assert transformers.AutoConfig.from_pretrained("out").pad_token_id == 2
    names = json.loads(pathlib.Path("out/tokenizer_config.json").read_text())["model_input_names"]
    assert names == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("source", ["PRETRAINED", "INITIAL_CHECKPOINT_PATH"])
@pytest.mark.slow
def test_a_grown_model_keeps_what_was_trained(cli, source):
    save_model("saved", "llama")
    small = {
        "TRAIN_STEPS": 1,
        "LEARNING_RATE": 0,
        "TRAIN_FILE": write_lines("a.txt", sentences(99)),
    }
    start = {"PRETRAINED": "saved"}
    if source == "INITIAL_CHECKPOINT_PATH":
        cli(LM, "--model_dir=first", **start, **small)
        sizes = {"D_MODEL": 16, "NUM_HEADS": 4, "NUM_KV_HEADS": 2, "D_FF": 24, "VOCAB_SIZE": 20}
        start = {source: "first", "Embedding.tied": False, **sizes}
        start |= {"Transformer.norm_epsilon": 1e-6}
        start |= {"D_KV": 4, "Transformer.rotary_base": 500, "Transformer.max_positions": 2048}
    grow = {"NUM_LAYERS": 3, **start, **small}
    assert "NEW_VARIABLES" in cli(LM, "--model_dir=run", **grow, status=2).err
    assert "keep the layers" in cli(LM, "--model_dir=run", NEW_VARIABLES="decoder/.*", **grow).err
    cli("--model_dir=run", "--mode=export", "--export_dir=out")
    before, after = (
        safetensors.numpy.load_file(f"{x}/model.safetensors") for x in ("saved", "out")
    )
    np.testing.assert_equal({name: after[name] for name in before}, before)
    assert after["model.layers.2.mlp.up_proj.weight"].std() > 0.1


@pytest.mark.parametrize(
    ("size", "published"),
    [
        ("llama3_8b", 8_030_261_248),
        ("llama3_70b", 70_553_706_496),
        ("llama3_405b", 405_853_388_800),
        ("llama3_2_1b", 1_235_814_400),
        ("mistral_7b", 7_241_732_096),
        ("mixtral_8x7b", 46_702_792_704),
        ("qwen3_0_6b", 596_049_920),
        ("qwen3_8b", 8_190_735_360),
        ("qwen3_30b_a3b", 30_532_122_624),
        ("gemma3_1b", 999_885_952),
        ("gemma3_12b", 11_766_034_176),
        ("qwen3_5_9b", 8_953_803_264),
        ("qwen3_5_35b_a3b", 34_660_610_688),
        ("gemma4_31b", 30_697_345_280),
        ("gpt_oss_20b", 20_914_757_184),
        ("deepseek_v3", 671_026_404_352),
    ],
)
def test_a_size_file_has_the_published_number_of_parameters(size, published):
    run = make_run("configs/lm.gin", f"models/lm/{size}.gin")
    tokens = run.corpus.encoder.token_ids.size
    shapes = [variable.shape for variable in run.lowering.graph.all_variables if variable.trainable]
    assert sum((x.resize("vocab", tokens) if "vocab" in x else x).size for x in shapes) == published

    _, config = matching_family(run.model, tokens)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
    assert theirs.num_parameters() == published
