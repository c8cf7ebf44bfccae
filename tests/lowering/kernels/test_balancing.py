import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.lowering.collectives import collectives
from meshtrain.lowering.kernels.attention import KERNELS
from meshtrain.lowering.kernels.heavy import Footprint, Target
from meshtrain.lowering.kernels.kernel import AttentionCall, Kernel
from meshtrain.lowering.kernels.splash import Splash
from meshtrain.lowering.sharding.layout import Layout, LayoutRules
from meshtrain.planning import MemoryEstimator
from tests.helpers import TINY, make_run, slow, synthetic_batches
from tests.lowering.kernels.test_attention_kernels import assert_as_plain, attention_graph


class Skipper(Kernel):
    """Plain attention, used as a kernel that skips hidden keys would be. It notes their number."""

    name = "skipper"

    def __init__(self):
        self.visible_by_device = {}

    def obstacles(self, call):
        return []

    def lower(self, call, sharder):
        call = call.balanced()

        def note(device, offset, visible):
            self.visible_by_device.setdefault(int(device), {})[int(offset)] = int(visible)

        def attend(operands):
            offset, device = operands["offset"], jax.lax.axis_index(call.length_axes)
            jax.debug.callback(note, device, offset, call.chunk.distance_masks(offset)[0].sum())
            return call.chunk.attend(operands)

        return call.on_each_device(sharder, attend)

    def footprint(self, call):
        return Footprint(residuals=call.inputs_and_output, swaps=call.swaps)


def split_call(devices, length, **masks):
    _, (y, *_) = attention_graph(length, **masks)
    layout = Layout(mt.Shape({"z": devices}), LayoutRules("length:z"), LayoutRules())
    return AttentionCall(y.operation, Target("cpu", layout))


@pytest.mark.parametrize(
    ("mesh", "layout", "devices"),
    [slow("z:3", "length:z", 3), pytest.param("x:2,y:4", "length:y+x", 8, marks=pytest.mark.smoke)],
)
def test_every_device_sees_as_many_keys_and_the_results_are_the_same(mesh, layout, devices):
    kernel = Skipper()
    graph, outputs = attention_graph(48, causal=True, packed=True, biased=True)
    assert_as_plain(kernel, graph, outputs, mesh, layout)
    jax.effects_barrier()
    visible = [sum(by_chunk.values()) for by_chunk in kernel.visible_by_device.values()]
    assert visible == [48 * 49 // 2 // devices] * devices


@pytest.mark.parametrize(
    ("window", "fused"),
    [
        pytest.param(None, True, marks=pytest.mark.smoke),
        slow(300, False),
    ],
)
def test_balanced_splash_gives_plain_attentions_results(window, fused):
    graph, outputs = attention_graph(512, causal=True, packed=not window, window=window)
    assert split_call(2, 512, causal=True, window=window).balanced(128).is_balanced
    assert_as_plain(Splash(fused_backward=fused), graph, outputs, "z:2", "length:z")


@pytest.mark.slow
def test_balanced_splash_in_a_pipeline_gives_one_devices_gradients():
    settings = TINY | {"BATCH_SIZE": 2, "TASK_FEATURE_LENGTHS": {"targets": 512}}
    split = {"MESH_SHAPE": "stage:2,context:2", "MICROBATCHES": 2, "REMAT": "attention"}
    alone = make_run("configs/lm.gin", **settings)
    staged = make_run("configs/lm.gin", devices=4, ATTENTION_KERNEL="splash", **settings, **split)
    variables = jax.device_get(alone.lowering.initialize())
    (batch,) = synthetic_batches(alone, 1)
    expected, found = (
        jax.jit(run.train_step.gradients)(variables, batch, 0)[0] for run in (alone, staged)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), found, expected)


def test_splash_computes_as_many_blocks_on_every_device():
    def blocks_by_device(call):
        kernel = Splash().masked_kernel(call)
        passes = kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info
        return [np.count_nonzero(x.block_mask.reshape(4, -1), axis=1).tolist() for x in passes]

    call = split_call(4, 4096, causal=True)
    assert blocks_by_device(call) == [[3, 7, 11, 15]] * 3
    assert blocks_by_device(call.balanced(128)) == [[9, 9, 9, 9]] * 3


@pytest.mark.parametrize(
    ("devices", "length", "masks"),
    [
        (1, 1024, {"causal": True}),
        (2, 1024, {}),
        (2, 1024, {"causal": True, "window": 512}),
        (8, 1024, {"causal": True}),  # Half of a device's queries are less than a block.
    ],
)
def test_nothing_is_swapped_where_it_would_not_help(devices, length, masks):
    assert not split_call(devices, length, **masks).balanced(128).is_balanced


def test_the_planner_counts_the_bytes_that_are_swapped(monkeypatch):
    monkeypatch.setitem(KERNELS, "skipper", Skipper())
    with mt.Graph() as graph:
        q, k = mt.get_variable("q", "length:64,d:8"), mt.get_variable("k", "memory:64,d:8")
        y = mt.attention(q, k, k, length="length", memory_length="memory", key_dim="d", causal=True)
        loss = mt.reduce_sum(mt.sin(y))
    lowering = mt.Lowering(graph, mt.Mesh("z:4"), "length:z")
    step = jax.jit(jax.grad(lowering.function(loss))).lower(lowering.abstract_variables).compile()
    swapped = sum(x.bytes for x in collectives(step) if x.kind == "collective-permute")
    assert swapped == 4 * (8 * 8 * 4)  # Half a shard of q, of the output, and of their gradients.

    estimator = MemoryEstimator(graph, "z:4", [loss])
    assert estimator.estimate("length:z").collective_bytes["collective-permute"] == swapped
    assert not estimator.estimate("memory:z").collective_bytes.get("collective-permute")
