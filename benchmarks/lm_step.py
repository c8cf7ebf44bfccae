"""Times the benchmark LM's step in meshtrain, hand-written JAX and PyTorch, in turns.

Usage: python benchmarks/lm_step.py [--cpu_devices=4 --gin.MESH_SHAPE=batch:2,model:2] [FLAGS...]

Each runs in a process of its own, on whatever device is present. On an accelerator the model has
1B parameters and PyTorch is compiled. PyTorch's Adafactor has no fused form, so there it is also
timed with its fastest optimizer, fused AdamW. On a CPU, both JAX processes get the command's
allocator settings, and PyTorch is eager, as it comes.
"""

import dataclasses
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

ROUNDS = 25
STEPS_A_TURN = 4  # On an accelerator, whose first step after a rest is not typical.
SETTLE_SECONDS = 0.25  # For the last one's threads to stop spinning.

Step = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Case:
    layers: int
    d_model: int
    heads: int
    d_ff: int
    vocab: int
    batch: int
    length: int
    mesh: tuple[int, int]
    platform: str
    parameters: int
    flops: float


def meshtrain_run() -> Any:
    import jax

    from meshtrain.cli.environment import prepare_process
    from meshtrain.cli.flags import parse_flags
    from meshtrain.cli.settings.config import load_config
    from meshtrain.training.run.run import Run

    prepare_process(parse_flags(sys.argv[1:]).cpu_devices)
    large = ["--gin_file=models/lm/benchmark_1b.gin"] * (jax.default_backend() != "cpu")
    flags = parse_flags(["--gin_file=configs/benchmark_lm.gin", *large, *sys.argv[1:]])
    return Run(load_config(flags)[0], training=True)


def case_of(run: Any) -> Case:
    from meshtrain.planning.cost.flops import training_flops

    stack, graph, layout = run.model.transformer, run.lowering.graph, run.lowering.layout
    return Case(
        *(
            stack.num_layers,
            stack.d_model,
            stack.num_heads,
            stack.d_ff,
            run.corpus.encoder.token_ids.size,
        ),
        *(run.experiment.batch_size, run.model.features()["targets"].length.size),
        mesh=(layout.ways_of("batch"), layout.ways_of("heads")),
        platform=run.lowering.mesh.platform,
        parameters=sum(variable.shape.size for variable in graph.all_variables),
        flops=training_flops(graph) * run.microbatches,
    )


def describe() -> tuple[Case, str, float, float | None]:
    """The case, the devices, their rate at a large product, and an accelerator's peak rate."""
    import jax

    from meshtrain.planning.hardware.chips import chip_of

    run = meshtrain_run()
    case = case_of(run)
    on_cpu = case.platform == "cpu"
    size = 2048 if on_cpu else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), run.dtype.activation)
    product = jax.jit(lambda x: x @ x)
    seconds = min(timed(lambda: product(x).block_until_ready()) for _ in range(10))
    rate = 2 * size**3 / seconds * (1 if on_cpu else len(run.devices))
    chip = None if on_cpu else chip_of(run.devices[0])
    devices = f"{len(run.devices)} x {run.devices[0].device_kind}, JAX {jax.__version__}"
    return case, devices, rate, chip.flops * len(run.devices) if chip else None


def jax_peak() -> int:
    import jax

    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def ours(case: Case) -> tuple[Step, Callable[[], int]]:
    from settings import stepper

    return stepper(meshtrain_run()).__next__, jax_peak


def handwritten(case: Case) -> tuple[Step, Callable[[], int]]:
    import handwritten_lm

    from meshtrain.cli.environment import prepare_process
    from meshtrain.cli.flags import parse_flags

    prepare_process(parse_flags(sys.argv[1:]).cpu_devices)
    return handwritten_lm.trainer(case), jax_peak


def pytorch(case: Case) -> tuple[Step, Callable[[], int]]:
    import torch_lm

    return torch_lm.trainer(case)


def pytorch_with_adamw(case: Case) -> tuple[Step, Callable[[], int]]:
    import torch_lm

    return torch_lm.trainer(case, fused_adamw=True)


def timed(function: Step) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def serve(make: Callable[[Case], Any], case: Case, pipe: Connection) -> None:
    step, device_peak = make(case)
    steps = 1 if case.platform == "cpu" else STEPS_A_TURN
    while pipe.recv():
        pipe.send(statistics.mean(timed(step) for _ in range(steps)))
    pipe.send(device_peak() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share a GPU.
    context = multiprocessing.get_context("spawn")
    with context.Pool(1) as pool:
        case, devices, matmul_rate, peak_rate = pool.apply(describe)
    makers = {"meshtrain": ours, "hand-written JAX": handwritten}
    if case.mesh == (1, 1):
        makers["PyTorch"] = pytorch
        if case.platform == "gpu":
            makers["PyTorch, AdamW"] = pytorch_with_adamw
    pipes = {}
    for name, make in makers.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(make, case, theirs), daemon=True).start()
        theirs.close()

    def ask(name: str, to_step: bool) -> float:
        time.sleep(SETTLE_SECONDS)
        pipes[name].send(to_step)
        return pipes[name].recv()

    rounds = [{name: ask(name, True) for name in pipes} for _ in range(3 + ROUNDS)][3:]
    print(f"{devices}; {case.parameters:,} parameters; {case.flops / 1e9:,.0f} GFLOP a step")
    print(f"a large product runs at {matmul_rate / 1e9:,.0f} GFLOP/s; medians of {ROUNDS} turns")
    share_name = "MFU" if peak_rate else "of that rate"
    print(f"{'':<18}{'step':>12}{'meshtrain / this':>18}{'peak memory':>13}{share_name:>14}")
    for name in pipes:
        seconds = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times["meshtrain"] / times[name] for times in rounds)
        share, peak = case.flops / seconds / (peak_rate or matmul_rate), ask(name, False) / 1e9
        print(f"{name:<18}{1000 * seconds:>9.1f} ms{ratio:>18.3f}{peak:>10.2f} GB{share:>14.1%}")


if __name__ == "__main__":
    main()
