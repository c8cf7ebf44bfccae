"""Compiles full-size steps for pods, and checks their memory, kernels and collectives.

Usage: python benchmarks/full_size_compiles.py [CASE ...]

It needs no accelerator: only the tpu extra, or the cuda extra for a GPU. A case takes minutes.
The exit status is 1 if a check fails or a case has no compiler.
"""

import dataclasses
import os
import sys
from collections.abc import Iterator

os.environ["JAX_PLATFORMS"] = "cpu"

from planner_errors import BERT, FSDP, LM, MOE, SEQUENCE, rows
from settings import experiment_of

from meshtrain.lowering.collectives import collectives
from meshtrain.planning.hardware.compiler import compile_step, target_devices
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.training.run.run import Run

LLAMA = f"{LM}llama2_7b.gin {FSDP}"
KERNELS = {"tpu": "splash_mha_fwd", "gpu": "__cudnn$fmhaSoftmax"}


@dataclasses.dataclass(frozen=True)
class Case:
    hardware: str
    settings: str
    collective: str = "all-gather"  # One that the step must have.
    allows_all_to_all: bool = False
    parameters: int | None = None
    maxtext_peak_bytes: int | None = None  # MaxText 0.2.5's, for the same plan.
    most_argument_bytes: float | None = None
    absent_shape: str | None = None


CASES = {
    "7b": Case(
        "v5e-256",
        f"{LLAMA} {rows(1024, 2048)} REMAT=qkv",
        parameters=6_738_415_616,
        maxtext_peak_bytes=10_700_429_824,
    ),
    "32b": Case(
        "v5p-128",
        f"{LLAMA} {rows(384, 2048)} D_MODEL=8192 NUM_HEADS=64 D_FF=28672 REMAT=projections "
        f"MESH_SHAPE=batch:16,model:4 {SEQUENCE}",
        parameters=31_663_333_376,
        maxtext_peak_bytes=93_407_963_392,
    ),
    "context": Case(
        "v5p-128",
        f"{LLAMA}+context {rows(16, 32768)} MESH_SHAPE=batch:16,context:4 REMAT=full",
        allows_all_to_all=True,
    ),
    "experts": Case(
        "v5p-128",
        f"{MOE}llama2_7b.gin {FSDP} {rows(256, 2048)} MESH_SHAPE=batch:8,expert:8 REMAT=full",
        collective="all-to-all",
        allows_all_to_all=True,
    ),
    "pipeline": Case(
        "v5p-128",
        f"{LLAMA} {rows(256, 2048)} MESH_SHAPE=stage:4,batch:16 MICROBATCHES=8 REMAT=full",
        collective="collective-permute",
        allows_all_to_all=True,
        absent_shape="[32,4096,",  # No stage holds all 32 layers.
    ),
    "bert": Case(
        "v5e-64",
        # With dropout it has no fused kernel, and takes five times as long to compile.
        f"{BERT}large.gin {FSDP} {rows(1024, 512)} REMAT=full DROPOUT_RATE=0.0",
        most_argument_bytes=1.5 * 12 * 335e6 / 64,  # Tiles pad the narrow shards.
    ),
    "7b-h100": Case("h100-8", f"{LLAMA} {rows(32, 4096)} MICROBATCHES=4", parameters=6_738_415_616),
}


def faults(case: Case) -> Iterator[str]:
    """Compiles the case, prints its peak memory, and yields what is not as it should be."""
    hardware = Hardware.named(case.hardware)
    devices = target_devices(hardware)
    if devices is None:
        yield "not run, as its compiler is not installed"
        return
    run = Run(experiment_of(case.settings), True, devices, starts_over=True)
    peak, compiled = compile_step(run.train_step.lower())
    print(f"  {peak:,} bytes a chip", flush=True)
    if compiled is None or peak > hardware.memory_bytes:
        yield "it does not fit"
        return
    text = compiled.as_text()
    # The embedding's lookup has an all-to-all of its own, outside the layers.
    kinds = {
        x.kind for x in collectives(compiled) if x.kind != "all-to-all" or "repeat" in x.origin
    }
    parameters = sum(variable.shape.size for variable in run.lowering.graph.all_variables)
    argument_bytes = compiled.memory_analysis().argument_size_in_bytes
    if KERNELS[hardware.chip.platform] not in text:
        yield "it has no fused attention kernel"
    if case.collective not in kinds:
        yield f"it has no {case.collective}"
    if "all-to-all" in kinds and not case.allows_all_to_all:
        yield "it has an all-to-all"
    if case.parameters and parameters != case.parameters:
        yield f"it has {parameters:,} parameters, not {case.parameters:,}"
    if case.maxtext_peak_bytes and peak > case.maxtext_peak_bytes:
        yield f"MaxText needs only {case.maxtext_peak_bytes:,} bytes"
    if case.most_argument_bytes and argument_bytes > case.most_argument_bytes:
        yield f"its state and batch take {argument_bytes:,} bytes a chip"
    if case.absent_shape and case.absent_shape in text:
        yield f"it has an array of shape {case.absent_shape}...]"


def main() -> None:
    names = sys.argv[1:] or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        sys.exit(f"There is no case {unknown[0]!r}. The cases are {', '.join(CASES)}.")
    failed = False
    for name in names:
        print(f"{name} on {CASES[name].hardware}", flush=True)
        for fault in faults(CASES[name]):
            print(f"  FAILED: {fault}", flush=True)
            failed = True
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
