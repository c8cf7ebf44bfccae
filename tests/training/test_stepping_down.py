"""Whatever the compiler refuses, a run ends with the losses of plain attention."""

import pathlib

import jax
import pytest
from numpy.testing import assert_allclose

from meshtrain.lowering import compiler_options
from tests.helpers import TINY, losses, make_run, needs_triton
from tests.pretended_gpu import pretend
from tests.processes import finish
from tests.refusing_compiler import refuse

LM = "--gin_file=configs/lm.gin"
SETTINGS = TINY | {
    "NUM_LAYERS": 1,
    "NUM_HEADS": 2,
    "BATCH_SIZE": 2,
    "ACTIVATION_DTYPE": "bfloat16",
    "MIXTURE_OR_TASK_NAME": "synthetic",
    "MAX_EVAL_EXAMPLES": 2,
    "TRAIN_STEPS": 3,
    "WARMUP_STEPS": 0,
    "LOG_PERIOD": 1,
}
GPU_LADDER = ["cudnn", "triton", "cudnn_masked", "blockwise"]
TPU_LADDER = ["splash", "splash_512", "blockwise"]


def assert_steps_down(cli, monkeypatch, ladder, rungs, at_the_step, *machine):
    settings = SETTINGS | {"TASK_FEATURE_LENGTHS": {"targets": 640}}
    cli(LM, "--model_dir=plain", ATTENTION_KERNEL="plain", **settings)
    pretend(monkeypatch, *machine)
    refuse(monkeypatch, ladder[:rungs], only_in_the_step=at_the_step)
    log = cli(LM, "--model_dir=refused", **settings).err
    for name in ladder:
        assert (f"without ATTENTION_KERNEL={name}," in log) == (name in ladder[:rungs])
    assert f"The next best kernel is ATTENTION_KERNEL={ladder[rungs]}," in log
    for split in ("train", "eval"):
        assert_allclose(losses("refused", split), losses("plain", split), rtol=2e-3)
    return log


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(
    ("rungs", "at_the_step"),
    [(1, True), (3, True), (2, False)],
)
def test_each_rung_of_a_gpu(cli, monkeypatch, rungs, at_the_step):
    log = assert_steps_down(cli, monkeypatch, GPU_LADDER, rungs, at_the_step)
    assert "without xla_" not in log  # An error that names nobody costs no innocent option.


@pytest.mark.slow
@pytest.mark.parametrize(("rungs", "at_the_step"), [(1, True), (2, False)])
def test_each_rung_of_a_tpu(cli, monkeypatch, rungs, at_the_step):
    """A CPU's compiler really does refuse a TPU's options."""
    log = assert_steps_down(cli, monkeypatch, TPU_LADDER, rungs, at_the_step, "tpu", "TPU v6 lite")
    assert "without xla_tpu_enable_data_parallel_all_reduce_opt" in log


def test_only_the_option_that_is_refused_is_dropped(monkeypatch, caplog):
    options = {"xla_cpu_enable_fast_min_max": True, "xla_gone_in_this_release": 1}
    monkeypatch.setitem(compiler_options._TPU_OPTIONS, "cpu", options)
    run = make_run("configs/toy.gin")
    assert run.lowering.default_options == {"xla_cpu_enable_fast_min_max": True}
    assert "Going on without xla_gone_in_this_release" in caplog.text


def test_a_lack_of_memory_is_not_blamed_on_a_kernel(monkeypatch):
    def too_large(step):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory in hbm\ncudnn, vmem")

    pretend(monkeypatch)
    run = make_run("configs/lm.gin", **SETTINGS)
    with pytest.raises(jax.errors.JaxRuntimeError, match="hbm"):
        run.compile_step(too_large)
    assert run.lowering.attention_kernels == {"cudnn"}


@pytest.mark.slow
def test_a_named_kernel_does_not_give_way_to_another(cli, monkeypatch):
    pretend(monkeypatch)
    refuse(monkeypatch, ["cudnn", "cudnn_masked"], only_in_the_step=True)
    error = cli(LM, ATTENTION_KERNEL="cudnn", **SETTINGS, status=2).err
    assert "a fused kernel cannot be compiled: INTERNAL: No valid execution plans" in error


@pytest.mark.slow
@pytest.mark.parametrize("at_the_step", [False, True])
def test_all_hosts_step_down_if_one_must(cli, at_the_step):
    pathlib.Path("second_host.py").write_text(
        f"""
import sys
sys.path.append({str(pathlib.Path(__file__).parents[2])!r})
import jax, pytest
from tests.pretended_gpu import pretend
from tests.refusing_compiler import refuse

pretend(pytest.MonkeyPatch())
refuse(pytest.MonkeyPatch(), ["cudnn", "triton"] * jax.process_index(), {at_the_step})
"""
    )
    settings = SETTINGS | {"DATA_SHARDS": 2}
    cli(LM, "--model_dir=plain", ATTENTION_KERNEL="plain", **settings)
    log, _ = finish(
        2, LM, "--cpu_devices=1", "--model_dir=two", "--module_import=second_host", **settings
    )
    assert "The next best kernel is ATTENTION_KERNEL=cudnn_masked" in log
    assert_allclose(losses("two"), losses("plain"), rtol=2e-3)
