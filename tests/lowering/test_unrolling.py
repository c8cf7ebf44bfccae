import jax
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.layers.lora import LoRA
from meshtrain.layers.transforms import transforming
from tests.helpers import TINY, make_run, synthetic_batches, train_steps
from tests.pretended_gpu import pretend


def jaxpr_of_two_layers(platform, unroll, decoding):
    with mt.Graph() as graph:
        x = mt.constant([1.0, 2.0, 3.0], "d:3")
        y = mt.repeat(lambda x: x * mt.get_variable("w", "d:3"), x, mt.Dimension("layers", 2))
    mesh = mt.Mesh()
    mesh.platform = platform  # It is only traced.
    lowering = mt.Lowering(graph, mesh, unroll=unroll)
    lowering = lowering.for_decoding_step() if decoding else lowering
    return str(jax.make_jaxpr(lowering.function(y))(lowering.abstract_variables))


@pytest.mark.parametrize(
    ("platform", "unroll", "is_unrolled"),
    [
        ("cpu", None, True),
        ("gpu", None, False),
        ("tpu", None, False),
        ("cpu", False, False),
        ("tpu", True, True),
    ],
)
def test_outside_a_training_step_only_a_cpu_unrolls_unless_asked(platform, unroll, is_unrolled):
    assert ("unroll=1" not in jaxpr_of_two_layers(platform, unroll, decoding=False)) == is_unrolled
    assert ("scan[" in jaxpr_of_two_layers(platform, unroll, decoding=True)) == (unroll is False)


@pytest.mark.parametrize(
    ("layers", "width", "remat", "training", "is_unrolled"),
    [
        (12, 1024, "none", True, True),
        (12, 8, "none", True, False),
        (80, 1024, "none", True, False),
        (12, 1024, "full", True, False),
        (12, 1024, "none", False, False),
    ],
)
def test_a_deep_stack_is_unrolled_only_where_it_pays(layers, width, remat, training, is_unrolled):
    with mt.Graph() as graph:
        x = mt.ones(f"batch:512,d:{width}")
        y = mt.repeat(lambda x: mt.layers.dense(x, x.shape["d"]), x, mt.Dimension("layers", layers))
    lowering = mt.Lowering(graph, remat=remat)
    function = (lowering.for_training_step() if training else lowering).function(y)
    jaxpr = str(jax.make_jaxpr(function)(lowering.abstract_variables))
    assert ("unroll=1\n" not in jaxpr) == is_unrolled


def test_a_deep_stack_of_frozen_weights_is_not_unrolled():
    with mt.Graph() as graph, transforming([LoRA(rank=2, alpha=4)]):
        x = mt.ones("batch:512,d:1024")
        y = mt.repeat(lambda x: mt.layers.dense(x, x.shape["d"]), x, mt.Dimension("layers", 12))
    graph.variables["dense/kernel"].freeze()
    lowering = mt.Lowering(graph)
    function = lowering.for_training_step().function(y)
    assert "unroll=1\n" in str(jax.make_jaxpr(function)(lowering.abstract_variables))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"REMAT": "none"},
        {"REMAT": "projections", "LORA_RANK": 2},
        {"REMAT": "full", "MICROBATCHES": 2},
    ],
)
def test_a_gpu_unrolls_its_training_step_and_learns_what_a_loop_does(monkeypatch, settings):
    settings = TINY | settings | {"NUM_LAYERS": 3, "DROPOUT_RATE": 0.1, "WARMUP_STEPS": 0}
    settings |= {"ACTIVATION_DTYPE": "float32", "ATTENTION_KERNEL": "plain"}
    loop = make_run("configs/lm.gin", **settings | {"Parallelism.unroll": False})
    pretend(monkeypatch)
    unrolled = make_run("configs/lm.gin", devices=2, STORAGE_LAYOUT="d_model:batch", **settings)
    assert "optimization_barrier" in unrolled.train_step.lower().as_text()
    batches = synthetic_batches(loop, 3)
    assert_allclose(train_steps(unrolled, batches)[1], train_steps(loop, batches)[1], rtol=1e-5)


@pytest.mark.parametrize(("offload", "is_unrolled"), [("none", True), ("activations", False)])
def test_a_gpu_keeps_the_loop_for_offloaded_activations(monkeypatch, offload, is_unrolled):
    pretend(monkeypatch)
    settings = TINY | {"ATTENTION_KERNEL": "plain", "REMAT": "qkv", "OFFLOAD": offload}
    step = make_run("configs/lm.gin", **settings).train_step
    jaxpr = str(jax.make_jaxpr(step)(step.abstract_state, step.abstract_batch))
    assert ("scan[" not in jaxpr) == is_unrolled
