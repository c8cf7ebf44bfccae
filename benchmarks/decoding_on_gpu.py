"""Compiles a decoding step of Llama 3 8B for one H100, and counts the bytes that it moves.

Usage: python benchmarks/decoding_on_gpu.py [SLOTS LENGTH [STEP.hlo]]

It needs the cuda extra, and no GPU. Attention counts as reading a full cache.
"""

import os
import pathlib
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
from settings import experiment_of

from meshtrain.planning.cost.compiled.timeline import timeline
from meshtrain.planning.hardware.compiler import target_devices
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.training.generation.programs import Programs
from meshtrain.training.run.run import Run


def byte_count(arrays: object) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def main() -> None:
    slots, length = map(int, sys.argv[1:3] or (32, 4096))
    devices = target_devices(Hardware.named("h100-1")) or sys.exit("install the cuda extra")
    run = Run(experiment_of("configs/lm.gin models/lm/llama3_8b.gin"), False, devices, True)
    programs = Programs.of(run.loaded, slots, {"targets": length})
    tokens = jax.ShapeDtypeStruct([slots], "int32", sharding=run.lowering.sharding_of_split({}))
    rows, weights = programs.abstract_rows, programs.abstract_weights
    compiled = programs.step.lower(rows, weights, tokens, tokens).compile()
    for path in sys.argv[3:]:
        pathlib.Path(path).write_text(compiled.as_text())

    estimate = timeline(compiled.as_text(), Hardware.named("h100-1"))
    moved, held = sum(estimate.moved.values()), byte_count(weights) + byte_count(rows.cache)
    print(
        f"weights {byte_count(weights) / 1e9:.2f} GB, cache {byte_count(rows.cache) / 1e9:.2f} GB"
    )
    print(f"a step moves {moved / 1e9:.2f} GB, which is {moved / held:.2f} times those")
    print(f"temporaries {compiled.memory_analysis().temp_size_in_bytes / 1e9:.2f} GB")
    print(f"kernels: {dict(estimate.calls)}")


if __name__ == "__main__":
    main()
