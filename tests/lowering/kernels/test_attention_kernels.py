import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.lowering.kernels import cudnn
from meshtrain.lowering.kernels.attention import KERNELS, choose
from meshtrain.lowering.kernels.cudnn import cudnn_attention
from meshtrain.lowering.kernels.heavy import Footprint, InnerArray
from meshtrain.lowering.kernels.kernel import AttentionCall, Kernel
from meshtrain.planning import MemoryEstimator
from meshtrain.planning.hardware.compiler import target_devices
from meshtrain.planning.hardware.machines import Hardware
from tests.helpers import TINY, make_run, slow_except, synthetic_batches

MASKS = {
    "causal and packed": {"causal": True, "packed": True},
    "causal window": {"causal": True, "window": 70},
    "packed window": {"window": 40, "packed": True},
    "none": {},
}
SPLIT = "x:2,y:2,z:2", "batch:x,heads:y,kv_heads:y,length:z"


def attention_graph(length, packed=False, biased=False, dtype="float32", depth=8, **options):
    """Grouped-query attention of random values: the graph, and the output with its gradients."""
    with mt.Graph() as graph:
        q = mt.random_normal(f"batch:2,length:{length},heads:4,d:{depth}", dtype=dtype)
        keys = f"batch:2,memory:{length},kv_heads:2,d:{depth}"
        sources = [q, mt.random_normal(keys, dtype=dtype), mt.random_normal(keys, dtype=dtype)]
        if packed:
            ids = np.arange(length) // np.array([[100], [37]])
            options["segments"] = [
                mt.constant(ids, {"batch": 2, n: length}) for n in ("length", "memory")
            ]
        if biased:
            options["bias"] = mt.random_normal({"heads": 4, "length": length, "memory": length})
        names = {"length": "length", "memory_length": "memory", "key_dim": "d"}
        y = mt.attention(*sources, **names, grouped_heads=("heads", "kv_heads"), **options)
        sources += [options["bias"]] if biased else []
        return graph, [y, *mt.gradients([mt.sin(y)], sources)]


def assert_as_plain(kernel, graph, outputs, mesh="", layout=""):
    lowering = mt.Lowering(graph, mt.Mesh(mesh), layout, attention=kernel)
    expected = mt.Lowering(graph, attention="plain").compile(outputs)({})
    for found, plain in zip(lowering.compile(outputs)({}), expected, strict=True):
        assert_allclose(found, plain, atol=3e-5)


@pytest.mark.parametrize("masks", slow_except(MASKS, "causal and packed"))
def test_blockwise(masks):
    graph, outputs = attention_graph(600, biased=True, dropout_rate=0.1, **MASKS[masks])
    assert_as_plain("blockwise", graph, outputs, *SPLIT)


@pytest.mark.smoke
@pytest.mark.parametrize("masks", slow_except(MASKS, "causal and packed"))
def test_splash_in_interpret_mode(masks):
    assert_as_plain("splash", *attention_graph(256, depth=128, **MASKS[masks]), *SPLIT)


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("offset", [None, 3])
def test_the_call_to_cudnn_keeps_every_mask(masks, offset):
    """JAX's own form of the same call stands in for cuDNN."""
    _, (y, *_) = attention_graph(120, **MASKS[masks])
    plain = y.operation.function
    given = dict(zip(plain.shapes, mt.evaluate(y.operation.inputs), strict=True))
    given |= {"offset": offset} if offset else {}
    found, expected = cudnn_attention(plain, given, "xla"), plain.attend(given)
    # With an offset the last query of a segment may see nothing, and is then undefined.
    assert_allclose(found[:, :30], expected[:, :30], atol=1e-5)
    assert offset or np.allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_the_call_to_cudnn_in_a_pipeline_gives_one_devices_gradients(monkeypatch):
    """JAX's own form of the same call stands in for cuDNN."""
    calls = []

    def in_xla(local, given):
        calls.append(local)
        return cudnn_attention(local, given, "xla")

    monkeypatch.setattr(cudnn, "cudnn_attention", in_xla)
    monkeypatch.setattr(cudnn.Cudnn, "obstacles", lambda *_: [])
    monkeypatch.setattr(cudnn.Cudnn, "suits", lambda *_: True)
    alone = make_run("configs/lm.gin", **TINY)
    staged = make_run(
        "configs/lm.gin", devices=4, MESH_SHAPE="stage:2,batch:2", MICROBATCHES=2, **TINY
    )
    staged.lowering.mesh.platform = "gpu"
    variables = jax.device_get(alone.lowering.initialize())
    (batch,) = synthetic_batches(alone, 1)
    expected, found = (
        jax.jit(run.train_step.gradients)(variables, batch, 0)[0] for run in (alone, staged)
    )
    assert calls
    for name, gradient in expected.items():
        assert_allclose(found[name], gradient, atol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("masks", MASKS)
def test_cudnn_compiles_with_its_gradients(masks):
    graph, outputs = attention_graph(512, dtype="bfloat16", depth=64, **MASKS[masks])
    mesh = mt.Mesh(SPLIT[0], target_devices(Hardware.named("h100-8")))
    step = mt.Lowering(graph, mesh, SPLIT[1], attention="cudnn").compile(outputs)
    assert re.search(r"__cudnn\$fmha\w+Backward", step.lower({}).compile().as_text())


@pytest.mark.gpu
@pytest.mark.parametrize("masks", MASKS)
def test_cudnn(masks):
    graph, outputs = attention_graph(512, dtype="bfloat16", depth=64, **MASKS[masks])
    mesh = mt.Mesh("", jax.devices("gpu")[:1])
    found, expected = (
        mt.Lowering(graph, mesh, attention=name).compile(outputs)({}) for name in ("cudnn", "plain")
    )
    for fused, plain in zip(found, expected, strict=True):
        assert_allclose(np.float32(fused), np.float32(plain), atol=0.03 * float(abs(plain).max()))


@pytest.mark.parametrize(
    ("platform", "length", "options", "expected"),
    [
        ("tpu", 1024, MASKS["causal and packed"], "splash"),
        ("tpu", 1024, {"biased": True}, "blockwise (splash does not work with a bias)"),
        ("tpu", 100, {}, "plain (splash does not work with length=100, not a multiple of 128"),
        ("gpu", 1024, {"dtype": "bfloat16", "causal": True}, "cudnn"),
        ("gpu", 1024, {"dtype": "bfloat16", "packed": True}, "triton"),
        ("gpu", 1024, {"dtype": "bfloat16", "window": 70}, "triton"),
        ("gpu", 1024, {"dtype": "bfloat16", "depth": 256}, "triton (cudnn does not work with"),
        ("gpu", 1024, {"packed": True, "depth": 512}, "blockwise (triton does not work with heads"),
        ("gpu", 1024, {"dropout_rate": 0.1}, "blockwise (cudnn does not work with dropout"),
        ("cpu", 1024, {}, "blockwise"),
    ],
)
def test_the_choice_says_why(platform, length, options, expected):
    graph, (y, *_) = attention_graph(length, **options)
    call = AttentionCall(y.operation, mt.Lowering(graph).layout, platform)
    assert str(choose(call, "auto")).startswith(expected)


def test_a_kernel_that_cannot_do_the_work_is_refused():
    with pytest.raises(mt.UserError, match="splash does not work with a bias"):
        mt.Lowering(attention_graph(128, biased=True)[0], attention="splash")


def compiled(graph, outputs):
    return mt.Lowering(graph).compile(outputs).lower({}).compile()


def test_blockwise_memory_is_linear_in_length():
    short, long = (
        compiled(*attention_graph(length, **MASKS["causal and packed"])).memory_analysis()
        for length in (1024, 10240)
    )
    growth = long.temp_size_in_bytes / short.temp_size_in_bytes
    print(f"temporary memory grows {growth:.1f} times")
    assert growth <= 12


def test_local_attention_sees_a_true_window_and_reads_no_further():
    with mt.Graph() as graph:
        x = mt.placeholder("x", "length:2000,d:4")
        y = mt.layers.masked_local_attention_1d(x, *mt.Shape("kv:3,heads:2"), window_size=5)
        outputs = mt.gradients([mt.slice(y, 257, 1, "length")], [x])
    (gradient,) = mt.evaluate(outputs, {"x": np.random.default_rng(0).normal(size=(2000, 4))})
    assert np.flatnonzero(gradient.any(1)).tolist() == [253, 254, 255, 256, 257]
    lowering = mt.Lowering(graph)
    text = (
        lowering.compile(y)
        .lower(lowering.abstract_variables, {"x": lowering.abstract(x)})
        .as_text()
    )
    assert "256x260x" in text
    assert "256x2000x" not in text


def test_a_named_kernel_gives_way_in_a_graph_that_it_does_not_suit():
    lowering = mt.Lowering(attention_graph(128)[0], attention="splash")
    graph, outputs = attention_graph(8)
    found = lowering.with_graph(graph).compile(outputs)({})
    assert_allclose(found[0], mt.evaluate(outputs[0]), atol=1e-5)
    with pytest.raises(mt.UserError, match="Did you mean splash"):
        mt.Lowering(graph, attention="flash")


def test_only_splash_asks_for_padded_lengths():
    graph, _ = attention_graph(128)
    assert mt.Lowering(graph, attention="splash").length_multiple == 128
    assert mt.Lowering(graph).length_multiple == 1


class Outsider(Kernel):
    """A kernel that the package knows nothing of. It claims to save a float32 for each logit."""

    name = "outsider"
    length_multiple = 16

    def __init__(self, platform):
        self.platform, self.query_shapes = platform, []

    def obstacles(self, call):
        return ["a window"] if call.whole.window else []

    def lower(self, call, sharder):
        def attend(operands):
            self.query_shapes.append(operands["q"].shape)
            return call.local.attend(operands)

        return call.on_each_device(sharder, attend)

    def footprint(self, call):
        saved = InnerArray("statistics", call.logits_shape, itemsize=4)
        return Footprint(residuals=call.inputs_and_output, saved=(saved,))


def test_a_kernel_added_to_the_table_is_lowered(monkeypatch):
    kernel = Outsider("cpu")
    monkeypatch.setitem(KERNELS, "outsider", kernel)
    graph, outputs = attention_graph(32, causal=True)
    assert_as_plain("auto", graph, outputs, *SPLIT)
    assert kernel.query_shapes == [(1, 16, 2, 8)]  # One device's share.
    assert mt.Lowering(graph, attention="outsider").length_multiple == 16
    windowed = mt.Lowering(attention_graph(32, window=4)[0])
    assert windowed.attention_kernels == {"plain (outsider does not work with a window)"}


def planned_on_gpus(length, packed=False):
    """The plan of one attention, whose queries are trained, with its batch on two GPUs."""
    with mt.Graph() as graph:
        q = mt.get_variable("q", f"length:{length},heads:4,d:8")
        k = mt.placeholder("k", f"batch:2,memory:{length},heads:4,d:8", "bfloat16")
        q = mt.broadcast(mt.cast(q, "bfloat16"), f"batch:2,length:{length},heads:4,d:8")
        segments = [
            mt.placeholder(name, {"batch": 2, name: length}, "int32")
            for name in ("length", "memory")
        ]
        names = {"length": "length", "memory_length": "memory", "key_dim": "d"}
        y = mt.attention(q, k, k, **names, causal=True, segments=segments if packed else None)
        loss = mt.reduce_sum(y)
    chip = Hardware.named("h100-8").chip
    return MemoryEstimator(graph, "x:2", [loss], hardware=chip).estimate("batch:x")


def test_a_kernel_added_to_the_table_is_costed(monkeypatch):
    with_cudnn = planned_on_gpus(1024)
    monkeypatch.setitem(KERNELS, "outsider", Outsider("gpu"))
    plan = planned_on_gpus(1024)
    saved_bytes = 4 * 1024 * 1024 * 4  # Heads, queries, keys and float32, for a device's one row.
    assert plan.largest_tensors[0] == ("statistics of attention", saved_bytes)
    assert plan.estimated_peak_bytes == with_cudnn.estimated_peak_bytes + saved_bytes
    assert plan.estimated_step_seconds > with_cudnn.estimated_step_seconds


def test_the_planner_counts_a_dense_mask_only_for_cudnn(monkeypatch):
    mask = ("mask of attention", 1024 * 1024 * 2)  # One row's, in bfloat16, shared by the heads.
    assert mask not in planned_on_gpus(1024, packed=True).largest_tensors
    monkeypatch.setattr(cudnn.Cudnn, "suits", lambda *_: True)
    assert mask in planned_on_gpus(1024, packed=True).largest_tensors
    assert mask not in planned_on_gpus(1024).largest_tensors
