import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.lowering.kernels.heavy import Target
from meshtrain.planning.cost.tracing.trace import Trace
from meshtrain.planning.cost.workload import Workload

LAYERS, ACTIVATION_BYTES = 3, 4 * 2 * 24 * 8


def attention_stack():
    """Layers of self-attention, in which every activation has ACTIVATION_BYTES."""

    def layer(x):
        q, k, v = (mt.sin(x * mt.get_variable(name, "d:8")) for name in "qkv")
        k, v = (mt.rename_dimension(y, "length", "memory") for y in (k, v))
        return mt.sin(mt.attention(q, k, v, length="length", memory_length="memory", key_dim="d"))

    with mt.Graph() as graph:
        x = mt.constant(np.linspace(-2, 2, 384, dtype="f").reshape(2, 24, 8), "b:2,length:24,d:8")
        loss = mt.reduce_sum(mt.repeat(layer, x, mt.Dimension("layers", LAYERS)))
    return graph, loss


@pytest.mark.parametrize("kernel", ["plain", "blockwise"])
@pytest.mark.parametrize(("remat", "activations"), [("attention", 5), ("qkv", 4), ("full", 1)])
def test_jax_and_the_planner_keep_what_the_policy_says(kernel, remat, activations):
    graph, loss = attention_stack()
    lowering = mt.Lowering(graph, remat=remat, attention=kernel, unroll=False)
    _, pull_back = jax.eval_shape(
        lambda variables: jax.vjp(lowering.function(loss), variables), lowering.abstract_variables
    )
    sizes = [4 * x.size for x in jax.tree.leaves(pull_back) if x.shape[0] == LAYERS and x.ndim > 2]
    assert sizes == [LAYERS * ACTIVATION_BYTES] * activations

    trace = Trace(Workload.of(graph, [loss]), remat, "list", Target("cpu", attention=kernel))
    assert [buffer.bytes for buffer in trace.lives if buffer.when == "each tick"] == sizes


def test_keeping_its_output_spares_a_kernel_its_second_forward_pass():
    graph, loss = attention_stack()

    def measure(remat):
        lowering = mt.Lowering(graph, remat=remat, attention="blockwise", unroll=False)
        traced = jax.jit(jax.grad(lowering.function(loss))).trace(lowering.abstract_variables)
        trace = Trace(
            Workload.of(graph, [loss]), remat, "list", Target("cpu", attention="blockwise")
        )
        gradient = traced.lower().compile()(lowering.initialize())
        return str(traced.jaxpr).count("dot_general"), sum(x.flops for x in trace.work), gradient

    (products, flops, gradient), (fewer_products, fewer_flops, same) = map(
        measure, ["qkv", "attention"]
    )
    (attention,) = (op for op in graph.operations if op.kind == "attention")
    assert products - fewer_products == 2  # The logits, and their product with the values.
    assert flops - fewer_flops == attention.flops
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), gradient, same)
