"""Times BERT's training step in meshtrain and in hand-written JAX, in turns, on one device.

Usage: python benchmarks/bert_step.py [--gin.D_MODEL=256 ...]
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import handwritten_bert
import jax

from meshtrain.cli.config import load_experiment
from meshtrain.cli.environment import prepare_process
from meshtrain.cli.flags import parse_flags
from meshtrain.training.run import Run

ROUNDS = 60


def timer(step: Callable[..., Any], state: Any, batch: Any) -> Callable[[], float]:
    def time_one_step() -> float:
        nonlocal state
        start = time.perf_counter()
        state = jax.block_until_ready(step(state, batch))[0]
        return time.perf_counter() - start

    time_one_step()
    return time_one_step


def main() -> None:
    prepare_process(cpu_devices=None)
    fixed = ["--gin.MIXTURE_OR_TASK_NAME=synthetic", "--gin.ACTIVATION_DTYPE=float32"]
    experiment, _ = load_experiment(
        parse_flags(["--gin_file=configs/bert.gin", *fixed, *sys.argv[1:]])
    )
    run = Run(experiment, training=True, devices=jax.devices()[:1])
    batch = jax.device_put(run.corpus.stream(experiment.batch_size, shards=1).read()[0])
    state = run.train_step.initial_state(run.lowering.initialize())
    timers = {"meshtrain": timer(run.train_step.lower().compile(), state, batch)}

    sizes, vocab = experiment.model.transformer, run.corpus.token_ids.size
    for name, unroll in (("hand-written, scanned", False), ("hand-written, unrolled", True)):
        params = handwritten_bert.initial_params(
            sizes.num_layers, sizes.d_model, sizes.num_heads, sizes.d_ff, vocab
        )
        ours, theirs = (
            sum(x.size for x in jax.tree.leaves(tree))
            for tree in (run.train_step.abstract_state.variables, params)
        )
        if ours != theirs:
            sys.exit(f"the models differ: {ours:,} parameters against {theirs:,}")
        timers[name] = timer(*handwritten_bert.trainer(params, sizes.num_heads, unroll), batch)

    rounds = [{name: time_it() for name, time_it in timers.items()} for _ in range(ROUNDS)]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, medians of {ROUNDS} turns")
    for name in timers:
        seconds = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times["meshtrain"] / times[name] for times in rounds)
        print(f"{name:<24}{1000 * seconds:8.1f} ms   meshtrain / this = {ratio:.3f}")


if __name__ == "__main__":
    main()
