"""The calls to cuDNN, answered by `pretended_gpu.py` on a CPU, or compiled, or run on a GPU."""

import functools
import inspect
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.interpreters.partial_eval import dce_jaxpr
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.lowering.kernels.cudnn import primitives
from meshtrain.planning.hardware.compiler import target_devices
from meshtrain.planning.hardware.machines import Hardware
from tests.helpers import TINY, make_run, slow_except, synthetic_batches
from tests.lowering.kernels.test_attention_kernels import MASKS, SPLIT, attention_graph
from tests.pretended_gpu import pretend

LENGTH = 64  # A round has room for two documents a row.
NATIVE = {
    "causal and packed": MASKS["causal and packed"],
    "packed causal window": {"causal": True, "window": 5, "packed": True},
    "packed": {"packed": True},
    "causal window": {"causal": True, "window": 20},
    "none": {},
    "sinks": {"causal": True, "window": 20, "sinks": True},
    "packed sinks": {"causal": True, "sinks": True, "packed": np.arange(LENGTH) // [[9], [40]]},
}
ONE_TOKEN_DOCUMENTS = np.tile(np.arange(1, LENGTH + 1), (2, 1))


def on_a_gpu(shape=""):
    mesh = mt.Mesh(shape)
    mesh.platform, mesh.compute_capability = "gpu", 9.0
    return mesh


def assert_close(found, expected):
    for fused, plain in zip(found, expected, strict=True):
        plain = np.float32(plain)
        assert_allclose(np.float32(fused), plain, atol=0.02 * max(1, abs(plain).max()))


def assert_as_plain(kernel, graph, outputs, mesh, layout=""):
    lowering = mt.Lowering(graph, mesh, layout, attention="cudnn")
    assert [choice.kernel.name for choice in lowering.kernel_choices.values()] == [kernel]
    plain = mt.Lowering(graph, mt.Mesh("", mesh.devices[:1]), attention="plain")
    assert_close(lowering.compile(outputs)({}), plain.compile(outputs)({}))


@pytest.mark.smoke
@pytest.mark.parametrize("masks", slow_except(NATIVE, "causal and packed", "causal window"))
def test_masks_that_need_no_dense_array(masks):
    graph, outputs = attention_graph(LENGTH, dtype="bfloat16", **NATIVE[masks])
    assert_as_plain("cudnn", graph, outputs, on_a_gpu("x:2,y:2"), "batch:x,heads:y,kv_heads:y")


@pytest.mark.parametrize("masks", slow_except(list(MASKS)[:3], "packed window"))
def test_split_queries_take_a_dense_mask(masks):
    graph, outputs = attention_graph(128, dtype="bfloat16", **MASKS[masks])
    assert_as_plain("cudnn_masked", graph, outputs, on_a_gpu(SPLIT[0]), SPLIT[1])


@pytest.mark.parametrize(("kernel", "mesh"), [("cudnn", on_a_gpu), ("blockwise", mt.Mesh)])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_decoding_step_reads_only_the_filled_part_of_a_cache(kernel, mesh, has_sinks):
    rng, filled = np.random.default_rng(0), np.array([70, 3])
    q, k, v = rng.normal(size=(2, 1, 4, 8)), *rng.normal(size=(2, 2, 256, 4, 8))
    weights = np.exp(np.einsum("bqhd,bkhd->bhk", q, k) / 3) * (
        np.arange(256) < filled[:, None, None]
    )
    total = weights.sum(-1, keepdims=True) + has_sinks * np.exp(2)
    expected = np.einsum("bhk,bkhd->bhd", weights / total, v)[:, None]

    k[:, 128:] = v[:, 128:] = np.nan
    with mt.Graph() as graph:
        keys = (mt.constant(x, "batch:2,memory:256,heads:4,d:8", "bfloat16") for x in (k, v))
        y = mt.attention(
            mt.constant(q, "batch:2,length:1,heads:4,d:8", "bfloat16"),
            *keys,
            length="length",
            memory_length="memory",
            key_dim="d",
            scale=1 / 3,
            filled=mt.constant(filled, "batch:2"),
            sinks=2 * mt.ones("heads:4") if has_sinks else None,
        )
    lowering = mt.Lowering(graph, mesh()).for_decoding_step()
    assert [choice.kernel.name for choice in lowering.kernel_choices.values()] == [kernel]
    assert_close([lowering.compile(y)({})], [expected])


@functools.cache
def programs_of_ids():
    """Windowed causal attention and its gradients, by cuDNN and by plain attention."""
    with mt.Graph() as graph:
        q = mt.random_normal(f"batch:2,length:{LENGTH},heads:4,d:8", dtype="bfloat16")
        k, v = (
            mt.random_normal(f"batch:2,memory:{LENGTH},kv:2,d:8", dtype="bfloat16") for _ in "kv"
        )
        ids = [mt.placeholder(x, {"batch": 2, x: LENGTH}, "int32") for x in ("length", "memory")]
        names = {"length": "length", "memory_length": "memory", "key_dim": "d"}
        y = mt.attention(
            q, k, v, **names, grouped_heads=("heads", "kv"), causal=True, window=9, segments=ids
        )
        outputs = [y, *mt.gradients([mt.sin(y)], [q, k, v])]
    fused = mt.Lowering(graph, on_a_gpu())
    assert fused.attention_kernels == {"cudnn"}
    return fused.compile(outputs), mt.Lowering(graph, attention="plain").compile(outputs)


@st.composite
def rows_of_ids(draw):
    """Two packed rows with padding at either end, or with ids in any order."""
    ids = np.array(draw(st.lists(st.integers(0, 9), min_size=2 * LENGTH, max_size=2 * LENGTH)))
    ids = ids.reshape(2, LENGTH) % draw(st.integers(1, 10))
    order = draw(st.sampled_from(["padding first", "padding last", "any"]))
    if order == "padding last":
        return np.sort((ids - 1) % 10 + 1) % 10
    return ids if order == "any" else np.sort(ids)


@hypothesis.settings(max_examples=40)
@hypothesis.given(ids=rows_of_ids())
@hypothesis.example(ids=ONE_TOKEN_DOCUMENTS)
@hypothesis.example(ids=np.repeat([[1, 2, 1, 1], [3, 3, 1, 3]], LENGTH // 4, axis=1))
def test_the_bound_on_documents_changes_no_result(ids):
    fused, plain = (run({}, {"length": ids, "memory": ids}) for run in programs_of_ids())
    assert_close(fused, plain)


def test_keys_with_other_ids_than_the_queries_are_heeded():
    ids = np.ones((2, LENGTH), int)
    inputs = {"length": ids, "memory": np.where(np.arange(LENGTH) % 3 == 1, 2, ids)}
    assert_close(*(run({}, inputs) for run in programs_of_ids()))


@pytest.mark.smoke
def test_the_operands_are_those_that_jax_makes_from_its_documented_form():
    """JAX 0.10 is wrong for grouped queries, so these are not grouped."""
    q = jnp.zeros((2, 10, 4, 8), jnp.bfloat16)
    lengths = jnp.array([[3, 7, -1], [1, 4, 5]])
    offsets = jnp.array([[0, 3, -1, -1], [0, 1, 5, -1]])
    expected = primitives._jax()._fix_seqlen_offsets(lengths, lengths, offsets, offsets, q, q)
    starts = jnp.array([0, 3, 10, 11, 15, 20, 20])
    found = primitives._mask_operands(q, q, primitives.Mask(starts))[1:5]
    jax.tree.map(np.testing.assert_array_equal, tuple(found), expected)


@pytest.mark.smoke
def test_jax_still_takes_the_operands_in_this_order():
    lowering = primitives._jax()._dot_product_attention_bwd_cuda_lowering
    assert list(inspect.signature(lowering).parameters)[1:14] == [
        *("query", "key", "value", "bias", "q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets"),
        *("page_table_k", "page_table_v", "activation", "fwd_output", "grad_output"),
    ]


@pytest.mark.smoke
@pytest.mark.parametrize(("remat", "forward_calls"), [("none", 1), ("attention", 1), ("full", 2)])
def test_the_forward_pass_runs_once_a_layer(remat, forward_calls):
    run = make_run("configs/lm.gin", ACTIVATION_DTYPE="bfloat16", REMAT=remat, **TINY | {"D_KV": 8})
    run.lowering.mesh.platform, run.lowering.mesh.compute_capability = "gpu", 9.0
    step = run.train_step
    traced = jax.jit(step).trace(step.abstract_state, step.abstract_batch)
    live, _ = dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    assert calls_outside_branches(live) == forward_calls * TINY["NUM_LAYERS"]


def calls_outside_branches(jaxpr):
    count = sum(x.primitive.name == "dot_product_attention_fwd" for x in jaxpr.eqns)
    for equation in (x for x in jaxpr.eqns if x.primitive.name != "cond"):
        count += sum(map(calls_outside_branches, jax.extend.core.jaxprs_in_params(equation.params)))
    return count


@pytest.mark.slow
def test_a_pipeline_gives_the_gradients_of_plain_attention(monkeypatch):
    settings = TINY | {"D_KV": 8, "ACTIVATION_DTYPE": "float16"}
    alone = make_run("configs/lm.gin", **settings)
    pretend(monkeypatch)
    staged = make_run(
        "configs/lm.gin", devices=4, MESH_SHAPE="stage:2,batch:2", MICROBATCHES=2, **settings
    )
    assert staged.lowering.attention_kernels == {"cudnn"}
    variables = jax.device_get(alone.lowering.initialize())
    (batch,) = synthetic_batches(alone, 1)
    expected, found = (
        jax.jit(run.train_step.gradients)(variables, batch, 0, 256.0)[0] for run in (alone, staged)
    )
    for name, gradient in expected.items():
        assert_allclose(found[name], gradient, atol=0.02 * float(abs(gradient).max()))


@pytest.mark.cuda
@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("layout", ["batch:x+z,heads:y,kv_heads:y", SPLIT[1]])
def test_it_compiles_with_its_gradients(masks, layout):
    graph, outputs = attention_graph(512, dtype="bfloat16", depth=64, **MASKS[masks])
    shape = SPLIT[0] if "length" in layout else "x:2,y:2,z:1"
    mesh = mt.Mesh(shape, target_devices(Hardware.named("h100-8"))[: mt.Shape(shape).size])
    step = mt.Lowering(graph, mesh, layout, attention="cudnn").compile(outputs)
    assert re.search(r"__cudnn\$fmha\w+Backward", step.lower({}).compile().as_text())


@pytest.mark.cuda
def test_a_wide_window_takes_no_more_memory_than_none():
    def temporary_bytes(**window):
        masks = {"causal": True, "packed": True} | window
        graph, outputs = attention_graph(4096, dtype="bfloat16", depth=64, **masks)
        mesh = mt.Mesh("", target_devices(Hardware.named("h100-1")))
        step = mt.Lowering(graph, mesh, attention="cudnn").compile(outputs)
        return step.lower({}).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(window=2048) < 1.2 * temporary_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "masks",
    [
        *NATIVE.values(),
        {"causal": True, "packed": np.tile(np.arange(512), (2, 1))},
        MASKS["packed window"],
    ],
)
def test_on_a_gpu(masks):
    graph, outputs = attention_graph(512, dtype="bfloat16", depth=64, **masks)
    kernel = "cudnn_masked" if masks is MASKS["packed window"] else "cudnn"
    assert_as_plain(kernel, graph, outputs, mt.Mesh("", jax.devices("gpu")[:1]))
