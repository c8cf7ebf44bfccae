import numpy as np
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.lowering.kernels.attention import KERNELS, KernelAttention
from meshtrain.lowering.kernels.heavy import Footprint, InnerArray, Target
from meshtrain.lowering.kernels.kernel import Kernel
from meshtrain.planning import MemoryEstimator
from meshtrain.planning.hardware.machines import Hardware
from tests.helpers import slow_except

MASKS = {
    "causal and packed": {"causal": True, "packed": True},
    "causal window": {"causal": True, "window": 70},
    "packed window": {"window": 40, "packed": True},
    "none": {},
    "sinks": {"causal": True, "packed": True, "sinks": True},
}
SPLIT = "x:2,y:2,z:2", "batch:x,heads:y,kv_heads:y,length:z"


def attention_graph(length, packed=False, biased=False, dtype="float32", depth=8, **options):
    """Grouped-query attention of random values: the graph, and the output with its gradients."""
    with mt.Graph() as graph:
        q = mt.random_normal(f"batch:2,length:{length},heads:4,d:{depth}", dtype=dtype)
        keys = f"batch:2,memory:{length},kv_heads:2,d:{depth}"
        sources = [q, mt.random_normal(keys, dtype=dtype), mt.random_normal(keys, dtype=dtype)]
        if packed is not False:
            ids = np.arange(length) // np.array([[100], [37]]) if packed is True else packed
            ids = mt.constant(ids, {"batch": 2, "length": length})
            options["segments"] = ids, mt.rename_dimension(ids, "length", "memory")
        if biased:
            options["bias"] = mt.random_normal({"heads": 4, "length": length, "memory": length})
        if options.get("sinks"):
            options["sinks"] = 2 + mt.random_normal("heads:4")
        names = {"length": "length", "memory_length": "memory", "key_dim": "d"}
        y = mt.attention(*sources, **names, grouped_heads=("heads", "kv_heads"), **options)
        sources += [options[name] for name in ("bias", "sinks") if name in options]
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


@pytest.mark.parametrize(
    ("platform", "length", "options", "expected"),
    [
        ("tpu", 1024, MASKS["causal and packed"], "splash"),
        ("tpu", 1024, {"biased": True}, "blockwise (splash does not work with a bias)"),
        ("tpu", 100, {}, "plain (splash does not work with length=100, not a multiple of 128"),
        ("gpu", 1024, {"dtype": "bfloat16", "causal": True}, "cudnn"),
        ("gpu", 1024, {"dtype": "bfloat16", "packed": True}, "cudnn"),
        ("gpu", 1024, {"dtype": "bfloat16", "causal": True, "window": 70}, "cudnn"),
        ("gpu", 1024, {"dtype": "bfloat16", "window": 70}, "triton (cudnn does not work with a w"),
        ("gpu", 1024, {"dtype": "bfloat16", "depth": 256}, "triton (cudnn does not work with"),
        (
            "gpu",
            1024,
            {"packed": True, "depth": 512},
            "blockwise (cudnn does not work with float32",
        ),
        ("gpu", 1024, {"dropout_rate": 0.1}, "blockwise (cudnn does not work with dropout"),
        ("cpu", 1024, {}, "blockwise"),
    ],
)
def test_the_choice_says_why(platform, length, options, expected):
    _, (y, *_) = attention_graph(length, **options)
    target = Target(platform, compute_capability=8.0 if platform == "gpu" else 0)
    assert str(KernelAttention(y.operation, target).choice).startswith(expected)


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


def planned_on_gpus(length, packed=False, layout="batch:x"):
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
    return MemoryEstimator(graph, "x:2", [loss], hardware=chip).estimate(layout)


def test_a_kernel_added_to_the_table_is_costed(monkeypatch):
    with_cudnn = planned_on_gpus(1024)
    monkeypatch.setitem(KERNELS, "outsider", Outsider("gpu"))
    plan = planned_on_gpus(1024)
    saved_bytes = 4 * 1024 * 1024 * 4  # Heads, queries, keys and float32, for a device's one row.
    assert plan.largest_tensors[0] == ("statistics of attention", saved_bytes)
    assert plan.estimated_peak_bytes == pytest.approx(
        with_cudnn.estimated_peak_bytes + saved_bytes, rel=0.01
    )
    assert plan.estimated_step_seconds > with_cudnn.estimated_step_seconds


def test_the_planner_chooses_the_kernel_for_each_layout(monkeypatch):
    """With the queries split and no Triton backend, cuDNN needs a dense mask."""
    monkeypatch.setattr("jax.__version_info__", (0, 12, 2))
    mask = ("mask of attention", 1024 * 1024 * 2)  # A device's half, in bfloat16, for all heads.
    assert mask not in planned_on_gpus(1024, packed=True).largest_tensors
    assert mask in planned_on_gpus(1024, packed=True, layout="length:x").largest_tensors
