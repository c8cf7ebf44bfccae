"""Every platform's grouped products against a loop over the groups in NumPy."""

import functools
import re

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from numpy.testing import assert_allclose

from meshtrain import UserError
from meshtrain.lowering.kernels.experts.kernels import Megablox, RaggedDot, Tokamax
from meshtrain.lowering.kernels.experts.tiles import TileLoop
from meshtrain.lowering.kernels.experts.triton_tiles import TritonTiles
from meshtrain.planning.hardware.compiler import target_devices
from meshtrain.planning.hardware.machines import Hardware
from tests.helpers import TINY, make_run

GROUPS, ROWS = 4, 45
interpreted = functools.partial(TritonTiles, height=16, width=16, depth_bytes=64, interpret=True)
KERNELS = {
    "loop": TileLoop(),
    "ragged_dot": RaggedDot(),
    "megablox": Megablox(interpret=True),
    "triton": interpreted(),
    "triton, inputs first": interpreted(order=(1, 0, 2)),
    "triton, outputs first": interpreted(order=(2, 0, 1)),
}
DROPLESS = TINY | {"CAPACITY_FACTOR": None, "D_MODEL": 128, "D_FF": 256}


@functools.partial(jax.jit, static_argnums=0)
def three_products(kernel, x, weights, y, bounds):
    return (
        kernel.multiply(x, weights, bounds, transposed=False),
        kernel.multiply(y, weights, bounds, transposed=True),
        kernel.outer(x, y, bounds),
    )


def assert_as_numpy(kernel, rows, inputs, outputs, ends, dtype="float32", tolerance=1e-5):
    """The rows after the last group are NaN, which no result may show."""
    rng, bounds = np.random.default_rng(0), np.array([0, *ends], np.int32)
    sizes = (rows, inputs), (len(ends), inputs, outputs), (rows, outputs)
    x, weights, y = (np.float32(rng.normal(size=size).astype(jnp.dtype(dtype))) for size in sizes)
    x[ends[-1] :] = y[ends[-1] :] = np.nan
    expected = np.zeros_like(y), np.zeros_like(x), np.zeros_like(weights)
    for group, own in enumerate(map(slice, bounds, ends)):
        expected[0][own] = x[own] @ weights[group]
        expected[1][own] = y[own] @ weights[group].T
        expected[2][group] = x[own].T @ y[own]
    found = three_products(kernel, *(jnp.asarray(a, dtype) for a in (x, weights, y)), bounds)
    for product, wanted in zip(found, expected, strict=True):
        assert_allclose(np.float32(product), wanted, atol=tolerance * abs(wanted).max())


@pytest.mark.parametrize("name", KERNELS)
@hypothesis.settings(max_examples=25)
@hypothesis.given(
    ends=strategies.lists(strategies.integers(0, ROWS), min_size=GROUPS, max_size=GROUPS)
)
@hypothesis.example(ends=[0, 0, ROWS, ROWS])
def test_any_groups(name, ends):
    assert_as_numpy(KERNELS[name], ROWS, 20, 32, sorted(ends))


def test_a_named_kernel_is_used_or_refused():
    run = make_run("configs/moe.gin", EXPERT_KERNEL="ragged_dot", **DROPLESS)
    assert "ragged_dot" in run.train_step.lower().as_text(debug_info=True)
    with pytest.raises(UserError, match="EXPERT_KERNEL: tokamax does not work with"):
        make_run("configs/moe.gin", EXPERT_KERNEL="tokamax", **DROPLESS)


def test_megablox_is_lowered_for_a_tpu():
    run = make_run("configs/moe.gin", ACTIVATION_DTYPE="bfloat16", **DROPLESS)
    run.lowering.mesh.platform = "tpu"
    step = run.train_step
    traced = jax.jit(step).trace(step.abstract_state, step.abstract_batch)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "@gmm" in text
    assert "@tgmm" in text


def compiled_for_gpus(hardware, **settings):
    devices = target_devices(Hardware.named(hardware))
    run = make_run("configs/moe.gin", devices=devices, **DROPLESS | settings)
    return run.train_step.lower().compile().as_text()


@pytest.mark.cuda
@pytest.mark.optimized
@pytest.mark.parametrize("hardware", ["h100-8", "rtx4090-2"])
def test_gathered_experts_are_never_transposed(hardware):
    text = compiled_for_gpus(hardware, STORAGE_LAYOUT="d_model:batch", D_MODEL=384)
    whole = [sizes.split(",") for sizes in re.findall(r"bf16\[([\d,]+)\]\S* transpose\(", text)]
    assert "grouped_outer_product" in text
    assert ["256", "384", "8"] not in map(sorted, whole)


@pytest.mark.cuda
@pytest.mark.parametrize(("hardware", "capability"), [("a100-8", 80), ("h100-8", 90)])
def test_tokamax_compiles_with_both_gradients(monkeypatch, hardware, capability):
    """jax-triton asks the machine's first GPU what it is, so the test answers for it."""
    asker = "jax_triton.triton_lib.triton_kernel_call_lib.get_compute_capability"
    monkeypatch.setattr(asker, lambda device: capability)
    text = compiled_for_gpus(hardware, EXPERT_KERNEL="tokamax")
    # In each of 2 layers, 3 products and the 2 gradients of each.
    assert text.count('custom_call_target="triton_kernel_call') == 2 * 3 * 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "ends"),
    [
        (4096, 512, 1024, [700, 700, 701, 2048, 3900]),
        (45, 20, 300, [0, 17, 45]),
        (8, 6, 10, [0, 0]),
    ],
)
@pytest.mark.parametrize("kernel", [TritonTiles(), TritonTiles(order=(2, 0, 1)), Tokamax()])
def test_on_a_gpu(kernel, rows, inputs, outputs, ends, dtype):
    if isinstance(kernel, Tokamax):
        pytest.importorskip("tokamax")
    with jax.default_device(jax.devices("gpu")[0]):
        assert_as_numpy(kernel, rows, inputs, outputs, ends, dtype, tolerance=0.01)
