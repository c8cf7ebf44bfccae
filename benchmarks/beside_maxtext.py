"""Compiles full-size steps for H100s, and estimates their time beside MaxText's. It needs no GPU.

Usage: python benchmarks/beside_maxtext.py [--maxtext=PYTHON] [--keep=FOLDER] [CASE ...]

It needs the cuda extra. PYTHON is the interpreter of an environment with MaxText 0.2.7 and the same
JAX. The times are estimates from the compiled programs: see `timeline.py`. The peaks are the
compiler's own. A compile takes one to three minutes.
"""

import argparse
import json
import os
import pathlib
import subprocess
import tempfile
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"

from planner_errors import LM, rows
from settings import experiment_of

from meshtrain.planning.cost.compiled.timeline import timeline
from meshtrain.planning.hardware.chips import Chip
from meshtrain.planning.hardware.compiler import compile_step, target_devices
from meshtrain.planning.hardware.gpu_descriptions import target_config
from meshtrain.planning.hardware.machines import Hardware
from meshtrain.training.run.solving import Solver

HERE = pathlib.Path(__file__).parent
PARTS = ("products", "other", "waiting")
CUDNN_FORWARD = "__cudnn$fmhaSoftmax"


class Case(NamedTuple):
    model: str
    machines: str
    rows_a_gpu: int
    length: int
    settings: str = "MESH_SHAPE=auto"

    @property
    def hardware(self) -> Hardware:
        return Hardware.named(self.machines)


CASES = {
    "llama3": Case("llama3_8b", "h100-8", 1, 8192),
    "qwen3": Case("qwen3_8b", "h100-8", 2, 4096),
    "qwen3-nodes": Case("qwen3_8b", "h100-32", 2, 4096),
    "llama3-nodes": Case("llama3_8b", "h100-32", 1, 8192),
}


def at_fixed_rates(count: int) -> Hardware:
    """H100s at round rates that no fit moves, and all on NVLink."""
    rates = {"flops": 700e12, "float8_flops": 1400e12, "memory_bandwidth": 2.8e12}
    rates |= {"link_bandwidth": 360e9 * max(count - 1, 1) / count}  # For the whole array's bytes.
    ideal = {"efficiency": 1, "attention_efficiency": 0.8, "hop_seconds": 0, "kernel_seconds": 0}
    return Hardware(Chip("h100", "", memory_bytes=80e9, island_size=count, **rates, **ideal), count)


def ours(case: Case) -> tuple[str, int]:
    """The HLO and the peak of the planner's first plan."""
    batch = rows(case.hardware.count * case.rows_a_gpu, case.length)
    solver = Solver(
        experiment_of(f"{LM}{case.model}.gin {batch} {case.settings}"), case.hardware, True
    )
    plan = solver.search().plans[0]
    print(f"  mesh {plan.mesh_shape}, storage {plan.storage_layout or '-'}, remat {plan.remat}")
    run = solver.run(plan, target_devices(case.hardware))
    peak, compiled = compile_step(run.train_step.lower())
    return compiled.as_text(), peak


def maxtexts(case: Case, python: str) -> tuple[str, int]:
    settings = [f"model_name={case.model.replace('_', '-')}", f"max_target_length={case.length}"]
    settings += [f"per_device_batch_size={case.rows_a_gpu}"]
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "h100.txtpb").write_text(target_config(case.hardware.chip.topology))
        command = [python, HERE / "maxtext_step.py", folder, str(case.hardware.islands), *settings]
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            raise SystemExit(f"MaxText failed:\n{finished.stderr[-4000:]}")
        result = json.loads(pathlib.Path(folder, "maxtext.json").read_text())
    return result["hlo"], result["peak_bytes"]


def report(name: str, hardware: Hardware, hlo: str, peak: int) -> float:
    """Prints a row, and returns the sum of its seconds."""
    estimate = timeline(hlo, at_fixed_rates(hardware.count))
    seconds = [estimate.seconds[kind] for kind in PARTS]
    cells = "".join(f"{1000 * each:>10.0f}" for each in [*seconds, sum(seconds)])
    print(
        f"  {name:<10}{cells}{peak / 1e9:>10.1f}{estimate.calls[CUDNN_FORWARD]:>16.0f}", flush=True
    )
    return sum(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--maxtext", metavar="PYTHON", help="an interpreter that has MaxText")
    parser.add_argument("--keep", type=pathlib.Path, help="a folder for each step's HLO")
    flags = parser.parse_args()
    if unknown := set(flags.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    if target_devices(Hardware.named("h100-1")) is None:
        parser.error("it needs the cuda extra")

    headings = "".join(f"{each:>10}" for each in (*PARTS, "sum", "peak GB"))
    print(f"Estimated ms a step, less attention\n{'':<12}{headings}  cuDNN forwards")
    for name in flags.cases or CASES:
        case = CASES[name]
        print(
            f"{name}: {case.model}, {case.hardware.name}, {case.rows_a_gpu} x {case.length} a GPU"
        )
        steps = {"meshtrain": ours(case)}
        if flags.maxtext:
            steps["MaxText"] = maxtexts(case, flags.maxtext)
        sums = [report(trainer, case.hardware, *step) for trainer, step in steps.items()]
        if len(sums) == 2:
            print(f"  meshtrain / MaxText: {sums[0] / sums[1]:.3f}", flush=True)
        for trainer, (hlo, _) in steps.items() if flags.keep else ():
            (flags.keep / f"{name}.{trainer}.hlo").write_text(hlo)


if __name__ == "__main__":
    main()
