"""One small step for each chip, through its real compiler: fully sharded, packed and fused."""

import base64
import json
import pathlib
import re
import subprocess
import sys
import types

import jax
import pytest
from jax.experimental.mosaic.dialects import tpu as mosaic
from jax.extend.mlir import ir

from meshtrain import Mesh
from meshtrain.lowering.collectives import collectives as read_collectives
from meshtrain.lowering.compiler_options import default_options
from meshtrain.planning.hardware.compiler import compile_step, target_devices
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.training.run.solving import Solver
from tests.helpers import collectives, make_experiment, make_run

SMALL = {
    "NUM_LAYERS": 2,
    "D_MODEL": 512,
    "NUM_HEADS": 4,
    "D_FF": 1024,
    "BATCH_SIZE": 16,
    "TASK_FEATURE_LENGTHS": {"targets": 256},
    "STORAGE_LAYOUT": "d_model:batch",
}
FORWARD_AND_BACKWARD = {
    "tpu": ["splash_mha_fwd", "splash_mha_dkv"],
    "gpu": ['__cudnn$fmhaSoftmax"', "__cudnn$fmhaSoftmaxBackward"],
}


def tpu(name):
    return pytest.param(name, marks=pytest.mark.tpu)


def gpu(name):
    return pytest.param(name, marks=[pytest.mark.cuda, pytest.mark.optimized])


def compiled_for(name, config, **settings):
    hardware = Hardware.named(name)
    run = make_run(config, devices=target_devices(hardware), **SMALL | settings)
    assert run.lowering.mesh.is_stand_in
    assert "targets_segments" in run.train_step.abstract_batch
    peak, compiled = compile_step(run.train_step.lower())
    assert 0 < peak < hardware.memory_bytes
    for kernel in FORWARD_AND_BACKWARD[hardware.chip.platform]:
        assert kernel in compiled.as_text()
    return compiled


@pytest.mark.parametrize(
    "hardware",
    [
        *map(tpu, ["v4-16", "v5e-8", "v5p-16", "v6e-8"]),
        *map(gpu, ["h100-8", "a100-16", "b200-8", "rtx5090-2"]),
    ],
)
def test_a_fully_sharded_step_compiles(hardware):
    compiled = compiled_for(hardware, "configs/lm.gin")
    assert collectives(compiled, "all-gather")
    # Only the embedding's rows change devices, on their way there and back.
    origins = [x.origin for x in read_collectives(compiled) if x.kind == "all-to-all"]
    assert {"repeat" in origin for origin in origins} == {False}
    assert compiled.memory_analysis().alias_size_in_bytes  # The state is updated in place.


@pytest.mark.parametrize("hardware", [tpu("v5e-8"), gpu("h100-8")])
def test_experts_need_an_all_to_all(hardware):
    compiled = compiled_for(hardware, "configs/moe.gin", MESH_SHAPE="batch:2,expert:4")
    in_layers = [x for x in read_collectives(compiled) if "repeat" in x.origin]
    # In each of 2 layers, the tokens go out and back, and so do their gradients. The tokens go out
    # once more for the backward pass, since their copies for each expert are not kept.
    assert sum(x.times for x in in_layers if x.kind == "all-to-all") == 2 * 5


@pytest.mark.cuda
def test_fused_attention_compiles_in_a_gpu_pipeline():
    settings = {"MESH_SHAPE": "stage:2,batch:4", "MICROBATCHES": 2, "REMAT": "full"}
    assert collectives(compiled_for("h100-8", "configs/lm.gin", **settings), "collective-permute")


@pytest.mark.cuda
def test_the_command_proves_a_plan_for_gpus(tmp_path, monkeypatch):
    flags = ["--mode=plan", "--gin_file=configs/toy.gin", "--gin.HARDWARE=h200-16"]
    command = [sys.executable, "-m", "meshtrain", *flags]
    monkeypatch.delenv("JAX_PLATFORMS")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    (plan,) = json.loads(pathlib.Path(tmp_path, "runs/toy/plan.json").read_text())["plans"]
    assert plan["fits"]
    assert not plan["estimate_only"]
    assert plan["compiled_step_seconds"] == pytest.approx(sum(plan["compiled_seconds"].values()))


@pytest.mark.cuda
@pytest.mark.optimized
def test_the_search_and_the_compiled_step_agree_in_fp8():
    sizes = {"D_MODEL": 2048, "D_FF": 8192, "NUM_HEADS": 16, "NUM_LAYERS": 1, "BATCH_SIZE": 4}
    settings = SMALL | sizes | {"TASK_FEATURE_LENGTHS": {"targets": 4096}, "MATMUL_DTYPE": "float8"}
    hardware = Hardware.named("h100_nvl-1")
    solver = Solver(make_experiment("configs/lm.gin", **settings), hardware, True)
    findings = solver.search()
    solver.prove(findings, target_devices(hardware), timed=True)
    (plan,) = findings.plans
    forward_flops = 4 * 4 * 4096 * (4096 / 2) * 2048
    attention = 3.5 * forward_flops / hardware.chip.product_rate(attends=True)
    assert plan.compiled_seconds["attention"] == pytest.approx(attention, rel=0.02)
    assert plan.step_seconds == pytest.approx(plan.estimated_step_seconds, rel=0.15)


@pytest.mark.cuda
def test_the_kernel_for_experts_compiles_in_fp8():
    from meshtrain.lowering.kernels.experts.triton_tiles import TritonTiles

    def products(x, weights, gradient, bounds):
        tiles = TritonTiles()
        y = tiles.multiply(x, weights, bounds, transposed=False)
        return y, tiles.multiply(gradient, weights, bounds, True), tiles.outer(x, gradient, bounds)

    mesh = Mesh("all:1", target_devices(Hardware.named("h100-1"))).jax_mesh
    whole = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
    arguments = [
        jax.ShapeDtypeStruct(sizes, dtype, sharding=whole)
        for sizes, dtype in [
            ((1024, 256), "float8_e4m3fn"),
            ((4, 256, 512), "float8_e4m3fn"),
            ((1024, 512), "float8_e5m2"),
            ((5,), "int32"),
        ]
    ]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(products).lower(*arguments)
    assert compile_step(lowered).compiled.as_text().count('product_flops="') >= 3


def mosaic_versions(lowered):
    """The versions in which a program's Pallas kernels are written."""
    bodies = re.findall(r"body\\22: ?\\22([\w+/=]+)", lowered.as_text())
    with ir.Context() as context:
        mosaic.register_dialect(context)
        context.allow_unregistered_dialects = True
        modules = [ir.Module.parse(base64.b64decode(body)) for body in bodies]
        return {module.operation.attributes["stable_mosaic.version"].value for module in modules}


@pytest.mark.smoke
def test_kernels_for_stand_in_tpus_are_written_in_an_older_version(monkeypatch):
    """This needs no libtpu: the step is on CPUs that pass for TPUs, and is only lowered."""
    # JAX writes its newest version whenever it has a backend, which stand-ins give it.
    backend = types.SimpleNamespace(platform="tpu", platform_version="")
    monkeypatch.setattr(
        "jax._src.interpreters.mlir.ModuleContext.get_backend", lambda *_, **__: backend
    )
    run = make_run("configs/lm.gin", devices=4, ACTIVATION_DTYPE="bfloat16", **SMALL)
    run.lowering.mesh.platform, run.lowering.mesh.is_stand_in = "tpu", True
    step = run.train_step
    plain = jax.jit(step).trace(step.abstract_state, step.abstract_batch)
    (newest,) = mosaic_versions(plain.lower(lowering_platforms=("tpu",)))
    (written,) = mosaic_versions(step.lower())
    print(f"JAX {jax.__version__} writes version {written} in place of {newest}")
    assert written < newest
    assert all(x.donated for x in jax.tree.leaves(step.lower().args_info[0][0]))
    assert all(kernel in step.lower().as_text() for kernel in FORWARD_AND_BACKWARD["tpu"])


def options_for(platform, device_kind, is_stand_in=False):
    mesh = Mesh()
    mesh.platform, mesh.device_kind, mesh.is_stand_in = platform, device_kind, is_stand_in
    return default_options(mesh)


@pytest.mark.parametrize("kind", ["TPU v4", "TPU v5 lite", "TPU v5", "TPU v5p", "TPU v6 lite"])
def test_only_a_v5e_gets_continuation_fusion(kind):
    options = options_for("tpu", kind)
    fusion = [name for name, x in options.items() if "collective_fusion" in name and x == "true"]
    assert options
    assert len(fusion) == (3 if kind == "TPU v5 lite" else 0)


def test_an_unknown_tpu_gets_no_options():
    assert options_for("tpu", "TPU7x") == {}


def test_only_a_stand_in_gpu_goes_without_cudnn():
    name = "xla_gpu_experimental_disable_binary_libraries"
    assert name not in options_for("gpu", "NVIDIA H200")
    assert options_for("gpu", "h200", is_stand_in=True)[name]
