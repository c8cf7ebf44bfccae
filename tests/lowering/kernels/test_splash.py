"""Splash's choices for each TPU, read from programs that CPUs lower for one. None is compiled."""

import collections
import re

import jax
import pytest
from jax.interpreters.partial_eval import dce_jaxpr

import meshtrain as mt
from meshtrain.lowering.kernels.splash import Splash
from meshtrain.planning import MemoryEstimator
from meshtrain.planning.hardware.machines import Hardware
from tests.helpers import make_experiment, make_run
from tests.lowering.kernels.test_attention_kernels import assert_as_plain, attention_graph

V6E, VMEM = "TPU v6 lite", "xla_tpu_scoped_vmem_limit_kib"


def tpu_lowering(graph, kind=V6E, **options):
    mesh = mt.Mesh()
    mesh.platform, mesh.device_kind = "tpu", kind
    return mt.Lowering(graph, mesh, **options)


def kernel_calls(jaxpr, times=1):
    """How often each Pallas kernel runs, by its pass and the queries in its block."""
    calls = collections.Counter()
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            phase = re.search("fwd|dkv|dq", equation.params["name"])[0]
            block = re.search(r'block_q\w*": (\d+)', str(equation.params["metadata"]))[1]
            calls[phase, int(block)] += times
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            calls += kernel_calls(inner, times * equation.params.get("length", 1))
    return calls


def kernels_of(lowering, outputs, with_options=True):
    function = lowering.function(outputs, with_options=with_options)
    return set(kernel_calls(jax.make_jaxpr(function)({})))


def passes(block, fused):
    return {("fwd", block), ("dkv", block)} | (set() if fused else {("dq", block)})


def causal(length, **options):
    return attention_graph(length, **{"causal": True, "dtype": "bfloat16", "depth": 128} | options)


@pytest.mark.parametrize(
    ("kind", "length", "options", "block", "fused"),
    [
        (V6E, 8192, {}, 2048, True),  # MaxText's recipe.
        ("TPU v5 lite", 2048, {}, 512, True),
        (V6E, 2048, {"causal": False}, 2048, True),
        (V6E, 4096, {"depth": 256}, 1024, True),
        (V6E, 8192, {"depth": 256, "dtype": "float32"}, 512, False),
        (V6E, 4096, {"window": 1024}, 512, False),
        ("TPU v99", 4096, {}, 512, False),
    ],
)
def test_blocks_follow_the_chip_the_mask_and_the_head(kind, length, options, block, fused):
    graph, outputs = causal(length, **options)
    lowering = tpu_lowering(graph, kind)
    assert kernels_of(lowering, outputs) == passes(block, fused)
    assert lowering._compiler_options.get(VMEM) == ("98304" if block > 512 else None)


def test_large_blocks_are_used_only_where_the_limit_is_raised(monkeypatch):
    graph, outputs = causal(4096)
    assert kernels_of(tpu_lowering(graph), outputs) == passes(1024, True)
    # Under the caller's own `jax.jit`, without the option, and with a lower limit.
    assert kernels_of(tpu_lowering(graph), outputs, with_options=False) == passes(512, True)
    without = tpu_lowering(graph, compiler_options={VMEM: None})
    assert kernels_of(without, outputs) == passes(512, True)
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{VMEM}=32768")
    assert kernels_of(tpu_lowering(graph), outputs) == passes(512, True)


def test_a_user_may_choose_the_block_and_the_backward_pass():
    settings = {"ATTENTION_KERNEL": "@Splash()", "Splash.block": 256}
    kernel = make_experiment("configs/lm.gin", **settings).parallelism.attention
    graph, outputs = causal(1024)
    assert kernels_of(tpu_lowering(graph, attention=kernel), outputs) == passes(256, True)
    unfused = tpu_lowering(graph, attention=Splash(fused_backward=False))
    assert kernels_of(unfused, outputs) == passes(512, False)
    with pytest.raises(mt.UserError, match="multiple of 128, not 200"):
        make_experiment("configs/lm.gin", **settings | {"Splash.block": 200})


@pytest.mark.smoke
def test_the_fused_backward_pass_sums_its_partial_gradients():
    graph, outputs = attention_graph(384, packed=True, window=200)
    assert_as_plain(Splash(block=128, fused_backward=True), graph, outputs)


@pytest.mark.smoke
@pytest.mark.parametrize(("remat", "forward_passes"), [("attention", 1), ("qkv", 2)])
def test_the_forward_kernel_runs_once_a_layer_if_its_output_is_kept(remat, forward_passes):
    settings = {"NUM_LAYERS": 3, "BATCH_SIZE": 2, "TASK_FEATURE_LENGTHS": {"targets": 512}}
    run = make_run("configs/lm.gin", devices=2, MESH_SHAPE="context:2", REMAT=remat, **settings)
    run.lowering.mesh.platform, run.lowering.mesh.device_kind = "tpu", V6E
    step = run.train_step
    traced = jax.jit(step).trace(step.abstract_state, step.abstract_batch)
    live, _ = dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    assert kernel_calls(live) == {("fwd", 128): 3 * forward_passes, ("dkv", 128): 3}
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == forward_passes + 1
    assert "collective_permute" in text


@pytest.mark.parametrize(("length", "copies"), [(8192, 4), (16384, 8), (32768, None)])
def test_the_planner_counts_the_partial_gradients_which_are_bounded(length, copies):
    with mt.Graph() as graph:
        q = mt.cast(mt.get_variable("q", f"length:{length},d:128"), "bfloat16")
        k = mt.placeholder("k", f"memory:{length},d:128", "bfloat16")
        y = mt.attention(q, k, k, length="length", memory_length="memory", key_dim="d", causal=True)
        loss = mt.reduce_sum(y)
    estimator = MemoryEstimator(graph, "x:1", [loss], hardware=Hardware.named("v6e-8").chip)
    held = dict(estimator.estimate("").largest_tensors).get("partial gradients of attention")
    assert held == (copies and copies * q.bytes)
