"""Offload moves arrays to host memory, and changes no result."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from meshtrain.language import UserError
from meshtrain.lowering.offload import is_on_host
from meshtrain.planning.hardware.compiler import compile_step, target_devices
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.training.run.solving import Solver
from tests.helpers import (
    TINY,
    losses,
    make_experiment,
    make_run,
    saved_arrays,
    slow,
    synthetic_batches,
    train_steps,
)

LM = "configs/lm.gin", "optimizers/adamw.gin"
SMALL = TINY | {"VOCAB_SIZE": 100, "BATCH_SIZE": 8, "TASK_FEATURE_LENGTHS": {"targets": 16}}
SMALL |= {"NUM_LAYERS": 2, "WARMUP_STEPS": 0, "LEARNING_RATE": 0.01}
LARGE = {"NUM_LAYERS": 16, "D_MODEL": 1024, "NUM_HEADS": 8, "D_FF": 4096, "VOCAB_SIZE": 4096}
LARGE |= {"BATCH_SIZE": 32, "TASK_FEATURE_LENGTHS": {"targets": 2048}, "REMAT": "attention"}


@functools.cache
def trained(devices=1, **settings):
    run = make_run(*LM, devices=devices, **SMALL, **settings)
    return train_steps(run, synthetic_batches(run, 3))[1:]


def assert_as_without_offload(losses, state):
    expected_losses, expected = trained()
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    for name, slot in expected.slots.items():
        np.testing.assert_allclose(state.slots[name], slot, rtol=1e-3, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "settings",
    [
        {"MESH_SHAPE": "batch:2,model:2", "STORAGE_LAYOUT": "d_model:batch", "REMAT": "attention"},
        slow({"MESH_SHAPE": "stage:2,batch:2", "REMAT": "full"}),
    ],
)
@pytest.mark.slow
def test_it_changes_no_result(settings):
    losses, state = trained(4, OFFLOAD="both", MICROBATCHES=2, **settings)
    assert_as_without_offload(losses, state)
    on_host = {name for name, slot in state.slots.items() if is_on_host(slot)}
    assert {name.rpartition("/")[2] for name in on_host} == {"mu", "nu"}
    assert not any("norm" in name for name in on_host)


@pytest.mark.gpu
def test_it_changes_no_result_on_a_gpu():
    settings = {"OFFLOAD": "both", "REMAT": "qkv", "ACTIVATION_DTYPE": "float32"}
    with jax.default_matmul_precision("float32"):
        losses, state = trained(tuple(jax.devices("gpu")[:1]), **settings)
    assert_as_without_offload(losses, state)
    assert any(map(is_on_host, state.slots.values()))


@pytest.mark.slow
def test_a_run_resumes_with_another_offload(cli):
    files = [f"--gin_file={name}" for name in LM]
    settings = SMALL | {
        "MIXTURE_OR_TASK_NAME": "synthetic",
        "MAX_EVAL_EXAMPLES": 4,
        "LOG_PERIOD": 1,
    }
    cli(*files, "--model_dir=whole", **settings, TRAIN_STEPS=3)
    for steps, offload in enumerate(["optimizer", "optimizer", "none"], 1):
        cli(*files, "--model_dir=parts", **settings, TRAIN_STEPS=steps, OFFLOAD=offload)
    np.testing.assert_allclose(losses("parts"), losses("whole"), rtol=1e-6)
    arrays = saved_arrays("parts", 3)
    for name, expected in saved_arrays("whole", 3).items():
        np.testing.assert_allclose(arrays[name], expected, rtol=1e-4, atol=1e-7, err_msg=name)


@pytest.mark.parametrize(
    ("files", "offload", "message"),
    [
        (LM, "activations", "REMAT is 'none'"),
        (["configs/mnist.gin"], "activations", "this model has none"),
        (["configs/lm.gin", "optimizers/sgd.gin"], "optimizer", "this optimizer has none"),
    ],
)
def test_an_offload_that_would_move_nothing_is_refused(files, offload, message):
    with pytest.raises(UserError, match=message):
        make_run(*files, OFFLOAD=offload).train_step  # noqa: B018


def best_plan(hardware, host_memory_bytes=None, **settings):
    experiment = make_experiment(*LM, **LARGE | settings)
    if host_memory_bytes:
        chip = type(hardware.chip)(**vars(hardware.chip) | {"host_memory_bytes": host_memory_bytes})
        hardware = Hardware(chip, hardware.count)
    return Solver(experiment, hardware, starts_over=False).search().plans[0]


def test_the_planner_offloads_only_what_it_must_and_the_host_can_hold():
    h100 = Hardware.named("h100-1")
    plain = best_plan(h100, OFFLOAD="auto")
    assert plain.offload == "none"

    small = dataclasses.replace(h100, memory_limit=0.7 * plain.estimated_peak_bytes)
    plan = best_plan(small, OFFLOAD="auto")
    assert (plan.offload, plan.fits) == ("activations", True)
    assert plan.estimated_step_seconds > plain.estimated_step_seconds
    # A layer's input, q, k, v and attention's output, in bfloat16, and cuDNN's statistics.
    offloaded = plan.estimated_host_bytes - plain.estimated_host_bytes
    assert offloaded == pytest.approx(16 * 5.5 * 32 * 2048 * 1024 * 2, rel=0.01)

    plan = best_plan(small, host_memory_bytes=1e9, OFFLOAD="activations")
    assert (plan.fits, plan.limiting_factor) == (False, "host memory size")


@pytest.mark.optimized
@pytest.mark.parametrize(
    "name",
    [pytest.param("h100-8", marks=pytest.mark.cuda), pytest.param("v6e-8", marks=pytest.mark.tpu)],
)
def test_the_compiler_frees_what_the_planner_expects(name):
    hardware, peaks, fewer = Hardware.named(name), {}, {"NUM_LAYERS": 6}
    for offload in ("none", "both"):
        run = make_run(*LM, devices=target_devices(hardware), **LARGE | fewer, OFFLOAD=offload)
        plan = best_plan(hardware, OFFLOAD=offload, **fewer)
        peaks[offload] = compile_step(run.train_step.lower()).peak_bytes
        print(offload, plan.estimated_peak_bytes, peaks[offload], plan.estimated_host_bytes)
        assert plan.estimated_peak_bytes == pytest.approx(peaks[offload], rel=0.25)
    assert peaks["none"] - peaks["both"] > 0.7 * plan.estimated_host_bytes
