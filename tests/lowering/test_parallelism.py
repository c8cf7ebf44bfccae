"""Sequence, context, expert and pipeline parallelism, each by a rule alone."""

import functools
import json
import pathlib

import jax
import pytest
from numpy.testing import assert_allclose

import meshtrain as mt
from meshtrain.planning.cost.flops import training_flops
from tests.helpers import (
    TENSOR_PARALLEL,
    TINY,
    collectives,
    make_run,
    slow,
    synthetic_batches,
    train_steps,
)

LM = TINY | {
    "NUM_LAYERS": 4,
    "NUM_KV_HEADS": 2,
    "VOCAB_SIZE": 100,
    "DROPOUT_RATE": 0.1,
    "WARMUP_STEPS": 0,
    "Z_LOSS": 0.01,
    "TASK_FEATURE_LENGTHS": {"targets": 16},
    "Parallelism.unroll": False,
}
FAMILIES = {
    "lm": {},
    "moe": {"NUM_EXPERTS": 4},
    "t5": {"TASK_FEATURE_LENGTHS": {"inputs": 8, "targets": 8}},
}


def run_of(family, **settings):
    return make_run(f"configs/{family}.gin", **LM | FAMILIES[family] | settings)


@functools.cache
def one_device(family):
    batches = synthetic_batches(run_of(family), 3)
    return batches, train_steps(run_of(family), batches)[1]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        slow(
            "lm",
            {
                "MESH_SHAPE": "batch:4,model:2",
                "LAYOUT": f"batch:batch,residual_length:model,{TENSOR_PARALLEL}",
            },
        ),
        (
            "lm",
            {
                "MESH_SHAPE": "context:4,model:2",
                "ATTENTION_KERNEL": "blockwise",
                "LOSS_CHUNKS": 2,
                "REMAT": "qkv",
            },
        ),
        (
            "lm",
            {
                "MESH_SHAPE": "batch:2,stage:4",
                "MICROBATCHES": 4,
                "REMAT": "full",
                "ATTENTION_KERNEL": "blockwise",
            },
        ),
        slow("moe", {"MESH_SHAPE": "stage:2,expert:4", "MICROBATCHES": 2}),
        slow(
            "t5",
            {
                "MESH_SHAPE": "batch:2,stage:2,model:2",
                "MICROBATCHES": 2,
                "STORAGE_LAYOUT": "d_model:batch",
            },
        ),
    ],
    ids=["sequence", "context", "pipeline", "pipeline of experts", "pipeline with an encoder"],
)
def test_eight_devices_give_the_losses_of_one(family, settings):
    batches, expected = one_device(family)
    assert_allclose(
        train_steps(run_of(family, devices=8, **settings), batches)[1], expected, atol=1e-4, rtol=0
    )


@pytest.mark.smoke
@pytest.mark.parametrize("capacity", [1.0, None])
def test_a_pipeline_of_experts_lowers_with_top_1_and_a_scan_over_layers(capacity):
    settings = {"CAPACITY_FACTOR": capacity, "EXPERTS_PER_TOKEN": 1, "MICROBATCHES": 2}
    run = run_of("moe", devices=8, MESH_SHAPE="stage:2,batch:2,expert:2", **settings)
    assert "stablehlo.sort" in run.train_step.lower().as_text()


@pytest.mark.slow
def test_a_stage_holds_only_its_own_layers():
    run = run_of("lm", devices=4, NUM_LAYERS=12, D_FF=40, MESH_SHAPE="stage:4", MICROBATCHES=4)
    compiled = run.train_step.lower().compile()
    assert "f32[3,16,40]" in compiled.as_text()
    assert not any(whole in compiled.as_text() for whole in ("[12,16,40]", "[4,3,16,40]"))
    assert collectives(compiled, "collective-permute")
    with pytest.raises(mt.UserError, match="inside a pipeline's stage"):
        run_of("lm", devices=4, MESH_SHAPE="x:4", LAYOUT="layers:x,length:x")


@pytest.mark.slow
def test_a_pipeline_decodes_and_shares_its_checkpoints(cli):
    settings = LM | {"MIXTURE_OR_TASK_NAME": "synthetic", "TRAIN_STEPS": 1, "MAX_DECODE_LENGTH": 4}
    cli("--gin_file=configs/lm.gin", **settings, LOSS_CHUNKS=2)
    pathlib.Path("ids.txt").write_text("5 6 7\n8\n")
    predict = ["--model_dir=runs/lm", "--mode=predict", "--input_file=ids.txt"]
    assert cli(*predict, devices=4, MESH_SHAPE="stage:2,batch:2").rows == cli(*predict).rows


def temporary_bytes(**settings):
    return (
        run_of("lm", **settings).train_step.lower().compile().memory_analysis().temp_size_in_bytes
    )


@pytest.mark.slow
def test_more_microbatches_need_no_more_memory():
    sizes = {"TASK_FEATURE_LENGTHS": {"targets": 128}, "NUM_LAYERS": 2}
    few, many = (temporary_bytes(**sizes, MICROBATCHES=n, BATCH_SIZE=4 * n) for n in (2, 16))
    print(f"16 microbatches need {many / few:.3f} times the temporary memory of 2")
    assert many <= 1.2 * few


def test_large_logits_are_never_whole_and_their_vocabulary_stays_split():
    sizes = {"VOCAB_SIZE": 2**18, "TASK_FEATURE_LENGTHS": {"targets": 512}, "NUM_LAYERS": 1}
    run = run_of("lm", devices=4, MESH_SHAPE="model:4", NUM_KV_HEADS=4, **sizes)
    compiled = run.train_step.lower().compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.6 * (4 * 8 * 512 * 2**18 / 4)
    assert f"{2**18}]" not in compiled.as_text()


def test_weights_are_cast_before_they_are_gathered():
    run = run_of("lm", devices=8, STORAGE_LAYOUT="d_model:batch", ACTIVATION_DTYPE="bfloat16")
    lines = run.train_step.lower().as_text().splitlines()
    # The CPU compiler widens every collective again, so this looks at what it is given.
    gathers = [line for line in lines if "sharding_constraint" in line and "[{}, {}]" in line]
    assert {line.rpartition("tensor<")[2] for line in gathers if "<16x32x" in line} == {
        "16x32xbf16>"
    }


def test_the_benchmark_lm_has_the_stated_size_and_flops():
    graph = make_run("configs/benchmark_lm.gin").lowering.graph
    assert sum(variable.shape.size for variable in graph.all_variables) == 5_277_952
    products = 8192 * 256 + 4 * (4 * 256**2 + 2 * 256 * 1024)
    causal_attention = 4 * 2 * 64 * 256
    assert training_flops(graph) == 6 * 16 * 128 * (products + causal_attention)


def test_mfu_is_logged_on_known_hardware_and_a_trace_on_request(cli):
    chip = ["Chip.name=mine", "Chip.device_kind=cpu", "Experiment.chips=[@Chip()]"]
    chip += [
        f"Chip.{k}=1e9" for k in ("flops", "memory_bytes", "memory_bandwidth", "link_bandwidth")
    ]
    flags = ["--gin_file=configs/toy.gin", *(f"--gin.{setting}" for setting in chip)]
    cli(*flags, NUM_LAYERS=1, TRAIN_STEPS=4, PROFILE_STEPS=[2, 3], devices=2)
    row = json.loads(pathlib.Path("runs/toy/metrics.jsonl").read_text().splitlines()[0])
    assert row["mfu"] == pytest.approx(6 * 64 * 2 * 16 * 64 / 2e9 / row["step_seconds"])
    assert list(pathlib.Path("runs/toy/tensorboard").glob("plugins/profile/*/*.xplane.pb"))


def test_compiler_options_can_be_overridden_and_are_checked(cli, monkeypatch):
    def options(**users):
        mesh = mt.Mesh()
        mesh.platform = "gpu"
        return mt.Lowering(mt.Graph(), mesh, compiler_options=users)._compiler_options

    first, second, *others = options()
    assert jax.jit(jax.numpy.negative, compiler_options=options())(1) == -1
    assert options(**{first: None, second: 1}) == {second: 1} | {x: options()[x] for x in others}
    monkeypatch.setenv("XLA_FLAGS", f"--{first}=false")
    assert list(options()) == [second, *others]
    error = cli("--gin_file=configs/toy.gin", COMPILER_OPTIONS={"xla_absent": 1}, status=2).err
    assert "xla_absent" in error
