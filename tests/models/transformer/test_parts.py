"""Replaced parts and patterns of layers."""

import dataclasses
import json
import pathlib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import meshtrain as mt
from meshtrain.models import Attention, Experts, FeedForward, Rotary, Transformer, TransformerBlock
from meshtrain.models.interface import Tokens, architecture
from meshtrain.pretrained.matching import matching_family
from tests.helpers import (
    TINY,
    make_experiment,
    make_run,
    synthetic_batches,
    train_steps,
)
from tests.writing import assert_decodes_as_a_whole_pass

EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"
SMALL = TINY | {
    "VOCAB_SIZE": 40,
    "WARMUP_STEPS": 0,
    "MAX_DECODE_LENGTH": 6,
    "TASK_FEATURE_LENGTHS": {"targets": 16},
    "Parallelism.unroll": False,
}
FIVE_LAYERS = SMALL | {"NUM_LAYERS": 5, "Transformer.attention_windows": [3, None]}
SIZES = {"d_model": 8, "num_heads": 2, "d_ff": 12}


@pytest.fixture
def qk_norm(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return str(EXAMPLES / "qk_norm.gin")


def assert_same_losses(split, whole):
    batches = synthetic_batches(whole, 3)
    assert_allclose(train_steps(split, batches)[1], train_steps(whole, batches)[1], atol=1e-4)


@pytest.mark.slow
def test_the_qk_norm_example_trains_on_a_mesh_and_decodes(qk_norm):
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLES.glob("qk_norm.*")) < 40
    whole = make_run(qk_norm, **SMALL)
    split = make_run(qk_norm, devices=4, **SMALL, MESH_SHAPE="batch:2,model:2")
    assert split.variable_shapes["decoder/layer_0/attention/key_norm/scale"] == "[layers=2, d_kv=4]"
    assert_same_losses(split, whole)
    assert_decodes_as_a_whole_pass(whole)


def test_the_qk_norm_example_is_planned_with_a_remainder_of_layers(qk_norm, cli):
    settings = FIVE_LAYERS | {"MIXTURE_OR_TASK_NAME": "synthetic", "MAX_PLAN_COMPILES": 0}
    del settings["MAX_DECODE_LENGTH"]
    flags = f"--gin_file={qk_norm}", "--mode=plan", "--model_dir=run"
    cli(*flags, **settings, HARDWARE="v5e-4", MESH_SHAPE="stage:2,model:2", MICROBATCHES=2)
    plan = json.loads(pathlib.Path("run/plan.json").read_text())
    attention, qk_norms, feed_forward, norms = 4 * 16 * 16, 2 * 4, 3 * 16 * 32, 2 * 16
    embedding, last_norm = 128 * 16, 16
    layer = attention + qk_norms + feed_forward + norms
    assert plan["parameters"] == embedding + 5 * layer + last_norm
    assert plan["plans"][0]["fits"]


@pytest.mark.slow
def test_a_remainder_of_layers_decodes_with_a_cache():
    assert_decodes_as_a_whole_pass(make_run("configs/lm.gin", **FIVE_LAYERS))


@pytest.mark.slow
def test_a_remainder_of_layers_trains_after_a_pipeline():
    settings = FIVE_LAYERS | {"DROPOUT_RATE": 0.1}
    pipeline = {"MESH_SHAPE": "stage:2,model:2", "MICROBATCHES": 2, "REMAT": "full"}
    split = make_run("configs/lm.gin", devices=4, **settings, **pipeline)
    assert split.lowering.is_pipelined
    assert_same_losses(split, make_run("configs/lm.gin", **settings))


class NormedKeys(Attention):
    def keys(self, x, config):
        return mt.layers.rms_norm(super().keys(x, config), "d_kv", name="key_norm")


class SquaredRelu(FeedForward):
    def __call__(self, x, d_ff, dense, config):
        hidden = mt.square(mt.relu(dense(x, d_ff, "in")))
        return dense(hidden, config.model_dim, "out", d_ff)


class NormedOutputs(TransformerBlock):
    def add_output(self, x, output, inputs):
        return super().add_output(x, inputs.config.normalize(output, "output_norm"), inputs)


class Slower(Rotary):
    def frequencies(self, pairs, base):
        return super().frequencies(pairs, base) / 4


def build(transformer, x):
    """The graph of a causal pass over one example, `[length, d_model]`, and its result."""
    with mt.Graph() as graph:
        hidden = mt.constant(x[None], {"batch": 1, "length": len(x), "d_model": x.shape[1]})
        ones = mt.ones(hidden.shape - "d_model", "int32")
        tokens = Tokens(ones, ones, ones * mt.range(ones.shape["length"]))
        return graph, transformer(hidden, tokens, training=False, causal=True)[0]


def rms_norm(x, scale):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * scale


def numpy_layer(x, weights, window, frequencies):
    """One layer with the four parts above. Rotary positions are products of complex numbers."""
    places = np.arange(len(x))

    def turned(y):
        first, second = np.split(y, 2, -1)
        return (first + 1j * second) * np.exp(1j * places[:, None, None] * frequencies)

    normed = rms_norm(x, weights["attention/norm/scale"])
    q, k, v = (
        np.einsum("ld,dhk->lhk", normed, weights[f"attention/{name}/kernel"])
        for name in ("query", "key", "value")
    )
    k = rms_norm(k, weights["attention/key_norm/scale"])
    logits = np.einsum("lhk,mhk->hlm", turned(q), turned(k).conj()).real / np.sqrt(q.shape[-1])
    distance = places[:, None] - places
    probabilities = softmax(np.where((distance >= 0) & (distance < window), logits, -np.inf), -1)
    output = np.einsum("hlm,mhk,hkd->ld", probabilities, v, weights["attention/output/kernel"])
    x = x + rms_norm(output, weights["attention/output_norm/scale"])

    hidden = rms_norm(x, weights["feed_forward/norm/scale"]) @ weights["feed_forward/in/kernel"]
    output = np.maximum(hidden, 0) ** 2 @ weights["feed_forward/out/kernel"]
    return x + rms_norm(output, weights["feed_forward/output_norm/scale"])


@pytest.mark.parametrize(
    "layers",
    [
        [("layer_0/", 0)],
        [("layer_0/", 0), ("layer_1/", 0), ("layer_0/", 1), ("layer_1/", 1)]
        + [("remainder/layer_0/", 0)],
    ],
    ids=len,
)
def test_replaced_parts_and_a_remainder_against_numpy(layers):
    transformer = Transformer(
        num_layers=len(layers),
        **SIZES,
        attention_windows=[3, None],
        rotary_base=100.0,
        attention=NormedKeys(),
        mlp=SquaredRelu(),
        block=NormedOutputs(),
        rotary=Slower(),
        local_rotary=Rotary(base=9.0),
    )
    rng = np.random.default_rng(0)
    x = rng.normal(size=(7, 8))
    graph, hidden = build(transformer, x)
    variables = {name: rng.normal(0, 0.6, v.shape.sizes) for name, v in graph.variables.items()}

    local, whole = (3, np.array([1, 1 / 3])), (np.inf, np.array([1, 1 / 10]) / 4)
    for number, (scope, index) in enumerate(layers):
        weights = {
            name.removeprefix(scope): stack[index]
            for name, stack in variables.items()
            if name.startswith(scope)
        }
        x = numpy_layer(x, weights, *(whole if number % 2 else local))
    expected = rms_norm(x, variables["norm/scale"])
    assert_allclose(mt.evaluate(hidden, variables=variables)[0], expected, atol=1e-4)


def test_a_replaced_feed_forward_network_serves_each_expert():
    transformer = Transformer(1, **SIZES, experts=Experts(4), mlp=SquaredRelu())
    graph, _ = build(transformer, np.zeros((7, 8)))
    kernel = graph.variables["layer_0/feed_forward/group_0/layer_0/in/kernel"]
    assert str(kernel.shape) == "[layers=1, experts=4, d_model=8, d_ff=12]"


PARTS = {
    "attention": NormedKeys(),
    "mlp": SquaredRelu(),
    "block": NormedOutputs(),
    "rotary": Slower(),
    "local_rotary": Rotary(),
}


@pytest.mark.parametrize("field", PARTS)
def test_a_replaced_part_is_a_change_to_a_run_saved_before_there_were_parts(field):
    plain = Transformer(4, **SIZES, attention_windows=[3, None])
    saved = [path for path in architecture(plain) if PARTS.keys().isdisjoint(path.split("."))]
    assert list(architecture(plain, saved)) == saved
    changed = dataclasses.replace(plain, **{field: PARTS[field]})
    assert architecture(changed, saved)[f"model.{field}"] == type(PARTS[field]).__name__


def test_export_refuses_a_replaced_part():
    def assert_refused(model, field, value, need):
        matching_family(model, 40)
        changed = dataclasses.replace(model.transformer, **{field: value})
        with pytest.raises(mt.UserError, match=f"needs {need} = "):
            matching_family(dataclasses.replace(model, transformer=changed), 40)

    llama = make_experiment("configs/lm.gin").model
    for field in ("attention", "mlp", "block", "rotary"):
        assert_refused(llama, field, PARTS[field], need=field)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention_windows": []}, "is empty"),
        ({"rotary": Slower(), "positions": "learned"}, "do nothing with POSITIONS = 'learned'"),
        ({"local_rotary": Slower()}, "with and without a window"),
        ({"local_rotary": Slower(), "attention_windows": [3]}, "with and without a window"),
        ({"rotary": Rotary(5.0), "rotary_base": 7.0}, "set only one"),
    ],
)
def test_settings_that_no_layer_would_read_are_refused(settings, message):
    with pytest.raises(mt.UserError, match=message):
        Transformer(2, **SIZES, **settings)
