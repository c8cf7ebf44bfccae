"""Compares the search's estimates with the compiled step. It needs no accelerator.

Usage: python benchmarks/planner_errors.py {tpu_tuning,tpu,gpu_tuning,gpu} [FOLDER]

The TPU sets need the tpu extra, and compare memory. The GPU sets need the cuda extra, and compare
time too. The estimator was shaped on the tuning sets. The folder keeps the compiled steps.
"""

import json
import os
import pathlib
import sys
import tempfile

os.environ["JAX_PLATFORMS"] = "cpu"

from settings import experiment_of

from meshtrain.planning.cost.compiled.timeline import timeline
from meshtrain.planning.hardware.compiler import compile_step, target_devices
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.training.run.solving import Solver

BERT, T5 = "configs/bert.gin models/bert/", "configs/t5.gin models/t5/"
LM, MOE = "configs/lm.gin models/lm/", "configs/moe.gin models/lm/"
FSDP = "STORAGE_LAYOUT=d_model:batch"
SEQUENCE = (
    "LAYOUT=batch:batch,residual_length:model,heads:model,kv_heads:model,d_ff:model,vocab:model"
)


def rows(count: int, length: int, inputs: int = 0) -> str:
    lengths = {"targets": length} | ({"inputs": inputs} if inputs else {})
    return f"BATCH_SIZE={count} TASK_FEATURE_LENGTHS={json.dumps(lengths, separators=',:')}"


CASES = {
    "tpu_tuning": {
        "Llama 2 7B, fully sharded, qkv": f"v5e-256 {LM}llama2_7b.gin {rows(1024, 2048)} {FSDP} REMAT=qkv",
        "GPT-2, data": f"v5e-4 {LM}gpt2.gin {rows(16, 1024)}",
        "BERT-base, data, projections": f"v5e-4 {BERT}base.gin {rows(128, 512)} REMAT=projections",
        "T5-small, data": f"v4-8 {T5}small.gin {rows(128, 128, 512)}",
        "GPT-2 with experts": f"v5e-4 {MOE}gpt2.gin {rows(32, 1024)} MESH_SHAPE=expert:4 REMAT=full",
        "GPT-2 large, pipeline": f"v5e-8 {LM}gpt2_large.gin {rows(32, 1024)} MESH_SHAPE=stage:2,batch:4 MICROBATCHES=4 REMAT=full",
        "VGG-11, data": "v5e-4 configs/vgg.gin WIDTH=1 IMAGE_SHAPE=[128,128,3] BATCH_SIZE=512",
        "ResNet, one stage": "v5e-4 configs/resnet.gin WIDTHS=[128] BLOCKS_PER_STAGE=3 IMAGE_SHAPE=[32,32,3] BATCH_SIZE=2048",
        "Wide and deep, small batch": "v5e-4 configs/wide_deep.gin BATCH_SIZE=4096 VOCAB_SIZE=1000000",
        "32B, fully sharded and tensor": f"v5p-128 {LM}llama2_7b.gin {rows(384, 2048)} {FSDP} D_MODEL=8192 NUM_HEADS=64 D_FF=28672 REMAT=projections MESH_SHAPE=batch:16,model:4 {SEQUENCE}",
        "Llama 2 7B, pipeline": f"v5p-128 {LM}llama2_7b.gin {rows(256, 2048)} {FSDP} MESH_SHAPE=stage:4,batch:16 MICROBATCHES=8 REMAT=full",
        "ResNet, rows": "v4-8 configs/resnet.gin WIDTHS=[128,256] IMAGE_SHAPE=[512,512,3] BATCH_SIZE=16 MESH_SHAPE=rows:4",
    },
    "tpu": {
        "BERT-large, fully sharded, full": f"v5e-64 {BERT}large.gin {rows(1024, 512)} {FSDP} REMAT=full",
        "BERT-base, data and tensor": f"v4-16 {BERT}base.gin {rows(128, 256)} MESH_SHAPE=batch:4,model:2",
        "GPT-2 medium, data, full": f"v6e-4 {LM}gpt2_medium.gin {rows(64, 1024)} REMAT=full",
        "GPT-2 XL, fully sharded, projections": f"v5e-16 {LM}gpt2_xl.gin {rows(64, 1024)} {FSDP} REMAT=projections",
        "GPT-Neo 1.3B, tensor, qkv": f"v5p-8 {LM}gpt_neo_1_3b.gin {rows(16, 2048)} MESH_SHAPE=model:4 REMAT=qkv",
        "T5-large, fully sharded, full": f"v4-32 {T5}large.gin {rows(256, 128, 512)} {FSDP} REMAT=full",
        "Llama 2 7B, fully sharded, none": f"v5p-32 {LM}llama2_7b.gin {rows(16, 2048)} {FSDP}",
        "Llama 2 13B, microbatches": f"v6e-64 {LM}llama2_13b.gin {rows(512, 2048)} {FSDP} REMAT=qkv MICROBATCHES=2",
        "Llama 2 13B, sequence, projections": f"v5p-32 {LM}llama2_13b.gin {rows(32, 4096)} {FSDP} REMAT=projections MESH_SHAPE=batch:4,model:4 {SEQUENCE}",
        "Llama 2 7B, context": f"v5p-128 {LM}llama2_7b.gin {rows(16, 32768)} {FSDP}+context MESH_SHAPE=batch:16,context:4 REMAT=full",
        "GPT-Neo 2.7B, pipeline, fully sharded": f"v4-32 {LM}gpt_neo_2_7b.gin {rows(64, 2048)} {FSDP} MESH_SHAPE=stage:2,batch:8 MICROBATCHES=4 REMAT=full",
        "Llama 2 7B with 8 experts": f"v5p-128 {MOE}llama2_7b.gin {rows(256, 2048)} {FSDP} MESH_SHAPE=batch:8,expert:8 REMAT=full",
        "ResNet, data": "v5e-4 configs/resnet.gin WIDTHS=[64,128,256] BLOCKS_PER_STAGE=2 IMAGE_SHAPE=[64,64,3] BATCH_SIZE=1024",
        "ResNet, rows and columns": "v5e-8 configs/resnet.gin WIDTHS=[128,256,512] BLOCKS_PER_STAGE=2 IMAGE_SHAPE=[384,384,3] BATCH_SIZE=32 MESH_SHAPE=batch:2,rows:2,cols:2",
        "Wide and deep, data": "v5e-8 configs/wide_deep.gin BATCH_SIZE=16000",
        "Wide and deep, split table": "v5p-8 configs/wide_deep.gin BATCH_SIZE=16000 VOCAB_SIZE=20000000 MESH_SHAPE=model:4",
    },
    "gpu_tuning": {
        "Llama 3.2 1B, fully sharded, attention": f"a100_40gb-8 {LM}llama3_2_1b.gin {rows(32, 4096)} {FSDP} REMAT=attention",
        "Llama 3 8B, LoRA, bfloat16": f"h100-4 {LM}llama3_8b.gin {rows(8, 4096)} {FSDP} REMAT=full LORA_RANK=16 SLICE_DTYPE=bfloat16",
        "Mistral 7B, tensor, offloaded": f"h200-8 {LM}mistral_7b.gin {rows(16, 8192)} {FSDP} REMAT=qkv OFFLOAD=activations MESH_SHAPE=batch:4,model:2",
        "Qwen3 8B, microbatches": f"b200-8 {LM}qwen3_8b.gin {rows(64, 4096)} {FSDP} REMAT=projections MICROBATCHES=2",
        "Gemma 3 1B, context": f"h100-8 {LM}gemma3_1b.gin {rows(8, 32768)} {FSDP} REMAT=full MESH_SHAPE=batch:4,context:2",
        "VGG-16, data": "h100-8 configs/vgg.gin DEPTH=16 WIDTH=1 IMAGE_SHAPE=[224,224,3] BATCH_SIZE=1024",
        "T5-base, data": f"a100-4x2 {T5}base.gin {rows(256, 128, 512)}",
        "BERT-base": f"h100-1 {BERT}base.gin {rows(128, 512)}",
        "GPT-2 medium, fully sharded": f"l40s-4 {LM}gpt2_medium.gin {rows(64, 1024)} {FSDP}",
    },
    "gpu": {
        "GPT-2 medium": f"l4-1 {LM}gpt2_medium.gin {rows(8, 1024)}",
        "Qwen3 0.6B, microbatches": f"h100-1 {LM}qwen3_0_6b.gin {rows(32, 2048)} MICROBATCHES=4",
        "Mistral 7B, QLoRA": f"rtx5090-1 {LM}mistral_7b.gin {rows(4, 2048)} REMAT=full LORA_RANK=32 FROZEN_DTYPE=nf4",
        "Qwen3 8B, LoRA": f"h100-1 {LM}qwen3_8b.gin {rows(4, 2048)} REMAT=projections LORA_RANK=8 SLICE_DTYPE=bfloat16",
        "BERT-large, data": f"a100-4x2 {BERT}large.gin {rows(256, 512)}",
        "Llama 3.2 1B, fp8": f"h100-4 {LM}llama3_2_1b.gin {rows(32, 4096)} {FSDP} MATMUL_DTYPE=float8",
        "Qwen3.5 9B, recurrent": f"h200-8 {LM}qwen3_5_9b.gin {rows(16, 8192)} {FSDP} REMAT=full Parallelism.unroll=False",
        "Llama 2 13B, tensor": f"b200-16 {LM}llama2_13b.gin {rows(64, 4096)} {FSDP} MESH_SHAPE=batch:8,model:2 REMAT=attention",
        "gpt-oss-20b, experts split": f"h200-16 {LM}gpt_oss_20b.gin {rows(32, 4096)} {FSDP} MESH_SHAPE=batch:2,expert:8 REMAT=attention",
        "Mistral 7B, fp8": f"b200-32 {LM}mistral_7b.gin {rows(128, 4096)} {FSDP} MATMUL_DTYPE=float8",
        "Mixtral 8x7B, experts": f"h200-64 {LM}mixtral_8x7b.gin {rows(256, 4096)} {FSDP} REMAT=attention",
        "Llama 3 70B, offloaded": f"h100-64 {LM}llama3_70b.gin {rows(128, 8192)} {FSDP} REMAT=qkv OFFLOAD=activations",
    },
}  # fmt: skip


def main(cases: dict[str, str], folder: pathlib.Path) -> None:
    print(
        "| Case | Hardware | Estimated peak | Compiled | Error | Estimated step | Compiled | Error |"
    )
    for name, case in cases.items():
        target, _, settings = case.partition(" ")
        hardware, kept = Hardware.named(target), folder / f"{name}.json"
        solver = Solver(experiment_of(settings), hardware, starts_over=True)
        (plan,) = solver.search().plans
        if not kept.exists():
            peak, step = compile_step(solver.run(plan, target_devices(hardware)).train_step.lower())
            kept.write_text(json.dumps([peak, step and step.as_text()]))
        peak, hlo = json.loads(kept.read_text())
        row = (
            f"| {name} | {target} | {plan.estimated_peak_bytes / 1e9:.1f} GB | {peak / 1e9:.1f} GB "
        )
        row += f"| {plan.estimated_peak_bytes / peak - 1:+.0%} |"
        if hlo and hardware.chip.platform == "gpu":
            quick, compiled = plan.estimated_step_seconds, timeline(hlo, hardware).elapsed
            row += f" {quick:.3g} s | {compiled:.3g} s | {quick / compiled - 1:+.0%} |"
        print(row, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(CASES[sys.argv[1]], pathlib.Path([*sys.argv, scratch][2]))
