"""Prints what only a real GPU can tell: the kernels, a tuned step, and the planner's error.

Usage: python benchmarks/accelerator.py

It uses one GPU, and needs neither TensorFlow nor a network. Each part runs in a process of its own,
which has the GPU to itself and is stopped at its time limit. The limits add up to 460 seconds.
On a CPU it runs small models, to show that it works.
"""

import contextlib
import io
import json
import multiprocessing
import os
import pathlib
import statistics
import sys
import tempfile
from collections.abc import Callable
from typing import Any

os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

import jax
from lm_step import Case, case_of, timed
from settings import experiment_of, flags_of

from meshtrain.cli.environment import prepare_process
from meshtrain.cli.main import main as meshtrain
from meshtrain.training.device_errors import quoted
from meshtrain.training.kernel_trial import Trial
from meshtrain.training.run.run import Run

KERNELS_SECONDS, TUNING_SECONDS, PYTORCH_SECONDS = 140, 190, 130
TUNE_SECONDS = 120  # The rest of its limit is for starting, and for the last candidate.
REPEATS = 10

LM = "configs/lm.gin models/lm/"
SMALL = "D_MODEL=32 D_FF=32 VOCAB_SIZE=128 NUM_LAYERS=1 BATCH_SIZE=2"
# The model whose operation is timed, the table of its kernels, and the tokens in a row.
OPERATIONS = {
    "packed causal attention, Llama 3 8B": (f"{LM}llama3_8b.gin", "ATTENTION_KERNEL", 4096),
    "experts, Qwen3 30B-A3B": (f"{LM}qwen3_30b_a3b.gin", "EXPERT_KERNEL", 4096),
    "a window, Mistral 7B": (f"{LM}mistral_7b.gin", "ATTENTION_KERNEL", 8192),
}
ON_A_CPU = {
    "packed causal attention": (f"configs/lm.gin {SMALL}", "ATTENTION_KERNEL", 640),
    "experts": (f"configs/moe.gin {SMALL} CAPACITY_FACTOR=None", "EXPERT_KERNEL", 64),
}


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def median_seconds(step: Callable[[], Any]) -> float:
    seconds = [timed(step) for _ in range(2 + REPEATS)]
    return statistics.median(seconds[2:])


def kernels() -> None:
    """Each kernel's forward and backward pass, on two rows. The error is against plain JAX."""
    prepare_process(cpu_devices=None)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name, (model, setting, length) in (ON_A_CPU if on_cpu() else OPERATIONS).items():
        lengths = json.dumps({"targets": length}, separators=",:")
        line = f"{model} NUM_LAYERS=1 BATCH_SIZE=2 TASK_FEATURE_LENGTHS={lengths}"
        lowering = Run(experiment_of(line), True, jax.devices()[:1], starts_over=True).lowering
        operation, choice = next(
            pair for pair in lowering.kernel_choices.items() if pair[1].setting == setting
        )
        print(f"\n{name}\n  {'kernel':<14}{'ms':>9}{'error':>10}{'scratch MB':>12}")
        trial = Trial(lowering, operation)
        for kernel in (choice.kernel, *choice.fallbacks):
            print(f"  {kernel.name:<14}{time_and_error(trial, kernel)}", flush=True)


def time_and_error(trial: Trial, kernel: Any) -> str:
    inputs = trial.inputs()
    try:
        compiled = trial.compile(kernel, inputs)
        seconds = median_seconds(lambda: jax.block_until_ready(compiled(inputs)))
    except Exception as error:  # A kernel that fails is a finding too.
        return f"fails: {quoted(error).splitlines()[0]}"
    error = max(trial.errors(compiled(inputs), inputs).values())
    scratch = compiled.memory_analysis().temp_size_in_bytes  # With cuDNN's workspace.
    return f"{1000 * seconds:>9.2f}{error:>10.4f}{scratch / 1e6:>12.0f}"


def tuning(folder: str) -> tuple[Case, list[dict[str, Any]]]:
    """Runs `--mode=tune` on the benchmark's model. Returns the model's sizes, and the timings."""
    prepare_process(cpu_devices=None)
    line = f"configs/benchmark_lm.gin {SMALL if on_cpu() else 'models/lm/benchmark_1b.gin'}"
    flags = flags_of(line)
    flags += [f"--gin.TUNE_SECONDS={1 if on_cpu() else TUNE_SECONDS}", f"--model_dir={folder}"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if meshtrain(["--mode=tune", *flags]):
            raise RuntimeError("--mode=tune failed")
    print(printed.getvalue().partition("The fastest is")[0], flush=True)
    case = case_of(Run(experiment_of(line), True, starts_over=True))
    return case, json.loads(pathlib.Path(folder, "tune.json").read_text())["candidates"]


def pytorch(case: Case) -> float:
    import torch_lm

    step, _ = torch_lm.trainer(case, fused_adamw=True)
    return median_seconds(step)


def print_planners_error(candidates: list[dict[str, Any]]) -> None:
    print(f"The planner's estimate over what was measured\n  {'':<16}{'time':>8}{'memory':>8}")
    for each in (candidate for candidate in candidates if " + " not in candidate["name"]):
        time = each["estimated_step_seconds"] / each["measured_step_seconds"]
        memory = each["estimated_peak_bytes"] / each["compiled_peak_bytes"]
        print(f"  {each['name']:<16}{time:>8.2f}{memory:>8.2f}", flush=True)


def within(seconds: int, part: Callable[..., Any], *arguments: Any) -> list[Any]:
    """A list with what a part returns in a process of its own. It is empty if the part fails."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return [pool.apply_async(part, arguments).get(seconds)]
        except multiprocessing.TimeoutError:
            print(f"FAILED: {part.__name__} did not end within {seconds} seconds", flush=True)
        except Exception as error:
            print(f"FAILED: {part.__name__}: {error!r}", flush=True)
    return []


def main() -> None:
    kernels_ended = within(KERNELS_SECONDS, kernels)
    with tempfile.TemporaryDirectory() as folder:
        tuned = within(TUNING_SECONDS, tuning, folder)
    for case, candidates in tuned:
        print_planners_error(candidates)
        for theirs in within(PYTORCH_SECONDS, pytorch, case):
            ours = candidates[0]["measured_step_seconds"]
            print(f"\nA tuned step takes {1000 * ours:.1f} ms, at {candidates[0]['mfu']:.1%} MFU.")
            print(f"PyTorch takes {1000 * theirs:.1f} ms. meshtrain / PyTorch: {ours / theirs:.3f}")
            sys.exit(int(not kernels_ended))
    sys.exit(1)


if __name__ == "__main__":
    main()
