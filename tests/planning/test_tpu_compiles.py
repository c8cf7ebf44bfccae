"""Steps at full size, through the real TPU compiler."""

import pytest

from meshtrain.planning.compiler import compile_step, target_devices
from meshtrain.planning.hardware import Hardware
from tests.helpers import TENSOR_PARALLEL, collectives, make_run

pytestmark = pytest.mark.tpu

LLAMA = ["configs/lm.gin", "models/lm/llama2_7b.gin"]
SHARDED = {"STORAGE_LAYOUT": "d_model:batch", "TASK_FEATURE_LENGTHS": {"targets": 2048}}
SIZES_32B = {"D_MODEL": 8192, "NUM_HEADS": 64, "D_FF": 28672}


def compiled_for(hardware, *files, **settings):
    run = make_run(*files, devices=target_devices(Hardware.named(hardware)), **SHARDED | settings)
    peak, compiled = compile_step(run.train_step.lower())
    print(f"{hardware} {settings}: {peak:,} bytes a chip")
    assert compiled
    assert "splash_mha_fwd" in compiled.as_text()
    return run, peak, compiled


@pytest.mark.parametrize(
    ("hardware", "settings", "parameters", "maxtext_peak"),
    [
        ("v5e-256", {"BATCH_SIZE": 1024, "REMAT": "qkv"}, 6_738_415_616, 10_700_429_824),
        (
            "v5p-128",
            SIZES_32B
            | {"BATCH_SIZE": 384, "REMAT": "projections", "MESH_SHAPE": "batch:16,model:4"}
            | {"LAYOUT": f"batch:batch,residual_length:model,{TENSOR_PARALLEL}"},
            31_663_333_376,
            93_407_963_392,
        ),
    ],
    ids=["7B", "32B"],
)
def test_maxtexts_plans_need_no_more_memory(hardware, settings, parameters, maxtext_peak):
    run, peak, compiled = compiled_for(hardware, *LLAMA, **settings)
    assert sum(variable.shape.size for variable in run.lowering.graph.all_variables) == parameters
    assert not collectives(compiled, "all-to-all")
    assert peak <= maxtext_peak


def test_context_parallelism_at_length_32768():
    settings = {
        "TASK_FEATURE_LENGTHS": {"targets": 32768},
        "STORAGE_LAYOUT": "d_model:batch+context",
    }
    compiled_for(
        "v5p-128", *LLAMA, **settings, BATCH_SIZE=16, MESH_SHAPE="batch:16,context:4", REMAT="full"
    )


def test_eight_experts():
    files = ["configs/moe.gin", LLAMA[1]]
    *_, compiled = compiled_for(
        "v5p-128", *files, BATCH_SIZE=256, MESH_SHAPE="batch:8,expert:8", REMAT="full"
    )
    assert collectives(compiled, "all-to-all")


def test_a_pipeline_of_four_stages():
    settings = {"MESH_SHAPE": "stage:4,batch:16", "MICROBATCHES": 8, "REMAT": "full"}
    *_, compiled = compiled_for("v5p-128", *LLAMA, **settings, BATCH_SIZE=256)
    assert collectives(compiled, "collective-permute")
    assert "[32,4096," not in compiled.as_text()
