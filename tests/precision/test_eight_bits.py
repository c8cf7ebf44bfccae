"""Products in 8 bits against NumPy, and on a mesh against one device."""

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from meshtrain.language import Shape
from meshtrain.language.operations.eight_bits import EightBitProduct
from tests.helpers import TINY, losses, make_run, slow, synthetic_batches

SMALL = TINY | {
    "D_MODEL": 32,
    "D_FF": 64,
    "VOCAB_SIZE": 128,
    "TASK_FEATURE_LENGTHS": {"targets": 16},
}
MESH = {"MESH_SHAPE": "batch:2,model:2", "STORAGE_LAYOUT": "d_model:batch"}


def rounded(x, dtype, summed_axis, is_gradient=False):
    x = x.astype(np.float64)
    if dtype == "int8":
        scale = np.abs(x).max(summed_axis, keepdims=True) / 127
        return np.round(x / scale) * scale
    kind = ml_dtypes.float8_e5m2 if is_gradient else ml_dtypes.float8_e4m3fn
    scale = 2 ** np.ceil(np.log2(np.abs(x).max() / float(ml_dtypes.finfo(kind).max)))
    return (x / scale).astype(kind).astype(np.float64) * scale


@jax.jit(static_argnums=0)
def with_gradients(dtype, x, w, dy):
    product = EightBitProduct(
        dtype, Shape("batch:8,a:16"), Shape("a:16,b:24"), Shape("batch:8,b:24")
    )
    y, pull_back = jax.vjp(product, x, w)
    return y, *pull_back(dy)


@pytest.mark.optimized  # An optimising compiler must not take the rounding out.
@pytest.mark.parametrize("dtype", ["float8", "int8"])
@settings(max_examples=20)
@given(seed=st.integers(0, 1000), powers=st.tuples(*[st.integers(-8, 8)] * 3))
def test_all_three_products_round_their_operands(dtype, seed, powers):
    rng, shapes = np.random.default_rng(seed), [(8, 16), (16, 24), (8, 24)]
    x, w, dy = (
        np.float32(rng.normal(size=s) * 10.0**p) for s, p in zip(shapes, powers, strict=True)
    )
    expected = [
        rounded(x, dtype, 1) @ rounded(w, dtype, 0),
        rounded(dy, dtype, 1, True) @ rounded(w, dtype, 1).T,
        rounded(x, dtype, 0).T @ rounded(dy, dtype, 0, True),
    ]
    for found, right in zip(with_gradients(dtype, x, w, dy), expected, strict=True):
        assert_allclose(found, right, atol=1e-5 * np.abs(right).max())


@pytest.mark.parametrize("dtype", ["float8", "int8"])
def test_zeros_stay_zeros(dtype):
    zeros = [np.zeros(shape, np.float32) for shape in [(8, 16), (16, 24), (8, 24)]]
    assert not any(x.any() for x in with_gradients(dtype, *zeros))


@pytest.mark.parametrize(
    ("config", "dtype", "more"),
    [
        slow("lm", "float8", {"REMAT": "full"}),
        slow("lm", "int8", {"LORA_RANK": 2, "FROZEN_DTYPE": "nf4"}),
        slow("moe", "float8", {"CAPACITY_FACTOR": None}),
        slow("moe", "int8", {}),
    ],
)
def test_a_mesh_rounds_as_one_device_does(config, dtype, more):
    def first_loss_and_norm(devices, **changes):
        run = make_run(f"configs/{config}.gin", devices=devices, **SMALL, **more, **changes)
        state = run.train_step.initial_state(run.initial_variables())
        _, logged = run.train_step.executable()(state, *synthetic_batches(run, 1))
        return np.array([logged["loss"], logged["gradient_norm"]])

    exact, alone = first_loss_and_norm(1), first_loss_and_norm(1, MATMUL_DTYPE=dtype)
    assert_allclose(alone, exact, rtol=0.05)
    on_a_mesh = first_loss_and_norm(4, MATMUL_DTYPE=dtype, **MESH)
    assert np.abs(on_a_mesh - alone).max() < 0.2 * np.abs(exact - alone).max()


@pytest.mark.parametrize("tokens", ["batch:8,length:32768", "batch:1,length:262144"])
def test_an_int8_gradient_over_very_many_tokens_does_not_overflow(tokens):
    shapes = Shape(f"{tokens},a:2"), Shape("a:2,b:3"), Shape(f"{tokens},b:3")
    x, w, dy = (np.ones(shape.sizes, np.float32) for shape in shapes)
    _, pull_back = jax.vjp(EightBitProduct("int8", *shapes), x, w)
    assert_allclose(pull_back(dy)[1], 262144, rtol=1e-5)


def test_only_the_layers_of_a_training_step_are_rounded():
    run = make_run("configs/moe.gin", **SMALL, MATMUL_DTYPE="float8", CAPACITY_FACTOR=None)
    products = [x for x in run.lowering.graph.operations if x.matmul_dtype]
    layers = {x.inputs[1].name.split("/")[-2] for x in products}
    assert layers == {"query", "key", "value", "output", "gate", "linear", "down"}
    graph, _ = run.definition.build(run.loss, run.loss.features, 2, training=False)
    assert not any(x.matmul_dtype for x in graph.operations)


@pytest.mark.slow
def test_a_checkpoint_serves_any_precision(cli):
    flags = "--gin_file=configs/lm.gin", "--model_dir=run", "--gin.MIXTURE_OR_TASK_NAME=synthetic"
    assert "gains nothing on a CPU" in cli(*flags, **SMALL, MATMUL_DTYPE="int8", TRAIN_STEPS=1).err
    cli("--model_dir=run", MATMUL_DTYPE=None, TRAIN_STEPS=2)
    assert len(losses("run")) == 2


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"HARDWARE": "a100-1", "MATMUL_DTYPE": "float8"}, "gains nothing on a100"),
        ({"HARDWARE": "rtx4090-1"}, "With SLICE_DTYPE=bfloat16 it would fit"),
        ({"HARDWARE": "l4-1", "DEVICE_MEMORY_BYTES": 9e9}, "With FROZEN_DTYPE=nf4 it would fit"),
        ({"HARDWARE": "rtx5090-1", "SLICE_DTYPE": "bfloat16"}, "With MATMUL_DTYPE=float8 a step"),
    ],
)
def test_the_planner_tells_what_a_precision_would_do(cli, settings, text):
    flags = "--gin_file=configs/lm.gin", "--gin_file=models/lm/llama3_8b.gin", "--mode=plan"
    job = {"LORA_RANK": 8, "BATCH_SIZE": 1, "TASK_FEATURE_LENGTHS": {"targets": 2048}}
    printed = cli(*flags, **job, **settings, REMAT="full", MAX_PLAN_COMPILES=0)
    assert text in printed.out + printed.err
