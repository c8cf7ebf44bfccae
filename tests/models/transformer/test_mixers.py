"""Each kind of layer, made from gin, in packed rows, in decoding and under each parallelism."""

import functools
import json
import pathlib

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.helpers import TINY, make_run, slow_except, synthetic_batches, train_steps
from tests.writing import (
    assert_decodes_as_a_whole_pass,
    assert_greedy,
    lively_variables,
    whole_pass,
)

SMALL = TINY | {"VOCAB_SIZE": 40, "WARMUP_STEPS": 0, "Parallelism.unroll": False}
SMALL |= {"TASK_FEATURE_LENGTHS": {"targets": 160}}
EXPERTS = {"Transformer.experts": "@Experts()", "NUM_EXPERTS": 4, "CAPACITY_FACTOR": None}
KINDS = {
    "delta net": {
        "Transformer.mixers": "[@GatedDeltaNet(),None]",
        "Transformer.attention": "@GatedAttention()",
        "GatedDeltaNet.num_key_heads": 2,
        "Rotary.fraction": 0.5,
        "Transformer.rotary": "@Rotary()",
        "NUM_LAYERS": 4,
    },
    "latent": {
        "Transformer.attention": "@LatentAttention()",
        "LatentAttention.kv_rank": 6,
        "LatentAttention.query_rank": 8,
        "LatentAttention.d_rotary": 2,
        "LatentAttention.d_value": 3,
        "Transformer.dense_layers": 1,
        "Experts.router": "@SigmoidRouter()",
        "Experts.shared": "@SharedExperts()",
        "SigmoidRouter.num_groups": 2,
        "NUM_LAYERS": 3,
        **EXPERTS,
    },
    "sinks": {
        "Transformer.attention": "@SinkAttention()",
        "Transformer.attention_windows": [3, None],
        "Transformer.rotary_layers": [True, False],
        "Transformer.mlp": "@ClampedSwiGLU()",
        "Transformer.biases": "all",
        "NUM_KV_HEADS": 2,
        "NUM_LAYERS": 4,
        **EXPERTS,
    },
    "shared keys": {
        "Transformer.attention": "@NormedValueAttention()",
        "Transformer.attention_windows": [5, None],
        "Transformer.shared_kv_layers": 2,
        "Transformer.layer_embeddings": "@LayerEmbeddings()",
        "Transformer.block": "@ScaledBlock()",
        "LayerEmbeddings.size": 4,
        "NUM_LAYERS": 6,
    },
    "sharpened": {
        "Transformer.attention": "@SharpenedAttention()",
        "SharpenedAttention.original_length": 2,
        "Transformer.qk_norm": "all_heads",
        "Transformer.norm_placement": "output",
    },
}
MESHES = {
    "context": {"MESH_SHAPE": "context:2,model:2"},
    "pipeline": {"MESH_SHAPE": "stage:2,batch:2", "MICROBATCHES": 2, "REMAT": "full"},
    "expert": {"MESH_SHAPE": "expert:2,model:2", "STORAGE_LAYOUT": "d_model:expert"},
}
tokens = st.integers(3, 39)


@functools.cache
def model(kind):
    run = make_run("configs/lm.gin", **SMALL | KINDS[kind] | {"BATCH_SIZE": 2})
    return run, lively_variables(run)


@pytest.mark.parametrize("kind", slow_except(KINDS, "delta net"))
@hypothesis.settings(max_examples=12)
@hypothesis.given(
    sizes=st.lists(st.sampled_from([1, 2, 3, 7, 30, 53]), min_size=3, max_size=3),
    which=st.integers(0, 2),
)
@hypothesis.example(sizes=[64, 65, 2], which=1)
def test_a_packed_document_gives_what_it_gives_alone(kind, sizes, which):
    rng = np.random.default_rng(sizes)
    documents = [{"targets": rng.integers(3, 40, size).tolist()} for size in sizes]
    (packed, _), (alone, _) = whole_pass(*model(kind), [documents, [documents[which]]])
    start, size = sum(sizes[:which]), sizes[which]
    assert_allclose(packed[start : start + size], alone[:size], atol=2e-3)


@pytest.mark.parametrize("kind", slow_except(KINDS, "delta net"))
@hypothesis.settings(max_examples=8)
@hypothesis.given(
    prompts=st.lists(st.lists(tokens, min_size=1, max_size=30), min_size=4, max_size=4),
    limits=st.lists(st.integers(1, 12), min_size=4, max_size=4),
)
def test_cached_decoding_equals_uncached(kind, prompts, limits):
    assert_greedy(*model(kind), prompts, max_tokens=limits)


@functools.cache
def on_one_device(kind):
    settings = SMALL | KINDS[kind] | {"TASK_FEATURE_LENGTHS": {"targets": 16}}
    run = make_run("configs/lm.gin", **settings)
    batches = synthetic_batches(run, 3)
    _, losses, state = train_steps(run, batches)
    return settings, batches, losses, {name: np.array(x) for name, x in state.variables.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        ("delta net", "context"),
        ("latent", "expert"),
        ("sinks", "context"),
        ("shared keys", "pipeline"),
    ],
)
def test_a_mesh_trains_and_decodes_as_one_device(kind, mesh):
    settings, batches, expected, variables = on_one_device(kind)
    run = make_run("configs/lm.gin", devices=4, **settings | MESHES[mesh])
    _, losses, state = train_steps(run, batches)
    assert_allclose(losses, expected, atol=1e-4)
    for name in variables:
        if name.endswith("choice_bias"):
            assert variables[name].any()
            assert_allclose(state.variables[name], variables[name])
    assert_decodes_as_a_whole_pass(run)


def test_a_recurrence_of_one_chunk_lowers_with_offload():
    settings = {"TASK_FEATURE_LENGTHS": {"targets": 64}, "REMAT": "full", "OFFLOAD": "activations"}
    run = make_run("configs/lm.gin", **SMALL | KINDS["delta net"] | settings)
    step = run.train_step
    assert "host" in str(jax.make_jaxpr(step)(step.abstract_state, step.abstract_batch)).lower()


@pytest.mark.slow
def test_the_planner_finds_a_layout_for_a_hybrid(cli):
    settings = (
        SMALL | KINDS["delta net"] | {"MIXTURE_OR_TASK_NAME": "synthetic", "MAX_PLAN_COMPILES": 0}
    )
    flags = "--gin_file=configs/lm.gin", "--mode=plan", "--model_dir=run"
    cli(*flags, **settings, HARDWARE="v5e-4", MESH_SHAPE="auto")
    assert json.loads(pathlib.Path("run/plan.json").read_text())["plans"][0]["fits"]


@pytest.mark.slow
def test_a_balancing_bias_moves_against_the_load():
    """A bias of 9 sends every token to the first two experts."""
    settings = SMALL | EXPERTS | {"Experts.router": "@SigmoidRouter()", "NUM_LAYERS": 1}
    run = make_run("configs/lm.gin", **settings | {"SigmoidRouter.bias_rate": 0.25})
    name, variables = "decoder/layer_0/feed_forward/choice_bias", run.lowering.initialize()
    variables[name] += np.array([9, 9, 0, 0])
    (batch,) = synthetic_batches(run, 1)
    step, state = run.train_step.executable(), run.train_step.initial_state(variables)
    state, _ = step(state, {x: batch[x] for x in run.train_step.abstract_batch})
    assert state.variables[name].tolist() == [[8.75, 8.75, 0.25, 0.25]]
